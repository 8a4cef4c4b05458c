"""The optimizer's part of a snapshot: a recording stores it, and a replay loads it. It is the same for any engine."""

from collections.abc import Callable

import numpy as np

from samestep.analysis.layout import Layout
from samestep.engines.protocol import Engine, Slots, Tensor
from samestep.probes.session import Session
from samestep.recording.events import Event, OptimizerState, Restored, Value
from samestep.recording.snapshot import Snapshot

ToValue = Callable[[Tensor], tuple[Value, np.ndarray]]


class OptimizerStates:
    def __init__(self, session: Session, to_value: ToValue, emit: Callable[[Event], None]) -> None:
        self._session = session
        self._to_value = to_value
        self._emit = emit
        self._seen: set[int] = set()

    def before_update(self, engine: Engine) -> None:
        """For each observed update, once its gradients are ready."""
        session = self._session
        is_first = id(engine.optimizer) not in self._seen
        self._seen.add(id(engine.optimizer))
        if session.plan.start_step > 1:
            # The script's own schedule believes that training has just begun.
            engine.load(None, session.source.snapshot(session.step).settings)
        # From the first step on, the state follows from what is compared. Loading it would hide a wrong start.
        if not is_first or session.plan.from_step == 1:
            return
        if not session.replaying:
            self._emit(self._store(engine))
            return
        loaded = self._load(engine, session.source.snapshot(session.step))
        self._emit(Restored(session.step, loaded))
        if loaded:
            text = "replays were given the ranks' optimizer state at the first compared step"
            session.note("altered", text, even_muted=True)

    def _store(self, engine: Engine) -> OptimizerState:
        stored: dict[str, dict[str, Value | float]] = {}
        for name, slots in engine.state().items():
            if any(slot is None for slot in slots.values()):
                return OptimizerState(self._session.step, {}, whole=False)
            stored[name] = {key: self._store_slot(slot) for key, slot in slots.items()}
        return OptimizerState(self._session.step, stored)

    def _store_slot(self, slot: Tensor | float) -> Value | float:
        if isinstance(slot, (int, float, np.number)):
            return np.asarray(slot).item()
        value, array = self._to_value(slot)
        self._session.store.put(array, value.blob.digest)
        return value

    def _load(self, engine: Engine, snapshot: Snapshot) -> bool:
        by_rank = snapshot.optimizer_state
        if not by_rank or not all(state.whole for state in by_rank):
            return False
        if len({frozenset(state.slots) for state in by_rank}) > 1:
            return False  # the ranks share the state out in a way of their own
        state = {name: self._slots([entry.slots[name] for entry in by_rank]) for name in by_rank[0].slots}
        return engine.load(state, engine.settings())

    def _slots(self, by_rank: list[dict[str, Value | float]]) -> Slots:
        """Whole for the reference, and as one rank held them for a rerun."""
        load = self._session.store.get
        layout = Layout([{key: slot for key, slot in slots.items() if isinstance(slot, Value)} for slots in by_rank])
        found: dict[str, np.ndarray | float] = {}
        for key, slot in by_rank[0].items():
            if not isinstance(slot, Value):
                found[key] = slot
            else:
                found[key] = layout.assemble(key, load) if self._session.is_reference else load(slot.blob)
        return found
