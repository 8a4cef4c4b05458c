"""Finds the updates of a script that has no optimizer, and writes to its weights itself.

An update begins with the first such write after a backward pass. It ends when the script next calls a model, asks a
loader for data, or begins another backward pass.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from samestep.engines.lifecycle import LiveEngines
from samestep.engines.protocol import Engine, Slots
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.steps import Steps
from samestep.probes.torch.tensors import tensors_in
from samestep.recording.events import GroupSettings, Site


@dataclass(eq=False)
class Written(Engine):
    """The weights that one update wrote to."""

    site: Site | None = None
    # By the weight's id: it, and its gradient as it was when the weight was first written to.
    found: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = field(default_factory=dict)

    def parameters(self) -> list[torch.Tensor]:
        return [weight for weight, _ in self.found.values()]

    def gradients(self) -> dict[str, torch.Tensor]:
        by_name = {name: self.found[id(weight)][1] for name, weight in self.weights().items()}
        return {name: gradient for name, gradient in by_name.items() if gradient is not None}

    def state(self) -> dict[str, Slots]:
        return {}

    def settings(self) -> GroupSettings:
        return ()


class HandUpdates:
    def __init__(self, session: Session, engines: LiveEngines, models: Models, steps: Steps) -> None:
        self._session = session
        self._engines = engines
        self._models = models
        self._steps = steps
        self._update: Written | None = None
        self.awaiting: dict[int, list[torch.Tensor]] = {}  # weights by address, from a backward pass to its update

    def patches(self) -> list[Patch]:
        """To be applied after the other probes', so that an update ends before they see the call."""
        return [
            Patch("torch.nn", "Module.__call__", self._after_the_update),
            Patch("torch.utils.data", "DataLoader.__iter__", self._after_the_update),
            Patch("torch.autograd", "backward", self._backward),
            Patch("torch.autograd", "grad", self._backward),
        ]

    def _after_the_update(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        self.finish()
        return original(*args, **kwargs)

    def _backward(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self.finish()
        result = original(*args, **kwargs)
        if not len(self._engines) and not self._session.muted:
            held = (weight for module in self._models.live() for weight in compat.own_parameters(module).values())
            trained = [weight for weight in held if weight is not None and weight.requires_grad]
            self.awaiting = {}
            for weight in filter(compat.has_values, trained):
                self.awaiting.setdefault(compat.address(weight), []).append(weight)
        return result

    def before_writing(self, targets: Any) -> None:
        session = self._session
        if len(self._engines):  # that backward pass was part of setting up
            self.awaiting, self._update = {}, None
        if session.modules or session.in_backward or session.muted:
            return
        for tensor in tensors_in(targets):
            for weight in self.awaiting.get(compat.address(tensor), []):
                if _overlap(weight, tensor):  # several may lie in one flat buffer
                    self._note(weight)

    def _note(self, weight: torch.Tensor) -> None:
        if self._update is None:
            self._update = Written(self, self._models.weights_of, self._session.sites.here())
        if id(weight) not in self._update.found:
            with compat.unobserved():
                gradient = None if weight.grad is None else compat.copy_of(weight.grad)
            self._update.found[id(weight)] = weight, gradient

    def finish(self) -> None:
        if self._update is None or self._session.muted or len(self._engines):
            return
        update, self._update, self.awaiting = self._update, None, {}
        self._steps.made_by_hand(update, update.site)


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    with compat.unobserved():
        starts = [int(compat.local(tensor).storage_offset()) for tensor in (one, other)]
        return max(starts) < min(start + compat.local(t).numel() for start, t in zip(starts, (one, other)))
