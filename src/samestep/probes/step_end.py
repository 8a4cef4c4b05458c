"""What a check does when a step ends, in any framework."""

from collections.abc import Callable, Mapping

from samestep.probes.pacing import Pacer
from samestep.probes.session import Session
from samestep.recording.events import Event, Update


class StepEnd:
    def __init__(self, session: Session, pacer: Pacer, emit_as: Callable[[int, Event], None]) -> None:
        self._session = session
        self._pacer = pacer
        self._emit_as = emit_as

    def finish(self, optimizer: str, updates: Mapping[int, Update], record_state: Callable[[], None]) -> None:
        """Writes down each rank's update and the state that it left. It never returns from a run's last step."""
        session = self._session
        for rank, update in updates.items():
            self._emit_as(rank, update)
        if session.observing:
            record_state()
        far_enough = self._pacer.updated(optimizer)
        session.next_step()
        if far_enough:
            session.stop()
