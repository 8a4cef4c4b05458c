"""Records each update that an engine makes, and moves the session on to the next step."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch

from samestep.analysis.gradients import computed, differing, own_gradient
from samestep.analysis.layout import Layout
from samestep.engines.lifecycle import LiveEngines
from samestep.engines.protocol import Engine, Listener
from samestep.probes.optimizer_state import OptimizerStates
from samestep.probes.pacing import Pacer
from samestep.probes.room import GRADIENT_BYTES
from samestep.probes.session import Session
from samestep.probes.step_end import StepEnd
from samestep.probes.torch import compat
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.state import States
from samestep.probes.torch.placing import piece_of
from samestep.probes.torch.tensors import blob_of, sketch_of, tensors_in, to_array
from samestep.recording.events import Site, Tally, Update, Value
from samestep.recording.store import describe, digest


class AroundUpdate(Protocol):
    def before_update(self, engine: Engine, own: Update) -> None: ...

    def after_update(self, engine: Engine) -> None: ...


class Steps(Listener):
    def __init__(
        self,
        session: Session,
        engines: LiveEngines,
        models: Models,
        states: States,
        gradients: Gradients,
        pacer: Pacer,
        after_creation: Sequence[Callable[[], None]],
        hand_over: AroundUpdate | None,
    ) -> None:
        self._session = session
        self._engines = engines
        self._models = models
        self._states = states
        self._gradients = gradients
        self._after_creation = after_creation
        self._hand_over = hand_over
        self._step_end = StepEnd(session, pacer, lambda _, event: session.emit(event))
        self._optimizer_states = OptimizerStates(session, _slot, session.emit)
        self.before_update: list[Callable[[], None]] = []
        self._labels: dict[int, str] = {}
        self._update: Update | None = None  # written down only once the step has finished

    def created(self, engine: Engine) -> None:
        self._engines.add(engine)
        self._models.adopt_loose(engine.parameters())
        for react in self._after_creation:
            react()

    def update_begins(self, engine: Engine) -> None:
        if self._session.in_backward:
            self._session.refuse("the optimizer steps inside the backward pass, so no whole gradient ever exists")
        self._session.in_optimizer = True
        self._gradients.optimizer_reduces = False
        self._gradients.optimizer_draws = False
        self._gradients.optimizer_in_half = False

    @contextmanager
    def in_closure(self, first: bool) -> Iterator[None]:
        """A line search's later calls follow rounding, so only the first is observed."""
        self._session.in_optimizer = not first
        try:
            with nullcontext() if first else self._session.mute():
                yield
        finally:
            self._session.in_optimizer = True

    def gradients_ready(self, engine: Engine) -> None:
        self._take(engine)
        if self._update and self._hand_over:
            with compat.unobserved():
                self._hand_over.before_update(engine, self._update)

    def _take(self, engine: Engine) -> None:
        if self._session.observing:
            for react in self.before_update:
                react()
            with compat.unobserved():
                self._optimizer_states.before_update(engine)
                self._update = self._describe(engine)

    def update_fails(self, engine: Engine) -> None:
        self._session.in_optimizer = False
        self._update = None
        if self._hand_over:
            self._hand_over.after_update(engine)

    def made_by_hand(self, engine: Engine, site: Site | None) -> None:
        """The weights have changed already."""
        if self._session.observing:
            with compat.unobserved():
                update = self._describe(engine)
            own = {name: _from_sketch(sketch) for name, sketch in computed(update).items()}
            self._update = replace(update, site=site, by_hand=True, gradients={**own, **update.gradients})
            # Gradients that are still the rank's own after a reduction were reduced in copies of them.
            untouched = not differing(own_gradient(self._update), computed(update))
            self._gradients.optimizer_reduces = untouched and self._gradients.reduced_since_backward
        self.update_ends(engine)

    def update_skipped(self, engine: Engine) -> None:
        self._take(engine)
        if self._update:
            self._update = replace(self._update, skipped=True)
        self.update_ends(engine)

    def update_ends(self, engine: Engine) -> None:
        session = self._session
        gradients = self._gradients
        session.in_optimizer = False
        if self._hand_over:
            self._hand_over.after_update(engine)
        updates = {}
        if self._update:
            updates[session.rank] = replace(
                self._update,
                skipped=self._update.skipped or engine.skipped_for_an_overflow(),
                reduces=gradients.optimizer_reduces,
                draws=gradients.optimizer_draws,
                in_half=gradients.optimizer_in_half,
            )
            self._update = None
        self._step_end.finish(self._label(engine), updates, lambda: self._record_state(engine))

    def _record_state(self, engine: Engine) -> None:
        trained = map(self._models.holder_of, engine.weights())
        for model in dict.fromkeys([*self._states.used_models(), *trained]):
            self._states.record(model, "updated")

    def _label(self, engine: Engine) -> str:
        optimizer = engine.optimizer
        return self._labels.setdefault(id(optimizer), f"{type(optimizer).__name__}{len(self._labels) + 1}")

    def _describe(self, engine: Engine) -> Update:
        session = self._session
        gradients = self._gradients
        weights = engine.weights()
        unscaling = engine.unscaling()
        optimised = {self._models.known_name(held) for other in self._engines for held in other.parameters()}
        copies = sorted(gradients.pending() - optimised - set(weights))
        held = engine.gradients()
        values = {name: _gradient(gradient, unscaling.divisor) for name, gradient in held.items()}
        update = Update(
            session.step,
            self._label(engine),
            session.sites.here(),
            engine.settings(),
            values,
            unclipped={name: gradients.unclipped.pop(name) for name in weights if name in gradients.unclipped},
            parts=gradients.take_parts(weights),
            copies=gradients.take_parts(copies),
            stale=tuple(name for name in [*weights, *copies] if name in gradients.stale),
            optimizer_state={} if session.replaying else _state_digests(engine),
            clip_site=gradients.clip_site,
            edits=tuple(gradients.edits),
            clear_site=gradients.clear_site,
            epsilon=gradients.epsilon,
            skipped=unscaling.overflowed,
            loss_scale=gradients.loss_scale,
            scale_sites=tuple(filter(None, gradients.scale_sites.values())),
            stored=() if session.replaying else self._store(held, values),
            group_sizes=engine.group_sizes(),
            slices=dict(gradients.slices),
            arrivals=tuple(gradients.arrivals),
            norm_rounding=_norm_rounding(held.values()) if self._clips_pieces(values) else 0.0,
        )
        return replace(update, unclipped={}, clip_site=None, edits=()) if engine.clips_itself else update

    def _clips_pieces(self, values: dict[str, Value]) -> bool:
        session, gradients = self._session, self._gradients
        if not (gradients.clip_site or gradients.edits):
            return False
        theirs = session.source.snapshot(session.step).updates if session.is_reference else []
        return Layout([values, *(update.gradients for update in theirs)]).has_pieces

    def _store(self, held: dict[str, torch.Tensor], values: dict[str, Value]) -> tuple[str, ...]:
        """For the reference's optimizer. Rounding moves a large tensor's update least, so those are left out first."""
        sizes = {name: math.prod(values[name].whole_shape) * tensor.element_size() for name, tensor in held.items()}
        room, stored = GRADIENT_BYTES, []
        for name in sorted(sizes, key=sizes.__getitem__):
            room -= sizes[name]
            if room < 0:
                break
            self._session.store.put(to_array(held[name]), values[name].blob.digest)
            stored.append(name)
        return tuple(stored)


class StepCounter(Listener):
    """Ends an unobserved run once it is past the step that crashed."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def update_ends(self, engine: Engine) -> None:
        session = self._session
        session.emit(Tally(session.step, 0, 0))
        if session.step >= (session.plan.last_step or 0):
            session.stop()
        session.next_step()

    def update_skipped(self, engine: Engine) -> None:
        self.update_ends(engine)


def _gradient(gradient: torch.Tensor, divisor: float) -> Value:
    """A fused optimizer unscales for itself, so equal bits are the same gradient only under the same divisor."""
    blob, array = blob_of(gradient)
    if divisor != 1:
        blob = replace(blob, digest=digest(f"{blob.digest}/{divisor}".encode()))
    with np.errstate(all="ignore"):
        sketch = sketch_of(gradient, array) / np.float32(divisor)
    return Value(blob, sketch, "gradient", piece=piece_of(gradient))


def _norm_rounding(gradients: Iterable[torch.Tensor]) -> float:
    """The CPU adds up a large tensor's squares in float32, and loses up to a percent of them."""
    held = [compat.local(gradient) for gradient in gradients]
    plain = [values for values in held if values.dtype == torch.float32 and values.layout == torch.strided]
    rough = math.hypot(*(float(torch.linalg.vector_norm(values)) for values in plain))
    fine = math.hypot(*(float(torch.linalg.vector_norm(values, dtype=torch.float64)) for values in plain))
    return abs(rough / fine - 1) if 0 < fine < math.inf else 0.0


def _from_sketch(sketch: np.ndarray) -> Value:
    """For a gradient that `autograd.grad` returned, and that no weight holds."""
    return Value(describe(sketch), sketch.astype(np.float32), "gradient")


def _slot(tensor: torch.Tensor) -> tuple[Value, np.ndarray]:
    blob, array = blob_of(tensor)
    return Value(blob, sketch_of(tensor, array), "slot", piece=piece_of(tensor)), array


def _state_digests(engine: Engine) -> dict[str, str]:
    """Of the weights that each rank holds whole. A sharded weight's state rightly differs between ranks."""
    weights = engine.weights()
    return {
        name: digest("".join(digest(to_array(tensor)) for tensor in tensors_in(slots)).encode())
        for name, slots in engine.state().items()
        if not any(map(piece_of, [weights[name], *tensors_in(slots)]))
    }
