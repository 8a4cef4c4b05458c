"""Gathers a step's facts for each rank. A run of the script's is written down only if it turns out to train."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from samestep.probes.pacing import Pacer
from samestep.probes.room import require_room
from samestep.probes.session import Session
from samestep.probes.tensorflow.arrays import blob_of
from samestep.recording.events import (
    FLOAT32_EPSILON,
    MODEL,
    Backward,
    Event,
    Landmark,
    Site,
    Sketches,
    State,
    Update,
    Value,
)
from samestep.recording.sketch import sketch


@dataclass(frozen=True)
class Held:
    """A variable at one moment: one copy for each rank, or one for all."""

    copies: list[np.ndarray]
    kind: Any
    written_at: Site | None


@dataclass
class Share:
    """What one rank brings to the update."""

    parts: list[Sketches] = field(default_factory=list)
    gradients: dict[str, np.ndarray] = field(default_factory=dict)
    clip_site: Site | None = None


class Ledger:
    def __init__(self, session: Session, machine: Callable[[], dict[str, str]]) -> None:
        self.session = session
        self.world_size = 0
        self.epsilon = FLOAT32_EPSILON
        self._machine = machine
        self._pacer = Pacer(session)
        self._sketches: dict[str, tuple[str, np.ndarray]] = {}
        self._new_step()

    def _new_step(self) -> None:
        self.shares: dict[int, Share] = defaultdict(Share)
        self.began = self.trains = False  # the step has had a run that trains; the current run is one
        self._pending: list[tuple[int, Event]] = []
        self._counts: Counter[Any] = Counter()
        self._kept_counts: Counter[Any] = Counter()
        self._optimizers: dict[int, tuple[str, Site | None, dict[str, float]]] = {}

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

    def optimizer(self, optimizer: Any, made_at: Site | None, site: Site | None, rate: float | None) -> None:
        self.trains = True
        self._optimizers[id(optimizer)] = type(optimizer).__name__, site, {} if rate is None else {"lr": rate}
        self.add(0, Landmark(self.session.step, "optimizer", made_at))

    def apply(self, name: str, copies: list[np.ndarray]) -> None:
        """The gradient that a variable is updated with. Those of several optimizers add up."""
        for rank in range(self.world_size):
            gradients, array = self.shares[rank].gradients, copies[rank % len(copies)]
            gradients[name] = gradients[name] + array if name in gradients else array

    def close_run(self, before: Callable[[], dict[str, Held]], after: Callable[[], dict[str, Held]]) -> None:
        """`before` gives the variables as the run found them, and `after` as they are now."""
        session = self.session
        if self.trains and session.observing:
            if not self.began:
                self._state("train", before())
            for rank, event in self._pending:
                session.emit_as(rank, event)
        self.began |= self.trains
        self._kept_counts = self._counts if self.trains else self._kept_counts
        self._pending, self._counts, self.trains = [], self._kept_counts.copy(), False
        if not self.updated:
            return
        label = "+".join(name for name, _, _ in self._optimizers.values()) + "1"
        if session.observing:
            for rank in range(self.world_size):
                session.emit_as(rank, self._update(label, self.shares[rank]))
            self._state("updated", after())
        far_enough = self._pacer.updated(label)
        session.next_step()
        self._new_step()
        if far_enough:
            session.stop()

    def _update(self, label: str, share: Share) -> Update:
        _, sites, settings = zip(*self._optimizers.values())
        unclipped: Sketches = {}
        for part in share.parts if share.clip_site else ():
            unclipped.update({name: unclipped.get(name, 0) + part[name] for name in part if name in share.gradients})
        return Update(
            self.session.step,
            label,
            sites[0],
            settings,
            {name: Value(blob_of(array), sketch(array), "gradient") for name, array in share.gradients.items()},
            unclipped=unclipped,
            parts=tuple(share.parts),
            clip_site=share.clip_site,
            epsilon=self.epsilon,
        )

    def _state(self, moment: Any, variables: dict[str, Held]) -> None:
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
