"""Gets groups and handles into and out of the dispatcher's boxes, for a torch that has no `boxed` and `unbox`.

A group's methods box their arguments and unbox their results, so each of these calls one and steps in between.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from samestep.probes.torch import compat

SAME_GROUP = """
def same(one: __torch__.torch.classes.c10d.ProcessGroup, other: __torch__.torch.classes.c10d.ProcessGroup):
    return one.capsule is other.capsule
"""
BROADCASTABLE = (torch.float32, torch.float64, torch.float16, torch.int64, torch.int32, torch.uint8)
_boxes: dict[Any, Any] = {}  # by group


class _InBetween(compat.DispatchMode):
    def __init__(self, answer: Callable[..., Any]) -> None:
        super().__init__()
        self._answer = answer

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._answer(*args)


def _ask(group: Any, answer: Callable[..., Any]) -> Any:
    """`answer` gets the op's arguments and returns a boxed handle. Nothing is sent."""
    carrier = _carrier()
    with compat.without_function_modes(), compat.seen_by_modes(), _InBetween(answer):
        return group.allreduce_coalesced([carrier])


@cache
def _carrier() -> torch.Tensor:
    with compat.unobserved():
        return torch.zeros(1, device="cpu")


@cache
def _same_group() -> Callable[[Any, Any], bool]:
    return torch.jit.CompilationUnit(SAME_GROUP).same


@cache
def _group_of_one() -> Any:
    options = dist.ProcessGroupGloo._Options()
    options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    group = dist.ProcessGroup(dist.HashStore(), 0, 1, dist.ProcessGroup.Options(backend="gloo"))
    backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return group


def _box_of(group: Any) -> Any:
    def keep(tensors: Any, boxed: Any, *rest: Any) -> Any:
        _boxes[group] = boxed
        return torch.classes.c10d.Work()

    if group not in _boxes:
        _ask(group, keep)
    return _boxes[group]


def group_in(boxed: Any) -> Any:
    groups = dist.distributed_c10d._world.pg_names
    for destroyed in _boxes.keys() - groups.keys():
        del _boxes[destroyed]
    return next(group for group in groups if _same_group()(boxed, _box_of(group)))


def work_in(boxed: Any) -> Any:
    return _ask(dist.group.WORLD, lambda *args: boxed)


def finished_work(result: list[torch.Tensor]) -> Any:
    """Its future holds the first tensor of `result`, which one rank has broadcast to itself."""
    broadcast = torch.ops.c10d.broadcast_.default
    with compat.unobserved():
        first = result[0] if result[0].dtype in BROADCASTABLE else _carrier()
        _, work = broadcast._op_dk(torch._C.DispatchKey.CPU, [first.detach()], _box_of(_group_of_one()), 0, 0, -1)
    work.wait()
    return work
