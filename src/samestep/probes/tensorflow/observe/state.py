"""Reads the variables of a script that runs eagerly, as a step finds and leaves them. A replay gets recorded ones."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import to_array, to_tensor
from samestep.probes.tensorflow.observe.variables import Entry
from samestep.probes.tensorflow.recorder import Held, Recorder
from samestep.recording.events import Moment

if TYPE_CHECKING:
    from samestep.probes.tensorflow.alter.replay import Replay


class States:
    def __init__(self, recorder: Recorder, replay: "Replay | None") -> None:
        self._recorder = recorder
        self._session = recorder.session
        self._replay = replay
        self._found: dict[Entry, list[Any]] = {}
        self._found_for: tuple[int, str] | None = None

    def before_run(self, function: str, entries: Iterable[Entry]) -> None:
        """Once for each function in a step, so that a long evaluation reads the variables once."""
        session = self._session
        if self._recorder.began or not session.observing or self._found_for == (session.step, function):
            return
        self._found = {}
        self._found_for = session.step, function
        for entry in entries:
            self._take(entry)

    def created(self, entry: Entry) -> None:
        """A model may be built by its first step."""
        if self._recorder.in_eager_run and self._session.observing:
            self._take(entry)

    def _take(self, entry: Entry) -> None:
        with self._session.mute(), compat.stop_recording():
            if copies := _read(entry):
                self._found[entry] = copies
            self._force(entry, "train")

    def as_found(self) -> dict[str, Held]:
        return {entry.name: _held(entry, copies) for entry, copies in self._found.items() if entry.is_state}

    def after_update(self, entries: Iterable[Entry]) -> dict[str, Held]:
        state = [entry for entry in entries if entry.is_state]
        with self._session.mute():
            found = {entry.name: _held(entry, copies) for entry in state if (copies := _read(entry))}
            for entry in state:
                if not entry.is_trained:
                    self._force(entry, "updated")
        return found

    def _force(self, entry: Entry, moment: Moment) -> None:
        if self._replay is None:
            return
        for rank, copy in enumerate(_copies(entry)):
            array = self._replay.weights(rank, entry.name, moment, copy.shape)
            if array is not None:
                copy.assign(to_tensor(array, copy))


def _copies(entry: Entry) -> list[Any]:
    """Empty if the variable has been collected meanwhile."""
    variable = entry.variable()
    return [] if variable is None else compat.copies_of(variable)


def _read(entry: Entry) -> list[Any]:
    return [copy.read_value() for copy in _copies(entry)]


def _held(entry: Entry, copies: list[Any]) -> Held:
    return Held([to_array(copy) for copy in copies], entry.kind, entry.written_at)
