"""Collectives as torch's dispatcher shows them, with their groups, reductions and handles in boxes."""

import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from samestep.probes.patch import Original, Patch, bind
from samestep.probes.sites import caller
from samestep.probes.torch import compat, sealed_boxes
from samestep.probes.torch.tensors import tensors_in

REDUCTIONS = ("sum", "avg", "product", "min", "max")  # by their numbers in ReduceOp
REDUCING_METHODS = (
    "allreduce allreduce_coalesced reduce reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced".split()
)
FUNCTIONAL_COLLECTIVES = "torch.distributed._functional_collectives"
REDUCING_FUNCTIONS = (
    "all_reduce all_reduce_coalesced reduce_scatter_tensor reduce_scatter_tensor_autograd "
    "reduce_scatter_tensor_coalesced"
).split()


class _UnderWay(threading.local):
    """What this thread has asked for, where the op itself does not say."""

    reduction: int | None = None
    awaited = False


_under_way = _UnderWay()


def for_what_is_missing() -> list[Patch]:
    patches = []
    if not compat.TELLS_REDUCTION:
        patches += [Patch("torch.distributed", f"ProcessGroup.{name}", _reduce) for name in REDUCING_METHODS]
        patches += [Patch(FUNCTIONAL_COLLECTIVES, name, _reduce, optional=True) for name in REDUCING_FUNCTIONS]
    if not compat.TELLS_IF_AWAITED:
        patches.append(Patch("torch.distributed", "all_reduce", _all_reduce))
    return patches


def _reduce(original: Original, *args: Any, **kwargs: Any) -> Any:
    given = (getattr(value, "reduceOp", value) for value in (*args, *kwargs.values()))
    named = (getattr(dist.ReduceOp, value.upper(), None) if isinstance(value, str) else value for value in given)
    kinds = (dist.ReduceOp, dist.ReduceOp.RedOpType)
    chosen = next((value for value in named if isinstance(value, kinds)), dist.ReduceOp.SUM)
    outer, _under_way.reduction = _under_way.reduction, int(getattr(chosen, "op", chosen))
    try:
        return original(*args, **kwargs)
    finally:
        _under_way.reduction = outer


def _all_reduce(original: Original, *args: Any, **kwargs: Any) -> Any:
    _under_way.awaited = not bind(original, args, kwargs).arguments.get("async_op")
    try:
        return original(*args, **kwargs)
    finally:
        _under_way.awaited = False


def group_of(boxed: Any) -> Any:
    return dist.ProcessGroup.unbox(boxed) if compat.UNBOXES_GROUPS else sealed_boxes.group_in(boxed)


def describe_group(boxed: Any) -> tuple[str, tuple[int, ...]]:
    return describe_unboxed(group_of(boxed))


def describe_unboxed(group: Any) -> tuple[str, tuple[int, ...]]:
    return name_of(group), tuple(dist.get_process_group_ranks(group))


def name_of(group: Any) -> str:
    return group.group_name if hasattr(group, "group_name") else dist.distributed_c10d._world.pg_names[group]


def reduction_name(boxed: Any) -> str:
    """Where the box does not tell, one that native code starts is taken for a sum, as DDP's are."""
    number = boxed.op() if compat.TELLS_REDUCTION else _under_way.reduction or 0
    return REDUCTIONS[number] if number < len(REDUCTIONS) else "other"


def knows_reduction(beneath: str) -> bool:
    """False for one that compiled code starts through an op. `beneath` begins the names of the asker's modules."""
    if compat.TELLS_REDUCTION or _under_way.reduction is not None:
        return True
    frame = caller()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith((beneath, __name__)):
        frame = frame.f_back
    return frame.f_globals.get("__name__") != "torch._ops"


def is_awaited(arguments: dict[str, Any]) -> bool:
    """Whether the caller of an all-reduce waits for it at once."""
    return not arguments.get("async_op", True) or _under_way.awaited


def work_of(result: Any) -> Any:
    """The handle on a collective that returned `result`, if it has one."""
    boxed = result[-1] if isinstance(result, tuple) else result
    if boxed is None:
        return None
    return dist.Work.unbox(boxed) if compat.BOXES_WORK else sealed_boxes.work_in(boxed)


def before_method_of_work(name: str, react: Callable[[Any], None]) -> None:
    """Tells `react` of each handle that this method is called on."""
    real = getattr(dist.Work, name)

    def method(work: Any, *args: Any, **kwargs: Any) -> Any:
        react(work)
        return real(work, *args, **kwargs)

    setattr(dist.Work, name, method)


def around_waiting(run: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """`run` is given each handle that is waited for, and the call that waits."""
    real = dist.Work.wait
    dist.Work.wait = lambda work, *args, **kwargs: run(work, lambda: real(work, *args, **kwargs))


def group_named(name: Any) -> Any:
    """A functional collective names its group."""
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def finished_work(result: list[torch.Tensor]) -> Any:
    """A handle for a collective's op to return, whose future holds `result`."""
    if not compat.BOXES_WORK:
        return sealed_boxes.finished_work(result)
    future: Any = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def on_reduction_chosen(take: Callable[[Any], None]) -> None:
    """Tells `take` the factor of each PREMUL_SUM, or None for another reduction. An op's own arguments lack it."""
    native = torch._C._distributed_c10d

    def watched(real: property) -> property:
        def choose(options: Any, reduction: Any) -> None:
            real.__set__(options, reduction)
            take(real.__get__(options).__getstate__()[1])

        return property(real.fget, choose)

    for options in (native.AllreduceOptions, native.AllreduceCoalescedOptions, native.ReduceScatterOptions):
        options.reduceOp = watched(options.reduceOp)


def intercept_collectives(wanted: Callable[[str], bool], run: Callable[..., Any]) -> Any:
    """Puts `run` in front of the backends' kernels, until the library that this returns is dropped.

    Its last argument makes the call, with other positional arguments if it is given any.
    """
    library, key = torch.library.Library("c10d", "IMPL"), torch._C.DispatchKey.BackendSelect

    def register(name: str, op: Any) -> None:
        def with_keys(keys: Any, *args: Any, **kwargs: Any) -> Any:
            return run(op, args, kwargs, lambda *other: op.redispatch(keys.remove(key), *(other or args), **kwargs))

        def without_keys(*args: Any, **kwargs: Any) -> Any:
            return run(op, args, kwargs, lambda *other: op._op_dk(_backend_key(args), *(other or args), **kwargs))

        if compat.REDISPATCHES:
            library.impl(name, with_keys, "BackendSelect", with_keyset=True)
        else:
            library.impl(name, without_keys, "BackendSelect")

    for namespace, _, name in (entry.partition("::") for entry in torch._C._dispatch_get_all_op_names()):
        if namespace == "c10d" and wanted(name):
            register(name, getattr(torch.ops.c10d, name).default)
    return library


def _backend_key(args: tuple[Any, ...]) -> Any:
    tensor = tensors_in(args)[0]
    return torch._C._dispatch_key_parse(("Sparse" if tensor.is_sparse else "") + tensor.device.type.upper())


def second_connection_to_store() -> Any:
    """A TCP store's client serves one call at a time, and the script's may be waiting."""
    store = inner = dist.distributed_c10d._get_default_store()
    if hasattr(store, "clone"):
        return store.clone()
    while isinstance(inner, dist.PrefixStore):
        inner = inner.underlying_store
    return dist.TCPStore(inner.host, inner.port, wait_for_workers=False) if isinstance(inner, dist.TCPStore) else store


def is_lost_connection(error: Exception) -> bool:
    if hasattr(dist, "DistError"):
        return isinstance(error, dist.DistError)
    return isinstance(error, RuntimeError) and any(
        word in str(error) for word in ("Connection", "Broken pipe", "Socket")
    )
