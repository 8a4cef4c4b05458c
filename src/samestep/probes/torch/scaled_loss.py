"""FSDP's loss scaler casts its result back to float16, where a sound loss may overflow."""

from typing import Any

import torch

from samestep.probes.torch import compat


class ScaledLoss:
    """The latest one, as float32 would hold it."""

    def __init__(self) -> None:
        self._cast: torch.Tensor | None = None
        self._wide: torch.Tensor | None = None

    def note(self, scaler: Any, loss: Any, scaled: Any) -> None:
        if scaler.is_enabled() and torch.is_tensor(scaled) and scaled.dtype == torch.float16:
            with compat.unobserved():
                self._cast, self._wide = scaled, loss.float() * compat.loss_scale_tensor(scaler)

    def value_of(self, loss: torch.Tensor) -> torch.Tensor:
        """For the tensor that a backward pass starts from."""
        cast, wide, self._cast, self._wide = self._cast, self._wide, None, None
        return wide if loss is cast else loss
