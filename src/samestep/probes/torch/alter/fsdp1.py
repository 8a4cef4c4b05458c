"""Lets FullyShardedDataParallel run on virtual GPUs, and in float32."""

from contextlib import nullcontext
from dataclasses import fields, replace
from typing import Any

import torch
import torch.distributed as dist

from samestep.probes.patch import Original, Patch, bind, returning
from samestep.probes.session import Session
from samestep.probes.torch.alter.devices import Devices

SETUP = "torch.distributed.fsdp._init_utils"


def fsdp1(session: Session, devices: Devices) -> list[Patch]:
    def wrap(original: Original, /, *args: Any, **kwargs: Any) -> None:
        call = bind(original, args, kwargs)
        given = call.arguments
        if given.get("mixed_precision"):
            given["mixed_precision"] = _in_chosen_precision(session, given["mixed_precision"])
        if devices.virtual:
            _on_the_cpu(session, devices, given)
        elif given.get("device_id") is not None:
            given["device_id"] = devices.place(given["device_id"])
        original(*call.args, **call.kwargs)

    def sync(original: Original, module: Any, params: list[torch.Tensor], process_group: Any) -> None:
        """Torch's own check insists on a GPU."""
        with torch.no_grad():
            for tensor in [*module.buffers(), *params]:
                dist.broadcast(tensor.detach(), dist.get_global_rank(process_group, 0), process_group)

    patches = [Patch("torch.distributed.fsdp", "FullyShardedDataParallel.__init__", wrap)]
    if not devices.virtual:
        return patches
    return [
        *patches,
        Patch(SETUP, "_move_module_to_device", returning(None), optional=True),
        Patch(SETUP, "_sync_module_params_and_buffers", sync, optional=True),
        Patch(SETUP, "_get_compute_device", returning(torch.device("cpu")), optional=True),
        # It would free the gathered weights, in the belief that it has copied them.
        Patch(SETUP, "FlatParamHandle.to_cpu", returning(nullcontext()), optional=True),
    ]


def _in_chosen_precision(session: Session, policy: Any) -> Any:
    chosen = {field.name: getattr(policy, field.name) for field in fields(policy)}
    half = {name: value for name, value in chosen.items() if value in (torch.float16, torch.bfloat16)}
    if half and session.plan.precision == "ask":
        session.note("half", str(next(iter(half.values()))).removeprefix("torch."))
    return replace(policy, **dict.fromkeys(half, torch.float32)) if session.plan.precision == "float32" else policy


def _on_the_cpu(session: Session, devices: Devices, given: dict[str, Any]) -> None:
    if str(given.get("device_id")) != "cpu":
        devices.used()
    given["device_id"] = torch.device("cpu")
    if getattr(given.pop("cpu_offload", None), "offload_params", False):
        session.note("altered", "FSDP's offloading was off, since the weights are on the CPU anyway")
