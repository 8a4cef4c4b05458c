"""Shows the script as many GPUs as the plan has ranks. Logical CPUs stand in where there are too few."""

import sys
from collections.abc import Callable
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from samestep.analysis.user_code import Parameter
from samestep.probes import constants
from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.sites import OUR_FRAMES
from samestep.probes.tensorflow import compat

SPARE_CPUS = 16  # a script may name more devices than the plan does
# Functions that only pass a question about devices on.
FORWARDING = ("framework/config.py", "framework/test_util.py", "util/deprecation.py", "eager/context.py")
SETTERS = ("set_memory_growth", "get_memory_growth", "get_logical_device_configuration")


class Devices:
    def __init__(self, session: Session, on_strategy: Callable[[], None]) -> None:
        self._session = session
        self._on_strategy = on_strategy

    @cached_property
    def virtual(self) -> bool:
        """The same in every run of a check, since devices round differently."""
        session = self._session
        needed = len(session.source.all_ranks) if session.replaying else session.num_devices
        with session.mute():
            num_real = len(compat.runtime().list_physical_devices("GPU"))
        if session.plan.device == "cuda" and num_real < needed:
            session.refuse(f"--device cuda was given, but TensorFlow finds {num_real} of the {needed} GPUs it needs")
        return num_real < needed

    def machine(self) -> dict[str, str]:
        keras = [f"{name} {sys.modules[name].__version__}" for name in ("keras", "tf_keras") if name in sys.modules]
        return {
            "framework": ", ".join([f"tensorflow {tf.__version__}", *keras]),
            "device": "cpu" if self.virtual else "cuda",
        }

    def patches(self) -> list[Patch]:
        def on_context(name: str, around: Any) -> Patch:
            return Patch(compat.CONTEXT, f"Context.{name}", around)

        return [
            on_context("ensure_initialized", self._initialise),
            on_context("list_physical_devices", self._listing(tf.config.PhysicalDevice, "/physical_device")),
            on_context("get_visible_devices", self._listing(tf.config.PhysicalDevice, "/physical_device")),
            on_context("list_logical_devices", self._listing(tf.config.LogicalDevice, "/device")),
            *(on_context(name, self._configure) for name in (*SETTERS, "set_logical_device_configuration")),
            on_context("set_visible_devices", self._configure),
            Patch(*compat.LOCAL_DEVICES, self._local_devices),
            Patch(*compat.SESSION_INIT, self._new_session),
            *(Patch(*where, self._mirror) for where in compat.MIRRORED),
        ]

    def _user_asks(self) -> bool:
        frame = sys._getframe(1)
        while frame.f_back and (
            frame.f_code.co_filename.startswith(OUR_FRAMES) or frame.f_code.co_filename.endswith(FORWARDING)
        ):
            frame = frame.f_back
        return not self._session.muted and self._session.sites.user_file(frame.f_code.co_filename) is not None

    def _initialise(self, original: Original, runtime: Any) -> None:
        if not compat.runtime_started() and self.virtual:
            with self._session.mute():
                cpu = runtime.list_physical_devices("CPU")[0]
                own = len(runtime.get_logical_device_configuration(cpu) or ()) or SPARE_CPUS
                count = max(own, self._session.num_devices)
                runtime.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)
                runtime.set_visible_devices([], "GPU")
        original(runtime)

    def _listing(self, kind: Any, prefix: str) -> Any:
        def around(original: Original, runtime: Any, device_type: str | None = None) -> list[Any]:
            found = original(runtime, device_type)
            if device_type not in (None, "GPU") or not self._user_asks():
                return found
            gpus = [kind(f"{prefix}:GPU:{index}", "GPU") for index in range(self._session.num_devices)]
            return [device for device in found if device.device_type != "GPU"] + gpus

        return around

    def _local_devices(self, original: Original, *args: Any, **kwargs: Any) -> list[Any]:
        found = original(*args, **kwargs)
        if not self._user_asks():
            return found
        names = [f"/device:GPU:{index}" for index in range(self._session.num_devices)]
        gpus = [
            SimpleNamespace(name=n, device_type="GPU", memory_limit=1 << 34, physical_device_desc="") for n in names
        ]
        return [device for device in found if device.device_type != "GPU"] + gpus

    def _configure(self, original: Original, runtime: Any, devices: Any, *args: Any, **kwargs: Any) -> Any:
        listed = devices if isinstance(devices, list) else [devices]
        pretend = self._user_asks() and any(device.device_type == "GPU" for device in listed) and self.virtual
        return None if pretend else original(runtime, devices, *args, **kwargs)

    def _new_session(self, original: Original, *args: Any, **kwargs: Any) -> None:
        """Ops keep their `/gpu:i`, which tells their tower, and run wherever they can."""
        call = bind(original, args, kwargs)
        config = tf.compat.v1.ConfigProto()
        config.CopyFrom(call.arguments.get("config") or config)
        config.allow_soft_placement = True
        if self.virtual:
            config.device_count["GPU"] = 0
            config.gpu_options.visible_device_list = ""
        call.arguments["config"] = config
        original(*call.args, **call.kwargs)

    def _mirror(self, original: Original, strategy: Any, devices: Any = None, cross_device_ops: Any = None) -> None:
        session = self._session
        count = session.plan.world_size or (len(devices) if devices else session.num_devices)
        if devices and len(devices) != count:
            names = constants.change_world_size(
                session, len(devices), count, Parameter("MirroredStrategy", "devices", 0)
            )
            where = "the reference" if session.is_reference else "the recording"
            session.note(
                "altered", f"{', '.join(names) or 'the devices'} went from {len(devices)} to {count} in {where}"
            )
        if not self.virtual:
            session.note("unchecked", "NCCL (the replicas' values were copied to one device and reduced there)")
        kind = "CPU" if self.virtual else "GPU"
        self._on_strategy()
        session.note("library", "tensorflow")
        # Functions run eagerly here, where the default's all_gather raises and NCCL's ops would wait for each other.
        original(strategy, [f"/device:{kind}:{index}" for index in range(count)], tf.distribute.ReductionToOneDevice())
