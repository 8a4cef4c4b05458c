"""Shows the script as many GPUs as the run has ranks, and puts its tensors on the devices that exist."""

import os
import socket
from typing import Any

import torch

from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.sites import called_by, caller
from samestep.recording.events import DEVICE, EMULATED, NO_SUCH_GPU, SHARED_GPUS

FACTORIES = (
    "arange as_tensor asarray bartlett_window blackman_window empty empty_like empty_strided eye full full_like "
    "hamming_window hann_window linspace logspace normal ones ones_like rand rand_like randint randint_like randn "
    "randn_like randperm scalar_tensor sparse_coo_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros "
    "zeros_like kaiser_window fft.fftfreq fft.rfftfreq"
).split()
METHODS = ("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros")
PER_DEVICE = (
    "set_device synchronize current_stream default_stream get_device_name get_device_properties "
    "get_device_capability memory_allocated max_memory_allocated memory_reserved max_memory_reserved mem_get_info "
    "reset_peak_memory_stats memory_stats get_rng_state memory_summary"
).split()


def called_by_torch() -> bool:
    return called_by("torch")


class Devices:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._real_count = torch.cuda.device_count
        self._counts: dict[str | None, int] = {}  # by the GPUs that are visible
        can_use_gpus = (torch.version.cuda or torch.version.hip) and session.plan.device != "cpu"
        self.virtual = not (can_use_gpus and self.num_real)
        self.current = 0
        self.in_use = False  # the script has asked for a GPU

    @property
    def num_real(self) -> int:
        """A script may choose its GPUs after it has imported torch, and an older torch never counts them again."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible not in self._counts:
            self._counts[visible] = self._real_count()
            if not torch.cuda.is_initialized() and hasattr(self._real_count, "cache_clear"):
                self._real_count.cache_clear()
        return self._counts[visible]

    @property
    def description(self) -> str:
        """What the script has really used so far."""
        if self.virtual or not self.in_use:
            return "cpu"
        return f"{self.num_real} x cuda {torch.version.cuda or torch.version.hip}"

    @property
    def are_shared(self) -> bool:
        """Each emulated machine counts its GPUs from the first."""
        return not self.virtual and (self.num_real < self._session.num_devices or self._session.num_nodes > 1)

    def used(self) -> None:
        is_first, self.in_use = not self.in_use, True
        if not self.virtual and not self.num_real:
            self._session.refuse(NO_SUCH_GPU)
        if is_first and not self.virtual:
            self._session.state(DEVICE, self.description)
        if self.virtual:
            self._session.note("altered", EMULATED)
        elif self.are_shared:
            self._session.note("altered", f"{self._session.num_devices} ranks shared {self.num_real} GPU(s)")
            self._session.note("unchecked", SHARED_GPUS)

    def place(self, device: Any) -> Any:
        """Where a tensor meant for `device` goes. Anything that does not name a GPU comes back unchanged."""
        if type(device) is int and device >= 0:  # torch.cuda takes a negative one for none
            device = f"cuda:{device}"
        if not isinstance(device, (str, torch.device)) or not str(device).startswith("cuda"):
            return device
        self.used()
        return torch.device("cpu") if self.virtual else self.existing(torch.device(device))

    def existing(self, device: torch.device) -> torch.device:
        """The real GPU that stands for this one."""
        is_beyond = device.type == "cuda" and (device.index or 0) >= self.num_real > 0
        return torch.device("cuda", device.index % self.num_real) if is_beyond else device

    def note_model(self, model: torch.nn.Module) -> None:
        """Native code can put a model on a GPU without passing `place`."""
        if not self.in_use and any(parameter.device.type == "cuda" for parameter in model.parameters()):
            self.used()

    def before_communicating(self, rank: int) -> None:
        if self.are_shared:
            # NCCL refuses two ranks on one GPU unless it takes them for different machines.
            os.environ.update(NCCL_HOSTID=f"{socket.gethostname()}-{rank}", NCCL_IB_DISABLE="1")

    def patches(self) -> list[Patch]:
        patches = [
            Patch("torch.cuda", "device_count", self._count),
            Patch("torch.accelerator", "device_count", self._count),
            Patch("torch", "Tensor.to", self._to),
            Patch("torch", "Tensor.cuda", self._cuda),
            Patch("torch.serialization", "default_restore_location", self._restore),
            Patch("torch.utils._device", "DeviceContext.__init__", self._to),
            Patch("torch._C", "_nn._parse_to", self._first_argument),
            Patch("torch.nn.parallel", "DistributedDataParallel.__init__", self._wrap),
            Patch("torch.distributed", "barrier", self._barrier),
            Patch("safetensors.torch", "load_file", self._load_file),
            *(Patch("torch", name, self._keywords) for name in FACTORIES),
            *(Patch("torch", f"Tensor.{name}", self._keywords) for name in METHODS),
        ]
        if not self.virtual:
            patches += [Patch("torch.cuda", name, self._first_argument) for name in PER_DEVICE]
            patches += [
                Patch("torch.accelerator", n, self._first_argument, True)
                for n in ("set_device_index", "set_device_idx")
            ]
            patches += [Patch("torch.cuda", name, self._to) for name in ("device.__init__", "set_rng_state")]
        return patches

    def _count(self, original: Original) -> int:
        if called_by_torch():
            return 0 if self.virtual else original()
        if count := self._session.changes.visible_devices:
            self._session.note("altered", f"the 1-rank run saw {count} GPUs, since the script does not start with one")
        return count or self._session.num_devices // self._session.num_nodes

    def _keywords(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = self.place(kwargs["device"])
        if self.virtual:
            kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    def _first_argument(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        return self._keywords(original, *map(self.place, args[:1]), *args[1:], **kwargs)

    def _to(self, original: Original, owner: Any, *args: Any, **kwargs: Any) -> Any:
        return self._keywords(original, owner, *map(self.place, args[:1]), *args[1:], **kwargs)

    def _cuda(self, original: Original, tensor: torch.Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Any:
        placed = self.place("cuda" if device is None else device)
        return tensor if self.virtual else original(tensor, placed, *args, **kwargs)

    def _restore(self, original: Original, storage: Any, location: Any) -> Any:
        return original(storage, str(self.place(location)))

    def _load_file(self, original: Original, filename: Any, device: Any = "cpu", **kwargs: Any) -> Any:
        return original(filename, str(self.place(device)), **kwargs)

    def _wrap(self, original: Original, *args: Any, **kwargs: Any) -> None:
        call = bind(original, args, kwargs)
        given = call.arguments
        if given.get("device_ids"):
            given["device_ids"] = None if self.virtual else [self.place(device) for device in given["device_ids"]]
        if given.get("output_device") is not None:
            given["output_device"] = None if self.virtual else self.place(given["output_device"])
        original(*call.args, **call.kwargs)

    def _barrier(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, args, kwargs)
        if call.arguments.get("device_ids"):
            call.arguments["device_ids"] = (
                None if self.virtual else [self.place(number).index for number in call.arguments["device_ids"]]
            )
        return original(*call.args, **call.kwargs)


class DeviceNumbers(torch.overrides.TorchFunctionMode):
    """`torch.device(0)` fails on a build with no accelerator, and a type cannot be patched."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function is torch.device and len(args) == 1 and type(args[0]) is int:
            return torch.device("cuda", args[0])
        return function(*args, **(kwargs or {}))


class ExistingDevices(torch.overrides.TorchFunctionMode):
    """Where ranks share GPUs, each `torch.device` that a library makes names one that exists.

    The script's own keep their numbers, which it may take for its rank.
    """

    def __init__(self, session: Session, devices: Devices) -> None:
        super().__init__()
        self._sites = session.sites
        self._devices = devices

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function is not torch.device or self._sites.user_file(caller().f_code.co_filename):
            return result
        return self._devices.existing(result)


def generator_class(devices: Devices) -> type:
    """torch.Generator for any device that the script names."""
    real = torch.Generator

    class Kind(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

        def __call__(cls, device: Any = "cpu") -> Any:
            return real(devices.place(device))

    return Kind("Generator", (real,), {"__module__": "torch"})
