"""An experiment is a value that a rule owns: when it applies, which runs it needs, and what it makes of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum, auto
from typing import Generic, Literal, Protocol, TypeVar, cast

from samestep.analysis import replicas
from samestep.analysis.comparison import Comparison
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.analysis.restarts import Restart
from samestep.findings import Finding
from samestep.recording.events import Recomputed
from samestep.recording.plan import Changes
from samestep.recording.reader import Recording

T = TypeVar("T")
Side = Literal["ranks", "reference"]


class Stage(IntEnum):
    """Experiments run in this order, and within a stage in the order of their rules."""

    FIRST_NAN = auto()
    RECOMPUTE_NAN = auto()
    SCHEDULE = auto()
    RANDOMNESS = auto()
    REMOVE_CAUSES = auto()
    CONTROL_REWRITES = auto()
    CLIPPING = auto()
    CONTROL_FACTOR = auto()
    CONTROL_JOINS = auto()
    PADDING = auto()  # after the joins, since it would mend dropout masks that met the wrong rows as well
    ROUNDING = auto()
    TRACE = auto()
    REPLACE_OUTPUTS = auto()
    ROUNDING_AFTER_TRACE = auto()
    LOOK_PAST_THE_TRACE = auto()
    RECOMPUTE = auto()
    ROW_ORDER = auto()
    REACH = auto()
    SCORES = auto()
    RESTART = auto()


@dataclass(frozen=True)
class Trial:
    """One side of the comparison again, with more changes."""

    title: str
    side: Side
    changes: Changes
    steps: range


@dataclass(frozen=True)
class TrialRun:
    trial: Trial
    recording: Recording
    timed_out: bool = False

    @property
    def finished(self) -> bool:
        return replicas.reached(self.recording, self.trial.steps[-1])

    def keeping_changes(self, evidence: Evidence) -> Evidence:
        """The evidence, with the trial's changes in every later run of its side."""
        old = evidence.comparison
        if self.trial.side == "ranks":
            new = replace(old, candidate_changes=old.candidate_changes | self.trial.changes)
        else:
            new = replace(old, baseline_changes=old.baseline_changes | self.trial.changes)
        return replace(evidence, comparison=new)

    def compared_in(self, evidence: Evidence) -> Evidence:
        """The same, and with this run in place of its side."""
        old = self.keeping_changes(evidence).comparison
        if self.trial.side == "ranks":
            return replace(evidence, comparison=replace(old, candidate=self.recording))
        return replace(evidence, comparison=replace(old, baseline=self.recording))


@dataclass(frozen=True)
class Crash:
    """Of a run that the verdict does not rest on."""

    problem: str
    last_line: str


@dataclass(frozen=True)
class Explanations:
    findings: list[Finding]
    open_gaps: list[Gap]  # those that no cause accounts for
    is_complete: bool = True  # if not, it ended at a cause that is not allowed

    @property
    def causes(self) -> set[str]:
        return {finding.cause for finding in self.findings}

    @property
    def are_proved(self) -> bool:
        """Whether every gap that was looked at closes once its cause is removed."""
        return not self.open_gaps and all(finding.confirmed for finding in self.findings)


class Lab(Protocol):
    """What the pipeline does for an experiment."""

    def run(self, evidence: Evidence, trial: Trial, then: Sequence[Trial] = ()) -> TrialRun:
        """`then` are the trials that are likely to follow, whose processes may be started meanwhile."""

    def compare_with_fixed_randomness(self, evidence: Evidence) -> Comparison | None:
        """A new recording and its reference, with the same values for all draws that cannot be replayed."""

    def compare_further(self, evidence: Evidence, awaited: tuple[str, ...], last_step: int) -> Evidence | Crash | None:
        """A recording that goes on until it has seen the awaited events, and its reference. None if it saw none."""

    def restart(self) -> Restart:
        """The training command past its first save, and the resume command from there."""

    def restart_on_one_rank(self, of_ranks: Restart) -> Restart: ...

    def has_errors(self, evidence: Evidence) -> bool:
        """Whether the verdict is `different` already."""

    def recompute(self, traced: Recording) -> tuple[Recomputed, ...]:
        """Runs the ops whose operands were stored on the CPU, in a fresh process."""

    def explanations(self, evidence: Evidence) -> Explanations:
        """What the rules make of the gaps so far."""


@dataclass(frozen=True, eq=False)
class Experiment(Generic[T]):
    """`perform` returns the evidence to go on with, and its own result, or None if it has none."""

    stage: Stage
    applies: Callable[[Evidence], bool]
    perform: Callable[[Evidence, Lab], tuple[Evidence, T | None]]
    needs_open_gap: bool = False  # it is worth its runs only while a gap has no cause

    def result(self, evidence: Evidence) -> T | None:
        return cast(T | None, evidence.results.get(self))

    def with_result(self, evidence: Evidence, result: T | None) -> Evidence:
        return evidence if result is None else replace(evidence, results={**evidence.results, self: result})


def compared_steps(evidence: Evidence, last: int | None = None) -> range:
    return range(evidence.compared[0].step, (last or evidence.compared[-1].step) + 1)


def from_the_start(evidence: Evidence, last: int | None = None) -> range:
    """For a trial that must not start from a snapshot."""
    return range(1, compared_steps(evidence, last).stop)


def one_step(step: int) -> range:
    return range(step, step + 1)


def in_doubt(evidence: Evidence, why: str) -> Evidence:
    """From here on, agreement is no longer enough for `same`."""
    controls = evidence.controls
    return replace(evidence, controls=replace(controls, open_doubt=controls.open_doubt or why))
