"""A battery of ops, forward and backward, each compared with the CPU in float64."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from samestep.doctor.op_cases import LIMITS, TF32_LIMIT, OpCase
from samestep.doctor.protocol import Flaw


def _rows(x: torch.Tensor) -> torch.Tensor:
    """An index for each row, with repeats."""
    return torch.arange(len(x), device=x.device) * 7 % max(1, len(x) // 2)


def _partition(x: torch.Tensor) -> torch.Tensor:
    keep = _rows(x) % 3 == 0
    return torch.cat([x[keep], -x[~keep]])


# The function and its inputs' shapes. The first axis of the first input is the batch.
BATTERY: dict[str, tuple[Callable[..., torch.Tensor], list[tuple[int, ...]]]] = {
    "matmul": (torch.matmul, [(130, 257), (257, 96)]),
    "batched matmul": (lambda x: x @ x.mT.sin(), [(6, 33, 64)]),
    "conv2d": (lambda x, w: F.conv2d(x, w, stride=2, padding=1), [(4, 8, 17, 17), (16, 8, 3, 3)]),
    "depthwise conv2d": (lambda x, w: F.conv2d(x, w, groups=8), [(4, 8, 12, 12), (8, 1, 3, 3)]),
    "conv_transpose2d": (F.conv_transpose2d, [(4, 8, 6, 6), (8, 4, 4, 4)]),
    "batch_norm": (lambda x, w: F.batch_norm(x, None, None, w, w.cos(), training=True), [(6, 8, 9, 9), (8,)]),
    "layer_norm": (lambda x, w: F.layer_norm(x, (96,), w), [(40, 96), (96,)]),
    "group_norm": (lambda x: F.group_norm(x, 2), [(4, 8, 5, 5)]),
    "attention": (lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True), [(2, 4, 48, 32)]),
    "log_softmax": (lambda x: x.log_softmax(1), [(40, 300)]),
    "embedding": (lambda x, table: F.embedding(_rows(x), table) * x, [(50, 16), (50, 16)]),
    "index_select": (lambda x: x.index_select(0, _rows(x)), [(50, 16)]),
    "index_add": (lambda x: x.index_add(0, _rows(x), x.sin()), [(50, 16)]),
    "gather": (lambda x: x.gather(0, _rows(x)[:, None].expand_as(x)), [(50, 16)]),
    "scatter_add": (lambda x: x.scatter_add(0, _rows(x)[:, None].expand_as(x), x.sin()), [(50, 16)]),
    "partition": (_partition, [(5000, 3)]),
    "cumsum": (lambda x: x.cumsum(0), [(70, 9)]),
}
LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "contiguous": lambda x: x,
    "non-contiguous": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "empty": lambda x: x[:0],
}


def _run(name: str, layout: str, dtype: torch.dtype, device: Any, computed_in: torch.dtype) -> list[np.ndarray]:
    function, shapes = BATTERY[name]
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=generator).to(dtype).to(device, computed_in).requires_grad_() for shape in shapes
    ]
    output = function(LAYOUTS[layout](inputs[0]), *inputs[1:])
    weights = torch.randn(output.shape, generator=generator).to(dtype).to(output)
    gradients = torch.autograd.grad(output, inputs, weights, allow_unused=True, materialize_grads=True)
    return [tensor.detach().cpu().double().numpy() for tensor in (output, *gradients)]


def problems(name: str, device: torch.device, dtypes: list[torch.dtype], in_tf32: bool = False) -> Iterator[Flaw]:
    for dtype, layout in itertools.product(dtypes, LAYOUTS):
        dtype_name = str(dtype).removeprefix("torch.")
        run = partial(_run, name, layout, dtype)
        yield from OpCase(
            layout,
            dtype_name,
            TF32_LIMIT if in_tf32 and dtype == torch.float32 else LIMITS[dtype_name],
            on_device=partial(run, device, dtype),
            exactly=partial(run, "cpu", torch.float64),
            on_cpu=None if device.type == "cpu" else partial(run, "cpu", dtype),
            errors=RuntimeError,
        ).flaws()
