"""Tells the user how far a run has got, and shows a traceback as soon as it happens."""

from collections.abc import Callable

from samestep.recording.events import Failure, Progress, Tally, ThreadFailure, Update
from samestep.recording.plan import NO_FLASH_ATTN, Plan
from samestep.recording.reader import Process, Recording


class RunProgress:
    def __init__(self, title: str, plan: Plan, say: Callable[[str], None]) -> None:
        self._title = title
        self._say = say
        self._shown: set[str] = set()
        # Other runs either repeat the recording's failure, or fail for a reason of ours that the report explains.
        self._shows_failures = plan.mode == "record" and not plan.crash_control and plan.precision != "float32"

    def __call__(self, recording: Recording, seconds: float) -> None:
        num_steps = min(map(_num_steps, recording.ranks), default=0)
        where = f"step {num_steps}" if num_steps else "starting"
        self._say("; ".join([f"{self._title}: {where}, {seconds:.0f} s", *recording.notes("estimate")]))
        if not self._shows_failures:
            return
        tracebacks = [failure.traceback for failure in recording.everywhere(ThreadFailure)]
        # A peer that dies in a collective only echoes the first failure.
        tracebacks += [failure.traceback for failure in recording.everywhere(Failure) if not failure.in_collective]
        for traceback in tracebacks:
            if traceback not in self._shown and NO_FLASH_ATTN not in traceback:
                self._shown.add(traceback)
                self._say(traceback)


def _num_steps(rank: Process) -> int:
    """A run that records no updates still says where it is."""
    marks = filter(None, (rank.last(Tally), rank.last(Progress)))
    return len(rank.of(Update)) or max((mark.step for mark in marks), default=0)
