"""The process group, and sums and gathers over it that gradients flow back through."""

import atexit
import os
import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


def world_size(group: Any = None) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: torch.Tensor, group: Any) -> torch.Tensor:
        context.group = group
        total = local.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Sum.apply(gradient, context.group), None


def total(local: torch.Tensor, group: Any = None) -> torch.Tensor:
    """The sum of every rank's tensor."""
    return local if world_size(group) == 1 else _Sum.apply(local, group)


def row_counts(local: torch.Tensor) -> list[int]:
    counts = torch.zeros(world_size(), dtype=torch.int64, device=local.device)
    counts[dist.get_rank()] = len(local)
    dist.all_reduce(counts)
    return counts.tolist()


def _row_counts_if_alike(local: torch.Tensor) -> list[int]:
    """Rows of unequal size would abort some ranks inside the backend. The shapes travel with the counts."""
    table = torch.zeros(world_size(), 2, dtype=torch.int64, device=local.device)
    kind = f"{list(local.shape[1:])} of {local.dtype}"
    table[dist.get_rank()] = torch.tensor([len(local), zlib.crc32(kind.encode())])
    dist.all_reduce(table)
    counts, kinds = table.T.tolist()
    if len(set(kinds)) > 1:
        described = [""] * len(counts)
        dist.all_gather_object(described, kind)
        odd = next(rank for rank, other in enumerate(described) if other != described[0])
        raise ValueError(
            f"gather needs rows of one shape and type, but rank 0 has {described[0]} and rank {odd} has "
            f"{described[odd]}. Pad them to one width"
        )
    return counts


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, local: torch.Tensor) -> torch.Tensor:
        counts = _row_counts_if_alike(local)
        context.rows = sum(counts[: dist.get_rank()]), len(local)
        padded = local.new_zeros(max(counts), *local.shape[1:])
        padded[: len(local)] = local
        pieces = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(pieces, padded)
        return torch.cat([piece[:count] for piece, count in zip(pieces, counts)])

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return total(gradient).narrow(0, *context.rows)


def gather(local: torch.Tensor) -> torch.Tensor:
    """Every rank's rows, in rank order. Ranks may have different numbers of them."""
    return local if world_size() == 1 else _Gather.apply(local)


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def from_first_rank(produce: Callable[[], T]) -> T:
    """Rank 0 calls `produce`. Every rank gets the result, or raises its error, so none is left waiting."""
    if world_size() == 1:
        return produce()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = produce()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def copy_from_first_rank(tensors: Iterable[torch.Tensor]) -> None:
    if world_size() == 1:
        return
    for tensor in tensors:
        values = tensor.detach().contiguous()
        dist.broadcast(values, src=0)
        tensor.detach().copy_(values)


def join_world(device: torch.device | str | None) -> torch.device:
    """Joins the process group that torchrun describes, if there is one, and picks this rank's device."""
    chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if chosen.type == "cuda":
        if chosen.index is None:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(chosen)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo")
        atexit.register(_leave_world)
    return chosen


def _leave_world() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
