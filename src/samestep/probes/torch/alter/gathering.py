"""The what-if in which all_gather carries gradients back to the rank that each piece came from."""

from typing import Any

import torch

from samestep.probes.patch import Original, Patch
from samestep.towers.collectives import gather


def differentiable_gather() -> list[Patch]:
    def into_list(
        original: Original, pieces: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return original(pieces, tensor, *args, **kwargs)
        pieces[:] = gather(tensor[None]).unbind()
        return None

    def into_tensor(original: Original, whole: torch.Tensor, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return original(whole, tensor, *args, **kwargs)
        whole.copy_(gather(tensor[None]).view_as(whole))
        return None

    return [
        Patch("torch.distributed", "all_gather", into_list),
        Patch("torch.distributed", "all_gather_into_tensor", into_tensor),
        Patch("torch.distributed", "all_gather_single", into_tensor, optional=True),
    ]
