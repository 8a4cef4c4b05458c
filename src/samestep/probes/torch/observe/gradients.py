"""Sketches what each backward pass adds to a gradient, before any rank has shared it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import unserializable_hook

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat, flat_parameters, placing
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.scaled_loss import ScaledLoss
from samestep.probes.torch.tensors import sketch_of
from samestep.recording.events import FLOAT32_EPSILON, Piece, Site, Sketches, State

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
        self._sharded_by_fsdp: set[str] = set()
        self.on_gathering: Callable[[str, torch.Tensor], None] = lambda name, weight: None
        self.unclipped: Sketches = {}
        self.slices: dict[str, Piece] = {}
        self.arrivals: list[str] = []
        session.at_step_end.append(self.arrivals.clear)
        self.clip_site: Site | None = None
        self.clear_site: Site | None = None
        self.edits: dict[Site, None] = {}
        self.loss_scale = 1.0
        self.scaled_loss = ScaledLoss()
        self.epsilon = FLOAT32_EPSILON
        self.scale_sites: dict[str, Site | None] = {}
        self.optimizer_reduces = False
        self.optimizer_draws = False
        self.optimizer_in_half = False
        self.reduced_since_backward = False

    def patches(self) -> list[Patch]:
        # Knowing these saves two runs. Any other clip is seen through by shrinking the gradient until it does not bind.
        clippers = ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_")
        return [
            *(Patch(*where, self._scale) for where in compat.LOSS_SCALINGS),
            Patch(compat.SCALER, "GradScaler.load_state_dict", self._load_scale),
            Patch("torch.nn", "Module.zero_grad", self._clear),
            Patch("torch.optim", "Optimizer.zero_grad", self._clear),
            Patch(*compat.FSDP_UNSHARD, self._unshard, not compat.HAS_FSDP2, "each rank's own gradients under FSDP2"),
            Patch("torch.distributed.fsdp", "FullyShardedDataParallel.clip_grad_norm_", self._clip_wrapped),
            *(Patch("torch.nn.utils", name, self._clip, optional=True) for name in clippers),
        ]

    def follow(self, state: State) -> None:
        for _, tensor, kind in self._models.tensors(state.model):
            if fragment := flat_parameters.fragment_of(tensor):
                self._hook_flat(fragment.flat)
            elif kind == "parameter":
                self._hook(self._models.name(tensor), tensor)

    def _unshard(self, original: Original, fsdp_parameter: Any) -> None:
        sharded = fsdp_parameter.sharded_param
        name = self._models.name(sharded)
        original(fsdp_parameter)
        gathered = compat.unsharded_parameter(fsdp_parameter)
        self._sharded_by_fsdp.add(name)
        self._hook(name, gathered, sharded)
        self.on_gathering(name, gathered)

    def _hook(self, name: str, tensor: torch.Tensor, holder: torch.Tensor | None = None) -> None:
        if tensor.requires_grad and id(tensor) not in self._hooked:
            self._hooked[id(tensor)] = tensor
            used, owner = weakref.ref(tensor), weakref.ref(tensor if holder is None else holder)

            is_held = holder is None

            def arrived(gradient: torch.Tensor | None) -> None:
                weight = used()
                if is_held and name in self._sharded_by_fsdp:
                    return  # the script used the shard itself, as a penalty on the weights does
                if gradient is not None and weight is not None and not compat.zero_partition(weight):
                    placing.mark_like(weight, gradient)
                    if piece := placing.piece_of(weight):
                        self.slices[name] = piece
                self._add(name, owner(), gradient)

            tensor.register_hook(unserializable_hook(arrived))

    def _hook_flat(self, flat: torch.Tensor) -> None:
        if flat.requires_grad and id(flat) not in self._hooked:
            self._hooked[id(flat)] = flat
            owner = weakref.ref(flat)

            def arrived(gradient: torch.Tensor) -> None:
                for fragment, part in flat_parameters.whole_gradients(owner(), gradient):
                    if fragment.holder.requires_grad:
                        self._add(self._models.name(fragment.weight), None, part)

            flat.register_hook(unserializable_hook(arrived))

    def follows(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._hooked

    def _add(self, name: str, parameter: torch.Tensor | None, gradient: torch.Tensor | None) -> None:
        if gradient is None or not self._session.observing:
            return
        # FSDP1 and ZeRO keep what earlier passes gave in places of their own.
        if parameter is not None and not compat.is_managed_by_zero(parameter):
            name = self._models.known_name(parameter) or name  # its model may be renumbered
            if self._accumulating and self._num_backwards not in self._parts[name]:
                with compat.unobserved():
                    self._note_earlier(name, parameter.grad)
        if parameter is not None and compat.is_managed_by_zero(parameter):
            self.arrivals.append(name)
        self.note_precision(gradient)
        parts = self._parts[name]
        index = self._num_backwards if len(parts) < MAX_PARTS else max(parts)
        with np.errstate(all="ignore"):
            parts[index] = parts.get(index, 0) + sketch_of(gradient) / np.float32(self.loss_scale)

    def _note_earlier(self, name: str, held: torch.Tensor | None) -> None:
        """`held` is what a backward pass is about to add to."""
        if held is None or not sketch_of(held).any():
            self._parts[name].clear()
            self.stale.discard(name)
        elif name in self._used:
            self.stale.add(name)
        self._used.discard(name)

    def note_precision(self, tensor: torch.Tensor) -> None:
        if tensor.dtype.is_floating_point:
            self.epsilon = max(self.epsilon, torch.finfo(tensor.dtype).eps)

    def next_part(self) -> None:
        self._num_backwards += 1
        self.reduced_since_backward = False

    @contextmanager
    def computing(self, accumulates: bool) -> Iterator[None]:
        """Surrounds a backward pass. One that accumulates adds its results to each parameter's `grad`."""
        self._session.in_backward = True
        self._accumulating = accumulates
        try:
            yield
        finally:
            self._session.in_backward = False

    def accumulated(self) -> None:
        """What the script did to the gradients before this backward pass was no clipping of its result."""
        self.edits.clear()
        self.clip_site = None
        self._keep_unclipped((tensor for _, tensor in self._models.all_tensors()), self.loss_scale)

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        with self._session.mute():
            self.loss_scale = compat.loss_scale(scaler)
        self.scale_sites["used"] = self._session.sites.here()
        scaled = original(scaler, outputs)
        self.scaled_loss.note(scaler, outputs, scaled)
        return scaled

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

    def _clip_wrapped(self, original: Original, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        return self._clip(lambda _: original(wrapper, *args, **kwargs), wrapper.parameters())

    def _keep_unclipped(self, parameters: Iterable[torch.Tensor], scale: float) -> None:
        with compat.unobserved(), np.errstate(all="ignore"):
            for weight in (weight for held in parameters for weight in flat_parameters.weights_in(held)):
                name = self._models.known_name(weight)
                if name and weight.is_leaf and (gradient := flat_parameters.gradient_of(weight)) is not None:
                    self.unclipped[name] = sketch_of(gradient) / np.float32(scale)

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
