"""The what-if in which all_gather carries gradients back to the rank that each piece came from."""

from typing import Any

import torch

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.towers.collectives import gather


def differentiable_gather(session: Session) -> list[Patch]:
    def applies_to(tensor: torch.Tensor) -> bool:
        return session.changes.gather_gradients and tensor.requires_grad and torch.is_grad_enabled()

    # The parameters have torch's names, since a script may pass them by keyword.
    def into_list(
        original: Original, tensor_list: list[torch.Tensor], tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not applies_to(tensor):
            return original(tensor_list, tensor, *args, **kwargs)
        tensor_list[:] = gather(tensor[None]).unbind()
        return None

    def into_tensor(
        original: Original, output_tensor: torch.Tensor, input_tensor: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if not applies_to(input_tensor):
            return original(output_tensor, input_tensor, *args, **kwargs)
        output_tensor.copy_(gather(input_tensor[None]).view_as(output_tensor))
        return None

    return [
        Patch("torch.distributed", "all_gather", into_list),
        Patch("torch.distributed", "all_gather_into_tensor", into_tensor),
        Patch("torch.distributed", "all_gather_single", into_tensor, optional=True),
    ]
