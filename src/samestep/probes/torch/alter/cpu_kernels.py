"""What an older torch can do on a GPU only, written out for virtual GPUs."""

from typing import Any

import torch

from samestep.probes.patch import Original, Patch, bind, returning
from samestep.probes.torch import compat

OLD_SCALER = "torch.cuda.amp.grad_scaler"
FUSED_OPTIMIZERS = ("Adam", "AdamW", "SGD")


def missing_cpu_kernels() -> list[Patch]:
    patches = []
    if not compat.SCALES_ON_CPU:
        patches += [
            Patch(OLD_SCALER, "amp_definitely_not_available", returning(False)),
            Patch("torch", "_amp_foreach_non_finite_check_and_unscale_", _unscale),
            Patch("torch", "_amp_update_scale_", _update_scale),
        ]
    if not compat.FUSES_ON_CPU:
        patches += [Patch("torch.optim", f"{name}.__init__", _unfused) for name in FUSED_OPTIMIZERS]
    return patches


def _unscale(original: Original, gradients: list[torch.Tensor], found: torch.Tensor, factor: torch.Tensor) -> None:
    with compat.unobserved():
        for gradient in map(compat.local, gradients):
            if not gradient.isfinite().all():
                found.fill_(1)
            gradient.mul_(factor.item())


def _update_scale(
    original: Original,
    scale: torch.Tensor,
    num_good_steps: torch.Tensor,
    found: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> torch.Tensor:
    with compat.unobserved():
        num_good_steps += 1
        if found.item():
            scale *= backoff
            num_good_steps.zero_()
        elif num_good_steps.item() == interval:
            if (scale * growth).isfinite():
                scale *= growth
            num_good_steps.zero_()
    return scale


def _unfused(original: Original, *args: Any, **kwargs: Any) -> None:
    call = bind(original, args, kwargs)
    call.arguments.pop("fused", None)
    original(*call.args, **call.kwargs)
