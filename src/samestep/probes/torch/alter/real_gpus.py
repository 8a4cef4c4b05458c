"""Makes CUDA and NCCL wait where the CPU and gloo do, so that each rank is seen where it is."""

from typing import Any

import torch

from samestep.probes.patch import Original, Patch, returning
from samestep.probes.torch import compat


def real_gpus() -> list[Patch]:
    def in_this_thread(original: Original, *args: Any, **kwargs: Any) -> Any:
        """CUDA's own thread for the backward pass has none of the user's frames, and is never muted."""
        with torch.autograd.set_multithreading_enabled(False):
            return original(*args, **kwargs)

    return [
        *(Patch("torch.autograd", name, in_this_thread) for name in ("backward", "grad")),
        # NCCL's waits for all ranks, so one that finishes early would pass for slow. No call is pending by then.
        *(Patch(*where, returning(None), optional=True) for where in compat.GROUP_SHUTDOWNS),
    ]
