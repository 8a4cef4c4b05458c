"""What the CPU computes in place of an op that only a GPU has. Each form gives the op's first output.

They work in float32, as the kernels do inside: float64 would keep scores that a mask of -1e9 swallows.
"""

from typing import Any

import torch
from torch.nn import functional

from samestep.probes.torch import compat


def is_fused_attention(op: Any) -> bool:
    return compat.op_name(op).startswith("_scaled_dot_product_") and "for_cpu" not in compat.op_name(op)


def is_repeatable(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if is_fused_attention(op):
        return not compat.op_arguments(op, args, kwargs).get("dropout_p")
    return torch.Tag.nondeterministic_seeded not in op.tags


def on_cpu(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given, name = compat.op_arguments(op, args, kwargs), compat.op_name(op)
    if is_fused_attention(op):
        return _attention(given)
    if name == "cudnn_batch_norm":
        return torch.ops.aten.native_batch_norm(*args, **kwargs)[0]
    if name == "cudnn_batch_norm_backward":
        return _batch_norm_gradient(given)
    return op(*args, **{**kwargs, "device": "cpu"} if "device" in kwargs else kwargs)


def _attention(given: dict[str, Any]) -> torch.Tensor:
    query, key, value = (given[name].float() for name in ("query", "key", "value"))
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))
    bias, upstream = given.get("attn_bias"), given.get("grad_out", given.get("grad_out_"))
    output = functional.scaled_dot_product_attention(
        query.requires_grad_(),
        key,
        value,
        None if bias is None else bias.float(),
        is_causal=given.get("is_causal", False),
        scale=given.get("scale"),
    )
    return output.detach() if upstream is None else torch.autograd.grad(output, query, upstream.float())[0]


def _batch_norm_gradient(given: dict[str, Any]) -> torch.Tensor:
    """cuDNN's is used only in training."""
    values = given["input"].float().requires_grad_()
    output = functional.batch_norm(values, None, None, given["weight"].float(), training=True, eps=given["epsilon"])
    return torch.autograd.grad(output, values, given["grad_output"].float())[0]
