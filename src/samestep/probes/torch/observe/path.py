"""The calls that a rank makes between its collectives. Where ranks disagree, these show which one was left out."""

import os

from samestep.probes.session import Session
from samestep.recording.events import ModuleCall, Site

MAX_LENGTH = 4096  # a recurrent model may call its cell without end


class Path:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._numbers: dict[tuple[str, Site | None], int] = {}
        self._since_collective: list[int] = []
        session.at_step_end.append(self._since_collective.clear)
        for inherited in (self._numbers, self._since_collective):  # a forked rank writes a file of its own
            os.register_at_fork(after_in_child=inherited.clear)

    def add(self, module: str) -> None:
        session = self._session
        if session.replaying or session.in_backward or len(self._since_collective) >= MAX_LENGTH:
            return
        call = module, session.sites.here()
        if call not in self._numbers:
            self._numbers[call] = len(self._numbers)
            session.emit(ModuleCall(session.step, self._numbers[call], *call))
        self._since_collective.append(self._numbers[call])

    def take(self) -> tuple[int, ...]:
        taken = tuple(self._since_collective)
        self._since_collective.clear()
        return taken
