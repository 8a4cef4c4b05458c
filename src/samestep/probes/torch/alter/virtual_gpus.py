"""The rest of torch.cuda, for a machine with no GPU."""

import functools
import time
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samestep.probes.patch import Original, Patch, bind, returning
from samestep.probes.session import Session
from samestep.probes.sites import caller
from samestep.probes.torch import compat
from samestep.probes.torch.alter.cpu_kernels import OLD_SCALER, missing_cpu_kernels
from samestep.probes.torch.alter.devices import DeviceNumbers, Devices, called_by_torch
from samestep.towers.batchnorm import global_batch_norm, replacing_batch_norm
from samestep.towers.collectives import total

MEMORY = 80 * 2**30
NAME = "samestep virtual GPU"
ANSWERS: dict[str, Any] = {
    "get_device_name": NAME,
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(
        name=NAME, major=8, minor=0, total_memory=MEMORY, multi_processor_count=108, uuid="virtual"
    ),
    "is_bf16_supported": True,
    "is_tf32_supported": True,
    "is_current_stream_capturing": False,
    "mem_get_info": (MEMORY, MEMORY),
    "memory_stats": {},
    "memory_summary": "",
    "nccl.version": (2, 27, 0),
    "get_rng_state_all": [],
    **dict.fromkeys(
        "memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached "
        "utilization nvtx.range_push nvtx.range_pop".split(),
        0,
    ),
    **dict.fromkeys(
        "init synchronize empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated set_stream "
        "reset_max_memory_cached reset_accumulated_memory_stats set_rng_state set_rng_state_all nvtx.mark "
        "set_per_process_memory_fraction".split()
    ),
}
TENSOR_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Char", "Bool")


class Queue:
    """A stream or an event. Work on the CPU is already in order, so there is nothing to wait for."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = 0.0

    def __enter__(self) -> "Queue":
        return self

    def record(self, *args: Any) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "Queue") -> float:
        return 1000 * (end._time - self._time)

    def query(self) -> bool:
        return True

    def record_event(self, *args: Any) -> "Queue":
        return Queue()

    def wait(self, *args: Any) -> None:
        pass

    synchronize = wait_stream = wait_event = __exit__ = wait


def virtual_gpus(session: Session, devices: Devices) -> list[Patch]:
    def outside_torch(value: Any) -> Any:
        """Libraries must see GPUs, or they train each rank alone; torch must not, or it calls the driver."""
        return lambda original, *args, **kwargs: original(*args, **kwargs) if called_by_torch() else value

    def is_available(original: Original) -> bool:
        """An older FSDP2 asks only so that it can make streams."""
        return caller().f_globals.get("__name__") == compat.OLD_FSDP_STREAMS or not called_by_torch() or original()

    def is_cuda(tensor: torch.Tensor) -> bool:
        """Libraries get the true answer, since they pick their kernels by it."""
        if not compat.SCALES_ON_CPU and caller().f_globals.get("__name__") == OLD_SCALER:
            return True
        return devices.in_use and bool(session.sites.user_file(caller().f_code.co_filename))

    def get_device(original: Original, tensor: torch.Tensor) -> int:
        return devices.current if devices.in_use and not called_by_torch() else original(tensor)

    def to_host(original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Leaving a GPU makes a copy, which scripts rely on when they keep an average or the best weights."""
        result = original(tensor, *args, **kwargs)
        return result.clone() if result is tensor and devices.in_use and not called_by_torch() else result

    def seed(original: Original, value: int) -> None:
        # Virtual GPUs draw from the CPU's generator, so the rules must be told when a real one's would differ.
        if not session.muted:
            session.state("GPU seed", value)
            if called_by_torch():
                session.state("seed", value)
        original(value)

    def set_device(original: Original, device: Any) -> None:
        if not called_by_torch():
            devices.used()
            devices.current = device if isinstance(device, int) else torch.device(device).index or 0

    def cpu_type(original: Original, *args: Any, **kwargs: Any) -> Any:
        return original(*(arg.replace(".cuda", "") if isinstance(arg, str) else arg for arg in args), **kwargs)

    def type_of(original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Megatron asserts by this name that its gradients are on a GPU."""
        found = cpu_type(original, tensor, *args, **kwargs)
        asks = caller().f_globals.get("__name__", "").startswith("megatron.")
        is_a_name = isinstance(found, str) and ".cuda" not in found
        return found.replace("torch.", "torch.cuda.") if is_a_name and devices.in_use and asks else found

    def on_cpu(argument: str) -> Any:
        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            call = bind(original, args, kwargs)
            call.arguments[argument] = "cpu"
            return original(*call.args, **call.kwargs)

        return around

    def add_group(original: Original, optimizer: Any, group: dict[str, Any]) -> None:
        original(optimizer, group)
        if optimizer.param_groups[-1].get("capturable"):
            optimizer.param_groups[-1]["capturable"] = False

    def sync_batch_norm(original: Original, module: nn.SyncBatchNorm, values: torch.Tensor) -> torch.Tensor:
        shared = module.training and dist.is_initialized() and dist.get_world_size(module.process_group) > 1
        reduce = functools.partial(total, group=module.process_group)
        with replacing_batch_norm(functools.partial(global_batch_norm, reduce)) if shared else nullcontext():
            return nn.BatchNorm1d.forward(module, values)

    torch.Tensor.is_cuda = property(is_cuda)
    torch.cuda.Stream = torch.cuda.Event = Queue
    compat.accept_as_stream_and_event(Queue)
    for name in TENSOR_TYPES:
        setattr(torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    DeviceNumbers().__enter__()
    both = ("torch.cuda", "torch.accelerator")
    return [
        *(Patch(module, name, returning(value), True) for module in both for name, value in ANSWERS.items()),
        *(Patch(module, "is_available", is_available) for module in both),
        *(
            Patch(module, name, returning(Queue()), True)
            for module in both
            for name in ("current_stream", "default_stream")
        ),
        *(Patch("torch.cuda", name, returning(nullcontext())) for name in ("stream", "nvtx.range")),
        *(Patch("torch.cuda", f"device.{name}", returning(None)) for name in ("__init__", "__enter__", "__exit__")),
        *(Patch("torch.accelerator", name, set_device, True) for name in ("set_device_index", "set_device_idx")),
        Patch("torch.cuda", "set_device", set_device),
        Patch("torch.cuda", "current_device", lambda original: devices.current),
        *(
            Patch(module, "get_rng_state", lambda *args, **kwargs: torch.zeros(16, dtype=torch.uint8))
            for module in ("torch.cuda", "torch.cuda.random")
        ),
        Patch("torch.accelerator", "current_device_index", lambda original: devices.current, optional=True),
        Patch("torch.accelerator", "current_accelerator", outside_torch(torch.device("cuda"))),
        *(Patch("torch.cuda", name, seed) for name in ("manual_seed", "manual_seed_all")),
        Patch("torch", "Tensor.get_device", get_device),
        Patch("torch", "Tensor.cpu", to_host),
        Patch("torch", "Tensor.pin_memory", lambda original, tensor, *args, **kwargs: tensor),
        Patch("torch", "Tensor.record_stream", returning(None)),
        Patch("torch", "Tensor.type", type_of),
        Patch("torch", "set_default_tensor_type", cpu_type),
        Patch("torch.amp", "GradScaler.__init__", on_cpu("device"), optional=not compat.SCALES_ON_CPU),
        *missing_cpu_kernels(),
        Patch("torch.optim", "Optimizer.add_param_group", add_group),
        Patch("torch.distributed", "is_nccl_available", outside_torch(True)),
        Patch("torch.distributed.device_mesh", "init_device_mesh", on_cpu("device_type")),
        Patch("torch.distributed", "init_device_mesh", on_cpu("device_type"), optional=True),
        Patch("torch.distributed.device_mesh", "DeviceMesh.__init__", on_cpu("device_type")),
        Patch("torch.nn", "SyncBatchNorm.forward", sync_batch_norm),
        Patch("torch.nn.parallel", "DistributedDataParallel._passing_sync_batchnorm_handle", returning(None)),
    ]
