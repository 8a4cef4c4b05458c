"""Makes gloo take what NCCL takes, where it stands in for it: shapes, types, reductions and futures."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from samestep.probes.torch import c10d, compat

Call = Callable[..., Any]
GLOO_LACKS = (torch.bfloat16, torch.int16, torch.float8_e4m3fn, torch.float8_e5m2)  # bfloat16 in older versions only
_thread = threading.local()  # holds the factor of the latest reduction that this thread chose


def stand_in_for_nccl() -> Any:
    """It holds until the object that this returns is dropped."""
    c10d.on_reduction_chosen(lambda factor: setattr(_thread, "factor", factor))
    return c10d.intercept_collectives(HANDLERS.__contains__, _run)


def _run(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Call) -> Any:
    with compat.unobserved():
        outputs = HANDLERS[compat.op_name(op)](call, *args)
    if outputs is None:
        return call()
    work = c10d.finished_work(outputs)
    return (args[0], work) if compat.returns_tensors(op) else work


def _finish(result: Any) -> None:
    if (work := c10d.work_of(result)) is not None:
        work.wait()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """NCCL only counts the elements. Like it, this refuses to write to a tensor that is not contiguous."""
    return tensor.detach().view(-1)


def _movable(tensor: torch.Tensor) -> torch.Tensor:
    """For a collective that does no arithmetic, and so can move any type as bytes."""
    return _flat(tensor).view(torch.uint8) if tensor.dtype in GLOO_LACKS else _flat(tensor)


def _needs_a_sum(reduction: Any) -> bool:
    """gloo averages no integers, and an older one nothing at all."""
    return c10d.reduction_name(reduction) in ("other", "avg")


def _must_be_widened(tensor: torch.Tensor) -> bool:
    return tensor.dtype == torch.bfloat16 and not compat.GLOO_SUMS_BFLOAT16


def _reducer(group: Any, reduction: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that returns a new tensor with the reduction over all ranks."""
    members, name = c10d.group_of(group), c10d.reduction_name(reduction)
    chosen = "sum" if _needs_a_sum(reduction) else name
    factor = getattr(_thread, "factor", None)
    if name == "other" and factor is None:
        raise ValueError("Cannot use a bitwise ReduceOp with NCCL")

    def reduce(tensor: torch.Tensor) -> torch.Tensor:
        dtype = torch.float32 if _must_be_widened(tensor) else tensor.dtype
        total = tensor.detach().to(dtype, memory_format=torch.contiguous_format, copy=True)
        if name == "other":
            total *= factor
        dist.all_reduce(total, getattr(dist.ReduceOp, chosen.upper()), members)
        if name == "avg":
            return total.div(members.size(), rounding_mode=None if total.is_floating_point() else "trunc")
        return total

    return reduce


def _all_reduce(call: Call, tensors: list[torch.Tensor], group: Any, reduction: Any, *rest: Any) -> Any:
    is_bitwise = c10d.reduction_name(reduction) == "other" and getattr(_thread, "factor", None) is None
    if is_bitwise or not (_needs_a_sum(reduction) or _must_be_widened(tensors[0])):
        return None
    reduce = _reducer(group, reduction)
    for tensor in tensors:
        tensor.detach().copy_(reduce(tensor))
    return tensors


def _broadcast(call: Call, tensors: list[torch.Tensor], *rest: Any) -> Any:
    if tensors[0].dtype not in GLOO_LACKS:
        return None
    _finish(call([_movable(tensor) for tensor in tensors], *rest))
    return tensors


def _gather_into_tensor(call: Call, whole: torch.Tensor, part: torch.Tensor, group: Any, *rest: Any) -> Any:
    return _gather_into_tensors(call, [whole], [part], group)


def _gather_into_tensors(call: Call, wholes: list[Any], parts: list[Any], group: Any, *rest: Any) -> Any:
    """Through a list, since an older gloo gathers into nothing else."""
    members = c10d.group_of(group)
    for whole, part in zip(wholes, parts):
        if whole.numel() != part.numel() * members.size() or whole.dtype != part.dtype:
            raise ValueError("output tensor must have the input's type, and world size times its size")
        dist.all_gather(list(_flat(whole).view(members.size(), part.numel())), part.detach(), members)
    return wholes


def _gather_into_list(call: Call, lists: list[Any], parts: list[torch.Tensor], group: Any, *rest: Any) -> Any:
    """The pieces may have any shapes, and unequal sizes."""
    pieces, part = lists[0], _movable(parts[0].contiguous())
    sizes = [piece.numel() * piece.element_size() // part.element_size() for piece in pieces]
    padded = torch.cat([part, part.new_zeros(max(sizes) - len(part))]) if len(set(sizes)) > 1 else part
    received = [part.new_empty(max(sizes)) for _ in pieces]
    _finish(call([received], [padded], group, *rest))
    for piece, values, size in zip(pieces, received, sizes):
        piece.detach().copy_(values[:size].view(piece.dtype).view(piece.shape))
    return pieces


def _scatter_tensor(call: Call, part: torch.Tensor, whole: torch.Tensor, group: Any, reduction: Any, *rest: Any) -> Any:
    return _scatter_tensors(call, [part], [whole], group, reduction)


def _scatter_tensors(call: Call, parts: list[Any], wholes: list[Any], group: Any, reduction: Any, *rest: Any) -> Any:
    members, reduce = c10d.group_of(group), _reducer(group, reduction)
    for part, whole in zip(parts, wholes):
        if whole.numel() != part.numel() * members.size():
            raise ValueError("input tensor must be the same size as output size times world size")
        total = reduce(whole).view(members.size(), part.numel())
        _flat(part).copy_(total[members.rank()])
    return parts


def _scatter_list(call: Call, parts: list[Any], lists: list[Any], group: Any, reduction: Any, *rest: Any) -> Any:
    total = _reducer(group, reduction)(torch.cat([piece.reshape(-1) for piece in lists[0]]))
    pieces = total.split([piece.numel() for piece in lists[0]])
    _flat(parts[0]).copy_(pieces[c10d.group_of(group).rank()])
    return parts


# Each finishes the collective and returns its outputs, or returns None if gloo can take the call as it is.
HANDLERS: dict[str, Callable[..., Any]] = {
    "allreduce_": _all_reduce,
    "allreduce_coalesced_": _all_reduce,
    "broadcast_": _broadcast,
    "allgather_": _gather_into_list,
    "_allgather_base_": _gather_into_tensor,
    "allgather_into_tensor_coalesced_": _gather_into_tensors,
    "reduce_scatter_": _scatter_list,
    "_reduce_scatter_base_": _scatter_tensor,
    "reduce_scatter_tensor_coalesced_": _scatter_tensors,
}
