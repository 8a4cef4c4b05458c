"""BatchNorm over the rows of all ranks, on any device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F


@contextmanager
def replacing_batch_norm(replacement: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Sends each BatchNorm that uses its batch's statistics to `replacement`.

    The function is swapped, not the layers, so subclasses and layers of other models are covered, and the
    user's model stays exactly as they built it.
    """
    original = F.batch_norm

    def batch_norm(
        input: torch.Tensor,
        running_mean: Any,
        running_var: Any,
        weight: Any = None,
        bias: Any = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> torch.Tensor:
        if training:
            return replacement(input, running_mean, running_var, weight, bias, momentum, eps)
        return original(input, running_mean, running_var, weight, bias, False, momentum, eps)

    F.batch_norm = batch_norm
    try:
        yield
    finally:
        F.batch_norm = original


def global_batch_norm(
    total: Callable[[torch.Tensor], torch.Tensor],
    values: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    """What BatchNorm returns in training on the global batch. `total` sums a tensor over the ranks."""
    axes = [axis for axis in range(values.dim()) if axis != 1]
    shape = [-1 if axis == 1 else 1 for axis in range(values.dim())]
    exact = values if values.dtype == torch.float64 else values.float()
    local_sums = exact.sum(axes)
    sums = total(torch.cat([local_sums, local_sums.new_full([1], exact.numel() // exact.shape[1])]))
    count = sums[-1].detach()
    mean = sums[:-1] / count
    # A second pass, since the mean of squares less the squared mean loses digits.
    centred = exact - mean.view(shape)
    variance = total(centred.square().sum(axes)) / count
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.lerp_((variance * count / (count - 1).clamp(min=1)).to(running_var.dtype), momentum)
    factor = torch.rsqrt(variance + eps)
    if weight is not None:
        factor = factor * weight
    output = centred * factor.view(shape)
    if bias is not None:
        output = output + bias.view(shape)
    return output.to(values.dtype)
