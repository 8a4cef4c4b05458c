"""Runs a script that asks for half precision in float32. bfloat16's rounding hides faults of several percent."""

import sys
from typing import Any

import torch
from torch import nn

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.alter.devices import FACTORIES, METHODS
from samestep.probes.torch.tensors import map_tensors

HALF = (torch.float16, torch.bfloat16)


def in_float32(session: Session) -> list[Patch]:
    def widened(value: Any) -> Any:
        return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value

    def ask(original: Original, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_observed():  # our own copy of a sample keeps its type
            return original(*args, **kwargs)
        result = original(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})
        # What was loaded from a file is in half precision without anyone asking for it.
        return result.float() if isinstance(result, torch.Tensor) and result.dtype in HALF else result

    def convert(original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor.float(*args, **kwargs)

    def register(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and tensor.dtype in HALF:
            tensor.data = tensor.data.float()

    def call(original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Data that is stored in half precision meets float32 weights, which only autocast lets it do."""
        args, kwargs = map_tensors(lambda _, tensor: tensor.float() if tensor.dtype in HALF else tensor, (args, kwargs))
        return original(module, *args, **kwargs)

    def as_named(name: str) -> property:
        """The user's own code gets float32 for it, so that an assertion about a tensor's type still holds."""
        real = getattr(torch, name)
        return property(
            lambda _: torch.float32 if session.sites.user_file(sys._getframe(1).f_code.co_filename) else real
        )

    torch.__class__ = type("module", (type(torch),), {name: as_named(name) for name in ("half", "float16", "bfloat16")})
    nn.modules.module.register_module_parameter_registration_hook(register)
    nn.modules.module.register_module_buffer_registration_hook(register)
    session.note("altered", "half-precision weights and activations were float32, so that rounding cannot hide a fault")
    session.note("unchecked", "overflow and rounding in half precision")
    return [
        *(Patch("torch", name, ask) for name in (*FACTORIES, "set_default_dtype")),
        *(Patch("torch", f"Tensor.{name}", ask) for name in (*METHODS, "to", "type", "cuda")),
        *(Patch("torch", f"Tensor.{name}", convert) for name in ("half", "bfloat16")),
        Patch("torch.nn", "Module.__call__", call),
        Patch(*compat.FSDP_PRECISION, ask),
    ]
