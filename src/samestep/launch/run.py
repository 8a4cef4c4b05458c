"""A run that is over."""

from dataclasses import dataclass

from samestep.recording.reader import Recording

STALLED = "the ranks stopped communicating"


@dataclass(frozen=True)
class Run:
    recording: Recording
    problem: str = ""  # why the run did not end as planned
    output: str = ""  # the script's traceback, or the end of its log
    timed_out: bool = False
    seconds: float = 0.0
    crashed: bool = False  # a process died of an error or a signal, which may be our doing

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]
