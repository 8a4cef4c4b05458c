"""What this version of torch can do, and the private names that we rely on. Those of collectives are in c10d.py."""

import inspect
import sys
import threading
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _python_dispatch

from samestep.probes.patch import Original, Patch, module_exists

# What this version can do.
HAS_ACCELERATOR = hasattr(torch, "accelerator")
HAS_FSDP2 = HAS_ACCELERATOR or module_exists("torch.distributed._composable.fsdp")
SCALES_ON_CPU = hasattr(torch.amp, "GradScaler")
FUSES_ON_CPU = hasattr(torch, "_fused_adagrad_")  # it came with the CPU's kernels for all fused optimizers
UNBOXES_GROUPS = hasattr(dist.ProcessGroup, "unbox")
GLOO_SUMS_BFLOAT16 = UNBOXES_GROUPS  # they came in one release
BOXES_WORK = hasattr(dist.Work, "unbox") and hasattr(dist.Work, "boxed")
TELLS_REDUCTION = hasattr(torch.classes.c10d.ReduceOp(), "op")
TELLS_IF_AWAITED = any(entry.name == "async_op" for entry in torch.ops.c10d.allreduce_.default._schema.arguments)
REDISPATCHES = "with_keyset" in inspect.signature(torch.library.Library.impl).parameters

# Places to patch, as (module, name).
# FSDP2 became public in the release that brought torch.accelerator.
FSDP2 = "torch.distributed.fsdp._fully_shard" if HAS_ACCELERATOR else "torch.distributed._composable.fsdp"
FSDP_UNSHARD = f"{FSDP2}._fsdp_param", "FSDPParam.to_unsharded"
FSDP_PRECISION = f"{FSDP2}._fsdp_api", "MixedPrecisionPolicy.__init__"
OLD_FSDP_STREAMS = "torch.distributed._composable.fsdp._fsdp_param_group"
SCALER = "torch.amp" if SCALES_ON_CPU else "torch.cuda.amp"  # the module of GradScaler
LOSS_SCALINGS = [
    (SCALER, "GradScaler.scale"),
    ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler.scale"),
]
GROUP_SHUTDOWNS = [
    ("torch.distributed", "ProcessGroup.shutdown"),
    (dist.distributed_c10d.__name__, "_shutdown_backend"),
]
MAP_FETCH = "torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch"
LOADER_ITERATOR = "torch.utils.data.dataloader", "_BaseDataLoaderIter"
JOIN_COUNT = "torch.distributed.algorithms.join", "Join._get_num_nonjoined_procs"

AWAITED_TENSOR = "AsyncCollectiveTensor"  # what a functional collective returns
GENERATOR = torch._C.Generator  # the class itself, whatever `torch.Generator` has been replaced with
DATA_ATTRIBUTE = torch.Tensor.data  # a function mode sees `tensor.data = ...` as a method of this

without_function_modes = torch._C.DisableTorchFunction

COMPILER = "torch._dynamo"  # every optimizer imports it, which takes as long as torch itself

_entered: list[Any] = []
_packing_seen = threading.Event()  # the script has saved tensors through hooks, as activation checkpointing does


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first op would import dynamo, which takes seconds


def enter_for_good(mode: DispatchMode) -> None:
    """An older torch frees a mode that it sets aside, if nothing else holds it."""
    _entered.append(mode)
    mode.__enter__()


@contextmanager
def unobserved() -> Iterator[None]:
    """Our own tensor work: no mode sees it, and autograd does not either."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield


@contextmanager
def seen_by_modes() -> Iterator[None]:
    """Undoes `unobserved` for dispatch modes."""
    keys = (torch._C.DispatchKey.Python, torch._C.DispatchKey.PythonTLSSnapshot)
    excluded = [key for key in keys if torch._C._dispatch_tls_is_dispatch_key_excluded(key)]
    for key in excluded:
        torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
    try:
        yield
    finally:
        for key in excluded:
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, True)


def is_observed() -> bool:
    """False inside `unobserved`."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def is_compiling() -> bool:
    return torch.compiler.is_compiling() if hasattr(torch.compiler, "is_compiling") else torch._utils.is_compiling()


def has_compiled() -> bool:
    """Whether the script has asked for anything to be compiled."""
    frames = sys.modules.get(f"{COMPILER}.eval_frame")
    backends = [*getattr(frames, "cached_backends", {}).values(), getattr(frames, "most_recent_backend", None)]
    return any(map(callable, backends))  # to disable the compiler enters None


set_grad_enabled = torch._C._set_grad_enabled  # the public one makes an object at each call
set_frame_callback = torch._C._dynamo.eval_frame.set_eval_frame  # returns the one before


def leave_graph() -> None:
    """Has the compiler run the call that it is tracing as it is, with no warning."""
    if is_compiling():
        torch._dynamo.graph_break()


def never_compile(code: CodeType) -> None:
    sys.modules[f"{COMPILER}.eval_frame"].skip_code(code)


def step_hook_caller() -> CodeType:
    """The function that calls an optimizer's hooks around its step."""
    return torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def unfused_attention() -> AbstractContextManager[Any]:
    if module_exists("torch.nn.attention"):
        from torch.nn.attention import SDPBackend, sdpa_kernel

        return sdpa_kernel(SDPBackend.MATH)
    return torch.backends.cuda.sdp_kernel(enable_flash=False, enable_math=True, enable_mem_efficient=False)


def leave_modes() -> None:
    for _ in _python_dispatch._get_current_dispatch_mode_stack():
        _python_dispatch._pop_mode()


class ZeroPartition(NamedTuple):
    whole: tuple[int, ...]
    start: int
    length: int  # without padding
    is_part: bool  # if not, the one rank holds all of it


def zero_partition(tensor: torch.Tensor) -> ZeroPartition | None:
    """For a parameter that DeepSpeed's ZeRO stage 3 has partitioned."""
    if getattr(tensor, "ds_tensor", None) is None:
        return None
    each, group = tensor.ds_tensor.ds_numel, tensor.ds_process_group
    start = min(tensor.ds_numel, each * dist.get_rank(group))
    is_part = dist.get_world_size(group) > 1
    return ZeroPartition(tuple(tensor.ds_shape), start, min(each, tensor.ds_numel - start), is_part)


def is_managed_by_zero(parameter: torch.Tensor) -> bool:
    return hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")


def is_sharded_tensor(tensor: torch.Tensor) -> bool:
    """The kind that FSDP1's sharded state dict holds."""
    return type(tensor).__name__ == "ShardedTensor"


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor or of a partitioned parameter; any other tensor itself."""
    if type(tensor) is torch.Tensor:
        return tensor
    if partition := zero_partition(tensor):
        with unobserved():
            values = tensor.ds_tensor[: partition.length]
            return values if partition.is_part else values.view(partition.whole)
    if is_sharded_tensor(tensor):
        shards = tensor.local_shards()
        return shards[0].tensor if shards else torch.empty((0,) * len(tensor.size()), dtype=tensor.dtype)
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.elem if type(tensor).__name__ == AWAITED_TENSOR else tensor


def communicates(kinds: Iterable[type]) -> bool:
    """Whether an op on tensors of these types may start collectives, or wait for one."""
    return any(kind.__name__ in ("DTensor", AWAITED_TENSOR) for kind in kinds)


def is_pretending() -> bool:
    """Whether ops run on fake tensors, as they do while DTensor works out a result's shape."""
    return hasattr(torch._C, "_TorchDispatchModeKey") and bool(
        torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    )


def laid_out_like(whole: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """This rank's rows as a DTensor with the layout of `whole`, if that is one. No collective is issued."""
    if not hasattr(whole, "placements"):
        return rows
    from torch.distributed.tensor import DTensor  # slow to import, and loaded already if there is such a tensor

    return DTensor.from_local(rows, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride())


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return laid_out_like(tensor, local(tensor).clone())


def has_values(tensor: torch.Tensor) -> bool:
    """False on the meta device, and for the wrappers that torch.func passes through a model."""
    return not tensor.is_meta and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def is_wrapper(tensor: torch.Tensor) -> bool:
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def wrapped_tensors(wrapper: torch.Tensor) -> list[torch.Tensor]:
    """Those that it names for torch.compile, if it does."""
    names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else []
    return [getattr(wrapper, name) for name in names]


def holds_its_values(tensor: torch.Tensor) -> bool:
    """False for other layouts too, and where the storage was freed, as FSDP does between steps."""
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_plain and has_values(tensor) and tensor.untyped_storage().nbytes() > 0


def storage_key(tensor: torch.Tensor) -> Any:
    """The same for all views of one tensor's memory, and never reused while it is held."""
    tensor = local(tensor)
    with torch._C.DisableTorchFunction():
        return StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)


def address(tensor: torch.Tensor) -> int:
    tensor = local(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def fills_its_storage(tensor: torch.Tensor) -> bool:
    tensor = local(tensor)
    return (
        tensor.layout == torch.strided and tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
    )


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_parameters", {})


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_buffers", {})


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_modules", {})


def replicate(module: torch.nn.Module) -> torch.nn.Module:
    return module._replicate_for_data_parallel()


def is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.batchnorm._NormBase)


@cache
def op_name(op: Any) -> str:
    return op._schema.name.partition("::")[2]


def op_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_argument_names(op), args), **kwargs)


@cache
def _argument_names(op: Any) -> list[str]:
    return [entry.name for entry in op._schema.arguments]


def returns_tensors(op: Any) -> bool:
    """Whether a collective returns its first argument along with its handle."""
    return len(op._schema.returns) > 1


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    given = op_arguments(op, args, kwargs)
    written = (entry.name for entry in op._schema.arguments if entry.alias_info and entry.alias_info.is_write)
    return [given[name] for name in written if name in given]


def latest_node() -> int:
    """The number of the autograd node that belongs to the op being run forward."""
    return torch.autograd._get_sequence_nr() - 1


def running_node() -> tuple[int, str] | None:
    """The number and name of the autograd node being run backward."""
    node = torch._C._current_autograd_node()
    return None if node is None else (node._sequence_nr(), node.name())


def for_what_is_missing() -> list[Patch]:
    """Learns in another way what an older torch does not tell."""
    patches = []
    if not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"):
        patches.append(Patch("torch.autograd.graph", "saved_tensors_hooks.__enter__", _note_packing))
    if not SCALES_ON_CPU:  # these releases' compiler takes the hooks off every optimizer
        patches.append(Patch("torch._dynamo.eval_frame", "TorchPatcher.patch", _keep_step_hooks, optional=True))
    return patches


def _keep_step_hooks(original: Original) -> None:
    optimizer = torch.optim.Optimizer
    kinds: list[Any] = [
        kind for kind in vars(torch.optim).values() if isinstance(kind, type) and issubclass(kind, optimizer)
    ]
    steps = {kind: (kind.step, getattr(kind.step, "hooked", False)) for kind in kinds}
    original()
    for kind, (step, was_hooked) in steps.items():
        if was_hooked:
            kind.step = step
        else:
            kind.step.hooked = False


def for_tensor_subclasses() -> list[Patch]:
    """An older torch cannot give a subclass to a tensor that a dispatch mode has seen."""

    class Passing(DispatchMode):
        def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
            return op(*args, **(kwargs or {}))

    def unseen(original: Original, *args: Any, **kwargs: Any) -> Any:
        with _python_dispatch._disable_current_modes():
            return original(*args, **kwargs)

    try:
        with Passing():
            torch.empty(0).as_subclass(torch.nn.Parameter)
    except RuntimeError:
        return [Patch("torch", "Tensor.as_subclass", unseen)]
    return []


def half_type_of_cpu() -> torch.dtype:
    """For autocast: float16, as on a GPU, if the CPU has kernels for it."""
    return torch.float16 if SCALES_ON_CPU else torch.bfloat16


def _note_packing(original: Original, hooks: Any) -> Any:
    _packing_seen.set()
    return original(hooks)


def accept_as_stream_and_event(kind: type) -> None:
    """An older dynamo insists on its own base classes."""
    for name in ("_StreamBase", "_EventBase"):
        base = getattr(sys.modules.get("torch._streambase"), name, None)
        if isinstance(base, ABCMeta):
            base.register(kind)


def batches_of_indices(loader: torch.utils.data.DataLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def dataset_of(iterator: Any) -> Any:
    return iterator._dataset


def keeps_order(iterator: Any) -> bool:
    return getattr(iterator, "_in_order", True)


def total_size(tensors: list[torch.Tensor]) -> float:
    """Of tensors on one device. It is finite only if all their values are."""
    if tensors[0].is_cpu:
        return sum(tensor.sum().item() for tensor in tensors)
    return torch.stack(torch._foreach_norm(tensors)).sum().item()


def pin_memory(batch: Any) -> Any:
    return torch.utils.data._utils.pin_memory.pin_memory(batch)


def loss_scale(scaler: Any) -> float:
    return scaler.get_scale() if scaler.is_enabled() else 1.0


def unsharded_parameter(fsdp_parameter: Any) -> torch.Tensor:
    """The whole parameter that autograd sees, where the optimizer holds a sharded one."""
    return fsdp_parameter._unsharded_param


def at_end_of_backward(task: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(task)


def node_number(node: Any) -> int:
    return node._sequence_nr()


def saved_tensors(node: Any) -> dict[str, torch.Tensor]:
    """Those that an autograd node holds as they are. Unpacking a checkpointed one would run the model again."""
    raw = {name: getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")}
    unknown_hook = _packing_seen.is_set()
    single = {name: saved for name, saved in raw.items() if isinstance(saved, torch._C._autograd.SavedTensor)}
    plain = [name for name, saved in single.items() if not getattr(saved, "unpack_hook", unknown_hook)]
    found = {name.removeprefix("_raw_saved_"): getattr(node, name.removeprefix("_raw")) for name in plain}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def loss_scale_tensor(scaler: Any) -> torch.Tensor:
    return scaler._scale


def is_built(module: torch.nn.Module) -> bool:
    return type(module.__dict__.get("_modules")) in (dict, OrderedDict) and "_parameters" in module.__dict__


def persistent_buffers(module: torch.nn.Module) -> list[str]:
    return [name for name in own_buffers(module) if name not in module.__dict__.get("_non_persistent_buffers_set", ())]
