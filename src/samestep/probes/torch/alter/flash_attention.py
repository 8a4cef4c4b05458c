"""Stands in for the CUDA kernels of the flash_attn package, with plain torch ops that compute the same."""

import itertools
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from samestep.probes.patch import Patch
from samestep.probes.session import Session

ALTERED = "plain torch ops stood in for flash_attn's CUDA kernels"
VERSION = "2.7.0"  # the interface that the stand-ins have


class _Unsupported(Exception):
    """Its message is the option."""


def _without(**options: Any) -> None:
    for name, value in options.items():
        if torch.is_tensor(value) or value:
            raise _Unsupported(name)


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    deterministic: bool = False,
    **others: Any,
) -> torch.Tensor:
    """The axes are batch, position, head and feature. The last query lines up with the last key."""
    _without(**others)
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[1] // tensor.shape[1], 1) for tensor in (k, v))
    behind, ahead = window_size[0], 0 if causal else window_size[1]
    visible = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    offset = k.shape[2] - q.shape[2]
    visible = visible.tril(offset + ahead) if ahead >= 0 else visible
    visible = visible.triu(offset - behind) if behind >= 0 else visible
    return F.scaled_dot_product_attention(q, k, v, visible, dropout_p, scale=softmax_scale).transpose(1, 2).contiguous()


def flash_attn_qkvpacked_func(qkv: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return flash_attn_func(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2], *args, **kwargs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    queries, keys = (
        [slice(*pair) for pair in itertools.pairwise(ends.tolist())] for ends in (cu_seqlens_q, cu_seqlens_k)
    )
    each = [flash_attn_func(q[None, a], k[None, b], v[None, b], *args, **kwargs)[0] for a, b in zip(queries, keys)]
    return torch.cat(each)


def apply_rotary_emb(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool = False, **others: Any
) -> torch.Tensor:
    _without(**others)
    width = 2 * cos.shape[-1]
    cos, sin = (table[: x.shape[1], None].to(x.dtype) for table in (cos, sin))
    first, second = (x[..., :width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    turned = first * cos - second * sin, first * sin + second * cos
    joined = torch.stack(turned, -1).flatten(-2) if interleaved else torch.cat(turned, -1)
    return torch.cat([joined, x[..., width:]], -1)


def layer_norm_fn(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    **others: Any,
) -> Any:
    _without(**others)
    total = x if residual is None else x + residual
    centred = total if is_rms_norm else total - total.mean(-1, keepdim=True)
    output = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps) * weight
    output = output if bias is None else output + bias
    return (output, total) if prenorm else output


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **{**kwargs, "is_rms_norm": True})


ATTENTION: list[Callable[..., Any]] = [flash_attn_func, flash_attn_qkvpacked_func, flash_attn_varlen_func]
BY_MODULE: dict[str, list[Callable[..., Any]]] = {
    "flash_attn": ATTENTION,
    "flash_attn.flash_attn_interface": ATTENTION,
    "flash_attn.layers": [],
    "flash_attn.layers.rotary": [apply_rotary_emb],
    "flash_attn.ops": [],
    "flash_attn.ops.triton": [],
    "flash_attn.ops.triton.layer_norm": [layer_norm_fn, rms_norm_fn],
}


def flash_attention(session: Session) -> list[Patch]:
    """If the script cannot start without the package, and it is not installed, the stand-ins make it up."""

    def declared(stand_in: Callable[..., Any]) -> Callable[..., Any]:
        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            session.note("altered", ALTERED)
            try:
                return stand_in(*args, **kwargs)
            except _Unsupported as option:
                session.refuse(f"flash_attn's {stand_in.__name__} is given {option}, which needs a real GPU")

        return call

    if session.plan.lacks_flash_attn:
        session.note("altered", "flash_attn is not installed, so a stand-in was imported")
        for name, functions in BY_MODULE.items():
            _make_module(name, functions)
    return [
        Patch(module, function.__name__, declared(function), optional=True)
        for module, functions in BY_MODULE.items()
        for function in functions
    ]


def _make_module(name: str, functions: list[Callable[..., Any]]) -> None:
    module = sys.modules[name] = ModuleType(name)
    vars(module).update({function.__name__: function for function in functions})
    vars(module).update(__path__=[], __spec__=ModuleSpec(name, None, is_package=True), __version__=VERSION)
    parent, _, own = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], own, module)
