"""Records each model's weights and buffers around a step, and the lines that write to them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from samestep.probes.room import require_room
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.origins import Origins
from samestep.probes.torch.placing import can_be_placed, piece_of
from samestep.probes.torch.tensors import blob_of, dtype_name, sketch_of, to_array
from samestep.recording import names
from samestep.recording.events import Blob, Kind, Moment, Site, State, Value

OVERWRITES = {"copy_", "fill_", "zero_"}


class States:
    def __init__(
        self, session: Session, models: Models, origins: Origins, after_recording: Sequence[Callable[[State], None]]
    ) -> None:
        self._session = session
        self._models = models
        self._origins = origins
        self._edited: set[int] = set()
        self._written: dict[int, tuple[Site | None, bool]] = {}
        self._read: set[int] = set()
        self._overwritten: set[int] = set()
        self._addresses: dict[str, int] = {}  # as this step found them
        self._updated: set[str] = set()
        self._first_weights: dict[int, str] = {}  # by address: the models that were entered, and never updated
        self._outdated: set[str] = set()
        self._latest: dict[str, tuple[str, np.ndarray]] = {}
        self._budgeted: set[str] = set()
        self._taken: dict[tuple[str, Moment], None] = {}
        self._after_recording = after_recording
        per_step = self._taken, self._read, self._overwritten, self._addresses, self._first_weights, self._outdated
        session.at_step_end += [found.clear for found in (*per_step, self._edited)]
        torch.nn.modules.module.register_module_buffer_registration_hook(self._buffer_assigned)

    def wrote(self, tensor: torch.Tensor, site: Site | None) -> None:
        self._written[compat.address(tensor)] = site, not self._session.modules
        self._edited.add(compat.address(tensor))
        self.changed(tensor)

    def written_at(self, tensor: torch.Tensor) -> Site | None:
        return self._written.get(compat.address(tensor), (None, False))[0]

    def changed(self, tensor: torch.Tensor) -> None:
        """Weights that change after a model's first forward pass, and before it trains, show that to be a trial."""
        if self._first_weights and (model := self._first_weights.get(compat.address(tensor))):
            self._outdate([model])

    def still_setting_up(self) -> None:
        self._outdate(self._first_weights.values())

    def _outdate(self, models: Iterable[str]) -> None:
        if not self._session.num_backwards and not self._session.modules:
            self._outdated.update(models)

    def used(self, addresses: Iterable[int], name: str = "", written: torch.Tensor | None = None) -> None:
        """An op of a forward pass took these tensors, and may have written to one."""
        target = None if written is None else compat.address(written)
        self._read.update(address for address in addresses if address != target and address not in self._overwritten)
        if written is not None and target is not None and name in OVERWRITES and compat.fills_its_storage(written):
            self._overwritten.add(target)

    def note_precision(self, tensor: torch.Tensor) -> None:
        session = self._session
        if tensor.dtype in (torch.float16, torch.bfloat16) and session.plan.precision == "ask":
            session.note("half", dtype_name(tensor))

    def _buffer_assigned(self, module: torch.nn.Module, name: str, tensor: torch.Tensor | None) -> None:
        if tensor is not None and not torch.nn.parameter.is_lazy(tensor) and compat.has_values(tensor):
            self.wrote(tensor, self._session.sites.here())

    def used_models(self) -> list[str]:
        return [model for model, _ in self._taken]

    def record(self, model: str, moment: Moment) -> None:
        """Once for each model and moment of a step."""
        if model in self._outdated and moment != "updated":
            self._retake(model)
        if (model, moment) not in self._taken:
            self._take(model, moment)

    def forget(self, models: list[str]) -> None:
        """What was taken under these names belongs to other models now."""
        for model, moment in [taken for taken in self._taken if taken[0] in models]:
            del self._taken[model, moment]
            self._session.emit(State(self._session.step, moment, model, {}))
        self._outdated.difference_update(models)
        self._first_weights.clear()

    def before_backward(self) -> None:
        for model in sorted(self._outdated):
            if (model, "eval") in self._taken:  # it only ran while the script set up, as a profiler's copy does
                del self._taken[model, "eval"]
                self._session.emit(State(self._session.step, "eval", model, {}))
            self._retake(model)

    def _retake(self, model: str) -> None:
        self._outdated.discard(model)
        for moment in [taken for name, taken in self._taken if name == model]:
            self._take(model, moment)

    def _take(self, model: str, moment: Moment) -> None:
        self._taken[model, moment] = None
        session = self._session
        with compat.unobserved():
            tensors = list(self._models.tensors(model))
            if not tensors:
                return
            if not session.replaying and model not in self._budgeted:
                self._budgeted.add(model)
                self._check_room(model, [tensor for _, tensor, _ in tensors])
            values = {name: self._value(name, tensor, kind) for name, tensor, kind in tensors}
            addresses = {name: compat.address(tensor) for name, tensor, _ in tensors}
            state = State(session.step, moment, model, values, session.sites.here())
            if moment == "updated":
                state = self._as_updated(state, addresses)
            else:
                state = self._as_found(state, tensors)
                self._addresses.update(addresses)
                self._edited.difference_update(addresses.values())
        session.emit(state)
        for react in self._after_recording:
            react(state)

    def _as_updated(self, state: State, addresses: dict[str, int]) -> State:
        self._updated.add(state.model)
        unread = (name for name, now in addresses.items() if not self._read & {now, self._addresses.get(name)})
        edited = (name for name, now in addresses.items() if now in self._edited)
        return replace(state, unread=tuple(unread), edited=tuple(edited))

    def _as_found(self, state: State, tensors: list[tuple[str, torch.Tensor, Kind]]) -> State:
        if state.model not in self._updated:
            weights = (tensor for _, tensor, kind in tensors if kind == "parameter")
            self._first_weights.update({compat.address(weight): state.model for weight in weights})
        if state.step == self._session.first_observed_step:
            state = replace(state, tied=self._models.tied(state.model))
        if state.step > 1:
            return state
        return replace(state, origins={name: self._origins.of(held, to_array(held)) for name, held, _ in tensors})

    def _value(self, name: str, tensor: torch.Tensor, kind: Kind) -> Value:
        if not can_be_placed(tensor):
            self._session.refuse(f"{name} is laid out as {tensor.placements}, which samestep cannot place")
        if kind == "parameter":
            self.note_precision(tensor)
        blob, array = blob_of(tensor)
        written_at, written_outside = self._written.get(compat.address(tensor), (None, False))
        if self._latest.get(name, ("",))[0] != blob.digest:
            self._latest[name] = blob.digest, sketch_of(tensor, array)
            if not self._session.replaying or self._is_surveyed(name, blob):
                self._session.store.put(array, blob.digest)
        return Value(
            blob,
            self._latest[name][1],
            "frozen" if kind == "parameter" and not tensor.requires_grad else kind,
            piece=piece_of(tensor),
            written_at=written_at,
            written_outside=written_outside,
        )

    def _is_surveyed(self, name: str, blob: Blob) -> bool:
        """Whether the ranks hold this weight in another shape, so that their rows are to be looked for in its own."""
        session = self._session
        if not session.is_reference or session.step != session.first_observed_step or session.plan.placement:
            return False
        theirs = session.source.snapshot(session.step).weights(names.model_of(name), "train")
        return any(name in values and values[name].whole_shape != blob.shape for values in theirs) or (
            session.source.split.has_stages and len(blob.shape) > 1
        )

    def _check_room(self, model: str, tensors: list[torch.Tensor]) -> None:
        session = self._session
        sizes = [(_whole_size(tensor) * tensor.element_size(), tensor.requires_grad) for tensor in tensors]
        on_host = all(compat.local(tensor).device.type == "cpu" for tensor in tensors)
        sharded = any(map(piece_of, tensors))
        num_copies = 1 if sharded else session.num_devices
        require_room(session, model, sizes, num_copies if on_host else 0)


def _whole_size(tensor: torch.Tensor) -> int:
    piece = piece_of(tensor)
    return math.prod(piece.whole) if piece else compat.local(tensor).numel()
