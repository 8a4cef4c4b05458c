"""Sketches what each backward pass adds to a gradient, before any rank has shared it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import unserializable_hook

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.tensors import map_tensors, sketch_of, tensors_in
from samestep.recording.events import FLOAT32_EPSILON, Backward, Site, Sketches

MAX_PARTS = 16  # later backward passes of a step are added to the last part


class Gradients:
    def __init__(self, session: Session, models: Models) -> None:
        self._session = session
        self._models = models
        self._hooked: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._parts: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
        self._used: set[str] = set()
        self._accumulating = False
        self._num_backwards = 0
        self.stale: set[str] = set()
        self.unclipped: Sketches = {}
        self.clip_site: Site | None = None
        self.clear_site: Site | None = None
        self.edits: dict[Site, None] = {}
        self.loss_scale = 1.0
        self.epsilon = FLOAT32_EPSILON
        self.producer: Any = lambda tensor: None
        self.before_backward: list[Callable[[], None]] = []
        self.scale_sites: dict[str, Site | None] = {}
        self.optimizer_reduces = self.optimizer_draws = False

    def patches(self) -> list[Patch]:
        # Knowing these saves two runs. Any other clip is seen through by shrinking the gradient until it does not bind.
        clippers = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
        return [
            Patch("torch.autograd", "backward", self._backward),
            Patch("torch.autograd", "grad", self._grad),
            Patch("torch.amp", "GradScaler.scale", self._scale),
            Patch("torch.amp", "GradScaler.load_state_dict", self._load_scale),
            Patch("torch.nn", "Module.zero_grad", self._clear),
            Patch("torch.optim", "Optimizer.zero_grad", self._clear),
            Patch("torch.distributed.fsdp._fully_shard._fsdp_param", "FSDPParam.to_unsharded", self._unshard),
            *(Patch("torch.nn.utils", name, self._clip) for name in clippers),
        ]

    def follow(self, model: str, _moment: str) -> None:
        for _, tensor, kind in self._models.tensors(model):
            if kind == "parameter" and compat.local(tensor) is tensor:
                self._hook(self._models.name(tensor), tensor)

    def _unshard(self, original: Original, fsdp_parameter: Any) -> None:
        sharded = fsdp_parameter.sharded_param
        name = self._models.name(sharded)
        original(fsdp_parameter)
        self._hook(name, compat.fsdp_parameters(fsdp_parameter)[1], sharded)

    def _hook(self, name: str, tensor: torch.Tensor, holder: torch.Tensor | None = None) -> None:
        if tensor.requires_grad and id(tensor) not in self._hooked:
            self._hooked[id(tensor)] = tensor
            owner = weakref.ref(tensor if holder is None else holder)
            tensor.register_hook(unserializable_hook(lambda gradient: self._add(name, owner(), gradient)))

    def _add(self, name: str, parameter: Any, gradient: torch.Tensor | None) -> None:
        if gradient is None or not self._session.observing:
            return
        name = (parameter is not None and self._models.known_name(parameter)) or name  # its model may be renumbered
        with compat.unobserved():
            held = None if parameter is None else parameter.grad
        if self._accumulating and self._num_backwards not in self._parts[name]:
            if held is None or not sketch_of(held).any():
                self._parts[name].clear()
                self.stale.discard(name)
            elif name in self._used:
                self.stale.add(name)
            self._used.discard(name)
        self.note_precision(gradient)
        parts = self._parts[name]
        index = self._num_backwards if len(parts) < MAX_PARTS else max(parts)
        with np.errstate(all="ignore"):
            parts[index] = parts.get(index, 0) + sketch_of(gradient) / np.float32(self.loss_scale)

    def note_precision(self, tensor: torch.Tensor) -> None:
        if tensor.dtype.is_floating_point:
            self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)

    def _backward(self, original: Original, tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._session.in_backward or not self._session.observing:
            return original(tensors, *args, **kwargs)
        self._announce(tensors)
        result = self._run(True, original, self._shrunk(tensors), *args, **kwargs)
        self.edits.clear()
        self.clip_site = None
        self._keep_unclipped((tensor for _, tensor in self._models.all_tensors()), self.loss_scale)
        return result

    def _grad(self, original: Original, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._session.in_backward or not self._session.observing:
            return original(outputs, inputs, *args, **kwargs)
        if not isinstance(inputs, (torch.Tensor, dict)):
            inputs = tuple(inputs)
        if any(id(tensor) in self._hooked for tensor in tensors_in(inputs)):
            self._announce(outputs)
            outputs = outputs if kwargs.get("create_graph") else self._shrunk(outputs)
        return self._run(False, original, outputs, inputs, *args, **kwargs)

    def _shrunk(self, outputs: Any) -> Any:
        factor = self._session.changes.gradient_factor
        if factor == 1:
            return outputs
        with self._session.mute(), torch.enable_grad():
            return map_tensors(lambda _, tensor: tensor * factor, outputs)

    def _announce(self, outputs: Any) -> None:
        session = self._session
        for react in self.before_backward:
            react()
        self._num_backwards += 1
        session.num_backwards += 1
        loss = next(iter(tensors_in(outputs)), None)
        with compat.unobserved():
            value = float(compat.local(loss)) / self.loss_scale if loss is not None and loss.numel() == 1 else None
        op = None if loss is None else self.producer(loss)
        session.emit(Backward(session.step, value, session.sites.here(), session.tower, op, bool(session.modules)))

    def _run(self, accumulating: bool, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._session.in_backward, self._accumulating = True, accumulating
        try:
            return original(*args, **kwargs)
        finally:
            self._session.in_backward = False

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        with self._session.mute():
            self.loss_scale = compat.loss_scale(scaler)
        self.scale_sites["used"] = self._session.sites.here()
        return original(scaler, outputs)

    def _load_scale(self, original: Original, *args: Any, **kwargs: Any) -> None:
        self.scale_sites["loaded"] = self._session.sites.here()
        original(*args, **kwargs)

    def _clear(self, original: Original, *args: Any, **kwargs: Any) -> None:
        self.clear_site = self._session.sites.here()
        original(*args, **kwargs)

    def _clip(self, original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        if self._session.observing:
            self.clip_site = self._session.sites.here()
            self._keep_unclipped(parameters, 1.0)
        return original(parameters, *args, **kwargs)

    def _keep_unclipped(self, parameters: Iterable[torch.Tensor], scale: float) -> None:
        with compat.unobserved(), np.errstate(all="ignore"):
            for parameter in parameters:
                if parameter.is_leaf and parameter.grad is not None and (name := self._models.known_name(parameter)):
                    self.unclipped[name] = sketch_of(parameter.grad) / np.float32(scale)

    def pending(self) -> set[str]:
        return {name for name, parts in self._parts.items() if parts}

    def take_parts(self, names: Iterable[str]) -> tuple[Sketches, ...]:
        """What went into these gradients, one entry for each backward pass. They count as used from here on."""
        by_backward: dict[int, Sketches] = defaultdict(dict)
        for name in names:
            self._used.add(name)
            for index, sketch in self._parts.pop(name, {}).items():
                by_backward[index][name] = sketch
        return tuple(by_backward[index] for index in sorted(by_backward))
