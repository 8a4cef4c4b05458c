"""Collectives and copies whose answers are known exactly."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from samestep.doctor.protocol import Flaw, is_lacking

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int64)
SIZES = (1, 1023, 65_537)
LARGE_BYTES = {"cuda": 128 << 20, "cpu": 16 << 20}
REPEATS = 3
# bfloat16 holds whole numbers up to 256 exactly, which this many ranks that each send less than 4 cannot pass.
MAX_HALF_RANKS = 64


def pattern(rank: int, size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Values that differ by rank and position. Half-precision ones are small, so that their sums stay exact."""
    values = (torch.arange(size, device=device) * 2654435761 >> 7) + 5 * rank
    if dtype.itemsize > 2:
        return (values % 1009).to(dtype)
    if rank < MAX_HALF_RANKS:
        return (values % 4).to(dtype)
    return torch.zeros_like(values, dtype=dtype)


def _all_reduce(own: torch.Tensor, everyones: Callable[[int], torch.Tensor]) -> bool:
    dist.all_reduce(own)
    return torch.equal(own, sum(map(everyones, range(dist.get_world_size()))))


def _broadcast(own: torch.Tensor, everyones: Callable[[int], torch.Tensor]) -> bool:
    dist.broadcast(own, dist.get_world_size() - 1)
    return torch.equal(own, everyones(dist.get_world_size() - 1))


def _all_gather(own: torch.Tensor, everyones: Callable[[int], torch.Tensor]) -> bool:
    pieces = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, own)
    return all(torch.equal(piece, everyones(rank)) for rank, piece in enumerate(pieces))


def _reduce_scatter(own: torch.Tensor, everyones: Callable[[int], torch.Tensor]) -> bool:
    ranks = range(dist.get_world_size())
    received = torch.empty_like(own)
    dist.reduce_scatter(received, [own.roll(rank) for rank in ranks])
    return torch.equal(received, sum(everyones(rank).roll(dist.get_rank()) for rank in ranks))


def _all_to_all(own: torch.Tensor, everyones: Callable[[int], torch.Tensor]) -> bool:
    ranks = range(dist.get_world_size())
    outgoing = torch.stack([own.roll(rank) for rank in ranks])
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing)
    return all(torch.equal(incoming[rank], everyones(rank).roll(dist.get_rank())) for rank in ranks)


COLLECTIVES = {
    "all_reduce": _all_reduce,
    "broadcast": _broadcast,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
}


def wrong_answers(kind: str, device: torch.device) -> Iterator[Flaw]:
    cases = [(size, dtype) for dtype in DTYPES for size in SIZES]
    if kind == "all_reduce":
        cases.append((LARGE_BYTES[device.type] // 4, torch.float32))
    for size, dtype in cases:

        def everyones(rank: int, size: int = size, dtype: torch.dtype = dtype) -> torch.Tensor:
            return pattern(rank, size, dtype, device)

        dtype_name = str(dtype).removeprefix("torch.")
        try:
            if not COLLECTIVES[kind](everyones(dist.get_rank()), everyones):
                yield Flaw("wrong", f"{size} {dtype_name} values came back wrong")
        except RuntimeError as error:
            if isinstance(error, dist.DistBackendError) or not is_lacking(error):  # NCCL's may quote "not supported"
                raise
            yield Flaw("lacking", dtype_name)


def bandwidth(device: torch.device) -> float:
    """Bytes all-reduced in a second."""
    values = torch.zeros(LARGE_BYTES[device.type] // 4, device=device)
    dist.all_reduce(values)  # to warm up
    values[0].item()  # waits for the device
    start = time.perf_counter()
    for _ in range(REPEATS):
        dist.all_reduce(values)
    values[0].item()
    return REPEATS * values.nbytes / (time.perf_counter() - start)


def wrong_copies(source: torch.device, target: torch.device) -> Iterator[Flaw]:
    for size in (1023, LARGE_BYTES["cpu"] // 4):
        expected = pattern(0, size, torch.float32, torch.device("cpu"))
        if num_wrong := int((expected.to(source).to(target, copy=True).cpu() != expected).sum()):
            yield Flaw("wrong", f"{num_wrong} of {size} values arrived wrong")
