"""Reads tensors where they lie: with the Triton kernel, or with torch's ops where that cannot be had."""

import sys
import threading

import torch

PIECE = 1 << 22  # values at a time, which bounds the memory of the temporaries
# The kernel's own, since ranks with and without Triton must get the same hashes.
MULTIPLIER, SHIFT = 0x61C88647, 15
WORDS = {torch.float32: torch.int32, torch.bfloat16: torch.int16, torch.float16: torch.int16}
_no_triton = threading.Event()


def read_on_device(tensors: list[torch.Tensor]) -> torch.Tensor:
    """For n dense tensors on one device: n hashes, then the bits of 3 n float64 figures."""
    if tensors[0].dtype != torch.float64 and not _no_triton.is_set():  # the kernel has no figures for float64
        try:
            from samestep.watching.torch.kernel import launch  # Triton comes only with GPU builds of torch

            return launch(tensors)
        except Exception as error:  # it needs a C compiler, a cache that it can write, and a GPU that it knows
            _no_triton.set()
            print(f"samestep: watching with slower ops, since Triton failed: {error!r}", file=sys.stderr)
    return in_torch_ops(tensors)


def in_torch_ops(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = [tensor.detach().view(-1) for tensor in tensors]
    figures = torch.cat([_figures(values) for values in flat])
    return torch.cat([torch.stack([_hash(values) for values in flat]), figures.view(torch.int64)])


def _hash(values: torch.Tensor) -> torch.Tensor:
    digest = values.new_zeros((), dtype=torch.int64)
    words = values.view(WORDS.get(values.dtype, torch.uint8)) if len(values) else values
    for start in range(0, len(words), PIECE):
        bits = words[start : start + PIECE].long() & ((1 << 8 * words.element_size()) - 1)
        weight = torch.arange(start, start + len(bits), device=bits.device) * MULTIPLIER & 0xFFFFFFFF
        digest += (bits * ((weight ^ (weight >> SHIFT)) | 1)).sum()
    return digest


def _figures(values: torch.Tensor) -> torch.Tensor:
    figures = values.new_zeros(3, dtype=torch.float64)
    if values.dtype in (*WORDS, torch.float64):
        for piece in map(torch.Tensor.double, values.split(PIECE)):
            figures += torch.stack([piece.sum(), piece.square().sum(), (~piece.isfinite()).sum().double()])
    return figures
