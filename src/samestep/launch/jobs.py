"""What the pipeline asks for, and of whom."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from samestep.launch.command import Command
from samestep.launch.run import Run
from samestep.recording.plan import Plan
from samestep.recording.reader import Recording


@dataclass(frozen=True)
class Job:
    """The plan holds no path yet: its `source` is the name of an earlier run's folder."""

    command: Command
    plan: Plan
    num_processes: int = field(default=1, compare=False)  # as far as is known
    # It ends as soon as the ranks show that they must be placed, and recorded again.
    is_a_survey: bool = field(default=False, compare=False)


class Launcher(Protocol):
    """Makes the runs of one check, or finds them in a folder that was kept."""

    folder: Path
    latest: Path  # the folder of the run that was asked for last

    def run(self, job: Job, title: str, timeout: float | None = None, then: Sequence[Job] = ()) -> Run:
        """`then` are jobs that are likely to follow."""

    def run_helper(self, module: str, *arguments: str) -> Recording:
        """Runs one of our own modules with no probes, and reads the events that it writes."""

    def describe_protection(self) -> str: ...
