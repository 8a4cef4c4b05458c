"""A model's buffers as they were when a step began."""

from collections.abc import Iterator

import torch
from torch import nn


class SavedBuffers:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        buffers = dict(model.named_buffers())
        self._saved = {name: torch.empty_like(buffer) for name, buffer in buffers.items()}
        if buffers:
            torch._foreach_copy_(list(self._saved.values()), [buffer.detach() for buffer in buffers.values()])

    def _pairs(self) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """A buffer that changed its shape is a cache, and is left alone."""
        if not self._saved:
            return
        for name, buffer in self._model.named_buffers():
            if name in self._saved and buffer.shape == self._saved[name].shape:
                yield name, buffer, self._saved[name]

    def restore(self) -> None:
        """A skipped step must not leave its NaN in running figures."""
        for _, buffer, before in self._pairs():
            buffer.detach().copy_(before)

    def require_unchanged(self) -> None:
        for name, buffer, before in self._pairs():
            if not torch.equal(buffer, before):
                raise ValueError(
                    f"the forward pass changes the buffer {name}, which would then depend on the towers that each "
                    "rank runs. Leave `towers` out, and update it from towers.sum()"
                )
