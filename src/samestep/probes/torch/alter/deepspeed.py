"""Lets DeepSpeed run on virtual GPUs with no compiler, and in float32."""

import copy
import os
from typing import Any

import torch

from samestep.probes.patch import Original, Patch, bind, returning
from samestep.probes.session import Session
from samestep.probes.torch.alter.devices import Devices
from samestep.recording.events import AUTOCAST_OFF, AUTOCAST_UNCHECKED

HALF_SECTIONS = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16"}
TORCH_ADAM = "torch's Adam stood in for DeepSpeed's compiled one"


def deepspeed(session: Session, devices: Devices) -> list[Patch]:
    def configure(original: Original, config: Any, settings: dict[str, Any]) -> None:
        if devices.virtual:
            devices.used()
        original(config, _as_it_can_run(session, devices, settings))

    def adam(original: Original, optimizer: Any, parameters: Any, *args: Any, **kwargs: Any) -> None:
        session.note("altered", TORCH_ADAM)
        _become_torch_adam(original, optimizer, parameters, args, kwargs)

    patches = [Patch("deepspeed.runtime.config", "DeepSpeedConfig._initialize_params", configure)]
    if not devices.virtual:
        return patches
    os.environ["DS_ACCELERATOR"] = "cpu"
    return [
        *patches,
        Patch("deepspeed.comm.torch", "build_shm_op", returning(None), optional=True),  # only inference uses it
        Patch("deepspeed.ops.adam.fused_adam", "FusedAdam.__init__", adam),
        Patch("deepspeed.ops.adam.cpu_adam", "DeepSpeedCPUAdam.__init__", adam),
    ]


def _as_it_can_run(session: Session, devices: Devices, settings: dict[str, Any]) -> dict[str, Any]:
    settings = copy.deepcopy(settings)
    for section, dtype in HALF_SECTIONS.items():
        if settings.get(section, {}).get("enabled") is True:
            if session.plan.precision == "ask":
                session.note("half", dtype)
            settings[section]["enabled"] = session.plan.precision != "float32"
    if session.plan.precision in ("ask", "float32"):
        _reduce_in_float32(session, settings)
    if session.plan.precision == "float32":
        settings.pop("data_types", None)
    if devices.virtual:
        settings["zero_force_ds_cpu_optimizer"] = False
        for part in ("offload_optimizer", "offload_param"):
            settings.get("zero_optimization", {}).get(part, {}).pop("pin_memory", None)
    return settings


def _reduce_in_float32(session: Session, settings: dict[str, Any]) -> None:
    """Either setting rounds the gradients of float32 weights on their way between the ranks."""
    if str(settings.get("communication_data_type")).lower() in HALF_SECTIONS:
        settings["communication_data_type"] = "fp32"
        session.note("altered", "DeepSpeed reduced the gradients in float32")
    if settings.get("torch_autocast", {}).get("enabled"):
        del settings["torch_autocast"]
        session.note("altered", AUTOCAST_OFF)
        session.note("unchecked", AUTOCAST_UNCHECKED)


def _become_torch_adam(original: Original, optimizer: Any, parameters: Any, args: Any, kwargs: Any) -> None:
    call = bind(original, (optimizer, parameters, *args), kwargs)
    call.apply_defaults()
    given = call.arguments
    kind = torch.optim.AdamW if given.get("adam_w_mode", given.get("adamw_mode")) else torch.optim.Adam
    optimizer.__class__ = kind
    kind.__init__(
        optimizer, parameters, **{key: given[key] for key in ("lr", "betas", "eps", "weight_decay", "amsgrad")}
    )
