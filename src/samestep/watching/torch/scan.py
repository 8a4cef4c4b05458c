"""Hashes and figures of many tensors, without making the step wait for a GPU."""

import math

import numpy as np
import torch
import xxhash

from samestep.probes.torch import compat
from samestep.watching.measure import ROW, Scan
from samestep.watching.torch.device_reads import read_on_device

HALF_PIECE = 1 << 18  # half-precision values are widened this many at a time
LEFT_OUT: dict[str, None] = {}  # what this process could not read so far, for the report
NOTHING = torch.empty(0, device="cpu")


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory in a form that can be read from end to end. Only strided, sparse and wrapped tensors are copied.

    What cannot be read so is left out, since a wrong address on a GPU ends the job.
    """
    tensor = compat.local(tensor)
    if compat.is_wrapper(tensor):  # such as quantised state, which has no memory of its own
        parts = [dense(part).detach().view(-1).view(torch.uint8) for part in compat.wrapped_tensors(tensor)]
        kind = type(tensor).__name__
        LEFT_OUT[f"NaNs in tensors of type {kind}" if parts else f"tensors of type {kind}, which cannot be read"] = None
        return torch.cat([part for part in parts if part.device == parts[0].device]) if parts else NOTHING
    if tensor.is_sparse:
        return dense(tensor.detach().coalesce().values())
    if not compat.holds_its_values(tensor):
        return NOTHING
    if tensor.is_contiguous():
        return tensor
    return tensor.detach().permute(sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))).contiguous()


def scan(tensors: list[torch.Tensor], with_figures: bool = True) -> Scan:
    """`with_figures=False` lets the CPU skip all but the hash. A GPU gets the rest for nothing."""
    tensors = [dense(tensor) for tensor in tensors]
    rows = np.zeros(len(tensors), ROW)
    on_gpu: dict[tuple[int, bool], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.is_cpu:
            rows[index] = _on_cpu(tensor, with_figures)
        else:
            on_gpu.setdefault((tensor.get_device(), tensor.dtype == torch.float64), []).append(index)
    launched = [(indices, _on_gpu([tensors[index] for index in indices])) for indices in on_gpu.values()]

    def result() -> np.ndarray:
        while launched:
            indices, (done, host) = launched.pop()
            done.synchronize()
            rows[indices] = unpack(host)
        return rows

    return result


def unpack(result: torch.Tensor) -> np.ndarray:
    """The kernel's output as rows."""
    words = result.numpy()
    count = len(result) // 4
    return np.column_stack([words[:count], words[count:].reshape(count, 3)]).view(ROW)[:, 0]


def _on_gpu(tensors: list[torch.Tensor]) -> tuple[torch.cuda.Event, torch.Tensor]:
    with torch.cuda.device(tensors[0].device):
        host = read_on_device(tensors).to("cpu", non_blocking=True)
        done = torch.cuda.Event(blocking=True)
        done.record()
    return done, host


def _on_cpu(tensor: torch.Tensor, with_figures: bool) -> tuple[int, float, float, float]:
    flat = tensor.detach().view(-1)
    if not flat.numel():
        return 0, 0, 0, 0
    digest = xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy().data)
    if not with_figures or not flat.is_floating_point():
        return digest, 0, 0, 0
    pieces = [flat] if flat.element_size() > 2 else map(torch.Tensor.float, flat.split(HALF_PIECE))
    total = squares = 0.0
    for piece in pieces:
        total += piece.sum().item()
        squares += piece.dot(piece).item()
    num_non_finite = 0 if math.isfinite(squares) else flat.numel() - flat.isfinite().sum().item()
    return digest, total, squares, num_non_finite
