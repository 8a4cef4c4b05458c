"""Gathers a step's facts for each rank. A run of the script's is written down only if it turns out to train."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from samestep.engines.protocol import Engine
from samestep.probes.pacing import Pacer
from samestep.probes.room import require_room
from samestep.probes.session import Session
from samestep.probes.step_end import StepEnd
from samestep.probes.tensorflow.arrays import blob_of, to_array
from samestep.recording.events import (
    FLOAT32_EPSILON,
    Backward,
    Event,
    GroupSettings,
    Kind,
    Landmark,
    Moment,
    Site,
    Sketches,
    State,
    Update,
    Value,
)
from samestep.recording.names import MODEL
from samestep.recording.sketch import sketch


@dataclass(frozen=True)
class Held:
    """A variable at one moment: one copy for each rank, or one for all."""

    copies: list[np.ndarray]
    kind: Kind
    written_at: Site | None


@dataclass
class Share:
    """What one rank brings to the update."""

    parts: list[Sketches] = field(default_factory=list)
    gradients: dict[str, np.ndarray] = field(default_factory=dict)
    clip_site: Site | None = None

    def unclipped(self) -> Sketches:
        """The rank's gradients as its backward passes made them, if it clipped them afterwards."""
        if not self.clip_site:
            return {}
        totals: Sketches = {}
        for part in self.parts:
            totals.update({name: totals.get(name, 0) + part[name] for name in part if name in self.gradients})
        return totals


class Updater(NamedTuple):
    """An optimizer that took part in a step."""

    class_name: str
    site: Site | None
    settings: GroupSettings


class Recorder:
    def __init__(self, session: Session, machine: Callable[[], dict[str, str]]) -> None:
        self.session = session
        self.world_size = 0
        self.epsilon = FLOAT32_EPSILON
        self.in_eager_run = False  # a `strategy.run` or a tape has begun, and its ops are followed
        self._machine = machine
        self._step_end = StepEnd(session, Pacer(session), session.emit_as)
        self._sketches: dict[str, tuple[str, np.ndarray]] = {}
        self._new_step()

    def _new_step(self) -> None:
        self.shares: dict[int, Share] = defaultdict(Share)
        self.began = False  # the step has had a run that trains
        self.trains = False  # the current run is one
        self._pending: list[tuple[int, Event]] = []
        self._counts: Counter[Any] = Counter()
        self._kept_counts: Counter[Any] = Counter()
        self._optimizers: dict[int, Updater] = {}

    @property
    def updated(self) -> bool:
        return bool(self._optimizers)

    def host(self, world_size: int, backend: str) -> None:
        if os.environ.get("RANK", "0") != "0":  # a bare script is started once for each rank, and one holds them all
            self.session.park()
        if world_size > self.world_size:
            self.world_size = world_size
            self.session.host(world_size, backend, self._machine())

    def count(self, *key: Any) -> int:
        """How often this key came up before in this step."""
        self._counts[key] += 1
        return self._counts[key] - 1

    def add(self, rank: int, event: Event) -> None:
        self._pending.append((rank, event))

    def backward(self, rank: int, loss: float, site: Site | None, op: int | None, found: dict[str, np.ndarray]) -> None:
        self.trains = True
        self.add(rank, Backward(self.session.step, loss, site, op=op))
        if found:
            self.shares[rank].parts.append({name: sketch(array) for name, array in found.items()})

    def note_update(self, engine: Engine, made_at: Site | None, site: Site | None) -> None:
        self.trains = True
        self._optimizers[id(engine.optimizer)] = Updater(type(engine.optimizer).__name__, site, engine.settings())
        self.add(0, Landmark(self.session.step, "optimizer", made_at))

    def note_gradients(self, engine: Engine) -> None:
        """Those that the variables are updated with. The gradients of several optimizers add up."""
        for name, copies in engine.gradients().items():
            arrays = [to_array(copy) for copy in copies]
            for rank in range(self.world_size):
                gradients = self.shares[rank].gradients
                array = arrays[rank % len(arrays)]
                gradients[name] = gradients[name] + array if name in gradients else array

    def close_run(self, before: Callable[[], dict[str, Held]], after: Callable[[], dict[str, Held]]) -> None:
        """`before` gives the variables as the run found them, and `after` as they are now."""
        if self.trains:
            self._keep_run(before)
        self._pending = []
        self._counts = self._kept_counts.copy()
        self.trains = False
        if self.updated:
            self._end_step(after)

    def _keep_run(self, before: Callable[[], dict[str, Held]]) -> None:
        if self.session.observing:
            if not self.began:
                self._state("train", before())
            for rank, event in self._pending:
                self.session.emit_as(rank, event)
        self.began = True
        self._kept_counts = self._counts

    def _end_step(self, after: Callable[[], dict[str, Held]]) -> None:
        label = "+".join(updater.class_name for updater in self._optimizers.values()) + "1"
        updates = {}
        if self.session.observing:
            updates = {rank: self._update(label, self.shares[rank]) for rank in range(self.world_size)}
        self._step_end.finish(label, updates, lambda: self._state("updated", after()))
        self._new_step()

    def _update(self, label: str, share: Share) -> Update:
        updaters = list(self._optimizers.values())
        return Update(
            self.session.step,
            label,
            updaters[0].site,
            tuple(group for updater in updaters for group in updater.settings),
            {name: Value(blob_of(array), sketch(array), "gradient") for name, array in share.gradients.items()},
            unclipped=share.unclipped(),
            parts=tuple(share.parts),
            clip_site=share.clip_site,
            epsilon=self.epsilon,
        )

    def _state(self, moment: Moment, variables: dict[str, Held]) -> None:
        session = self.session
        if not self._sketches and not session.replaying:
            sizes = [(held.copies[0].nbytes, held.kind == "parameter") for held in variables.values()]
            require_room(session, "the model", sizes, 0)
        for rank in range(self.world_size):
            values = {name: self._value(name, held, rank) for name, held in variables.items()}
            session.emit_as(rank, State(session.step, moment, MODEL, values))

    def _value(self, name: str, held: Held, rank: int) -> Value:
        array = held.copies[rank % len(held.copies)]
        blob = blob_of(array)
        if self._sketches.get(name, ("",))[0] != blob.digest:
            self._sketches[name] = blob.digest, sketch(array)
            if not self.session.replaying:
                self.session.store.put(array, blob.digest)
        return Value(blob, self._sketches[name][1], held.kind, written_at=held.written_at)
