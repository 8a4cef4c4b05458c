"""Records the steps after a save, in an unbroken run and in one that was resumed. No other observer runs beside it.

It does little until that save, which may be thousands of steps away.
"""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import nn

from samestep.engines.protocol import Engine, Listener
from samestep.probes.patch import Original, Patch
from samestep.probes.save_point import SavePoint
from samestep.probes.session import Session
from samestep.probes.torch import compat, module_tree
from samestep.probes.torch.batches import batch_tensors
from samestep.probes.torch.observe import noise, saves
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.tensors import blob_of, sketch_of, tensors_in, to_array
from samestep.recording.events import Landmark, Progress, Saved, Sketches, Tally, Value
from samestep.recording.store import digest

STEPS_PER_TALLY = 20  # so that the parent can show that the run goes on


class Restart(Listener):
    def __init__(self, session: Session, models: Models) -> None:
        self._session = session
        self._models = models
        self._save_point = SavePoint(session) if session.plan.restart == "unbroken" else None
        self._first_step = None if self._save_point else 1
        self._labels: dict[int, str] = {}
        self._trained: set[str] = set()
        self._in_model = False
        self._loss_scale = 1.0
        self._new_step()
        session.at_step_end.append(self._new_step)

    def _new_step(self) -> None:
        self._inputs: list[str] = []
        self._losses: list[float] = []
        self._generators: dict[str, str] = {}

    def patches(self) -> list[Patch]:
        return [
            Patch("torch.nn", "Module.__call__", self._call),
            Patch("torch.autograd", "backward", self._backward),
            *(Patch(*where, self._scale) for where in compat.LOSS_SCALINGS),
            Patch("torch", "load", self._landmark("load")),
            Patch("safetensors.torch", "load_file", self._landmark("load")),
            Patch("torch.distributed.checkpoint", "load", self._landmark("load")),
            Patch("torch.optim", "Optimizer.load_state_dict", self._landmark("load-optimizer")),
            *saves.on_saving(self._saved),
        ]

    def _landmark(self, kind: Literal["load", "load-optimizer"]) -> Callable[..., Any]:
        def around(original: Original, /, *args: Any, **kwargs: Any) -> Any:
            if self._session.step == 1 and not self._session.muted:
                self._session.emit(Landmark(1, kind, self._session.sites.here()))
            return original(*args, **kwargs)

        return around

    def _saved(self, content: Any, path: str) -> None:
        session = self._session
        if self._first_step is None and self._save_point:
            sizes = (tensor.numel() for _, tensor in saves.describe(content).values())
            self._save_point.saved(None if path else sum(sizes))
            session.emit(Landmark(session.step, "save", session.sites.here()))
        elif self._first_step is not None and session.step > self._first_step:
            tensors = {key: value for key, (value, _) in saves.describe(content).items()}
            session.emit(Saved(session.step, session.sites.here(), path, tensors))

    def _call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._in_model or not torch.is_grad_enabled() or next(nn.Module.parameters(module), None) is None:
            return original(module, *args, **kwargs)
        with compat.unobserved():
            data = (tensor for tensor in batch_tensors((args, kwargs)) if not self._is_activation(tensor))
            plain = (tensor for tensor in data if compat.has_values(tensor) and not tensor.is_nested)
            self._inputs.append(digest("".join(digest(to_array(tensor)) for tensor in plain).encode()))
        self._generators = self._generators or noise.states_of(None)
        self._in_model = True
        try:
            return original(module, *args, **kwargs)
        finally:
            self._in_model = False

    def _is_activation(self, tensor: torch.Tensor) -> bool:
        """A pipeline's later stage is sent its input, which is then a leaf."""
        return tensor.grad_fn is not None or (tensor.requires_grad and bool(self._session.plan.placement))

    def _backward(self, original: Original, tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._in_model:
            return original(tensors, *args, **kwargs)
        with compat.unobserved():
            losses = [float(compat.local(loss)) for loss in tensors_in(tensors) if loss.numel() == 1]
        self._losses += [loss / self._loss_scale for loss in losses]
        self._in_model = True  # a checkpointed layer is called again
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._in_model = False

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        self._loss_scale = compat.loss_scale(scaler)
        return original(scaler, outputs)

    def gradients_ready(self, engine: Engine) -> None:
        session = self._session
        if self._first_step is None and self._save_point and self._save_point.is_reached():
            self._first_step = session.step
        if self._first_step is not None:
            with compat.unobserved():
                session.emit(self._progress(engine))

    def update_ends(self, engine: Engine) -> None:
        session = self._session
        if session.step % STEPS_PER_TALLY == 1:
            session.emit(Tally(session.step, 0, 0))
        last_step = session.plan.last_step if self._first_step is None else self._first_step + session.plan.steps - 1
        if last_step and session.step >= last_step:
            session.stop()
        session.next_step()

    def update_skipped(self, engine: Engine) -> None:
        self.gradients_ready(engine)
        self.update_ends(engine)

    def _progress(self, engine: Engine) -> Progress:
        self._trained.update(map(self._models.holder_of, engine.weights()))
        is_first = self._session.step == self._first_step
        live = self._models.live() if is_first else []
        unwrapped = [module for module in live if not module_tree.has_class(module, module_tree.WRAPPERS)]
        models = {self._models.entry(module).model for module in unwrapped}
        tensors = {}
        for model in sorted(models | self._trained):
            for name, tensor, kind in self._models.tensors(model):
                blob, array = blob_of(tensor)
                tensors[name] = Value(blob, sketch_of(tensor, array), kind)
        return Progress(
            self._session.step,
            self._labels.setdefault(id(engine.optimizer), f"{type(engine.optimizer).__name__}{len(self._labels) + 1}"),
            tensors,
            tuple(sorted(self._trained)),
            {name: _sketches(slots) for name, slots in engine.state().items()},
            engine.settings(),
            tuple(self._inputs),
            tuple(self._losses),
            self._generators,
        )


def _sketches(slots: Any) -> Sketches:
    return {
        str(key): sketch_of(slot) if isinstance(slot, torch.Tensor) else np.array([slot], np.float32)
        for key, slot in slots.items()
        if slot is not None
    }
