"""Two runs whose gradients are compared: the ranks as the candidate, and one device as the baseline."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

from samestep.analysis import gradients, replicas
from samestep.analysis.gradients import Gap
from samestep.analysis.split import Split
from samestep.recording.events import Guess, Update
from samestep.recording.plan import Changes
from samestep.recording.reader import Process, Recording

REWRITES = ("batch-size", "world-size", "degree")
JOINS = ("input", "draw")


@dataclass(frozen=True)
class Comparison:
    """It starts as the recording against the first reference. An experiment may put another run on either side."""

    source: Recording  # what replays are fed from
    candidate: Recording
    baseline: Recording = field(default_factory=Recording)
    candidate_changes: Changes = field(default_factory=Changes)  # every later run of that side keeps these
    baseline_changes: Changes = field(default_factory=Changes)
    fixed_randomness: bool = False
    nudged: tuple[Recording, ...] = ()  # the baseline again, with its weights moved by a few roundings

    @property
    def one(self) -> Process | None:
        """The baseline's only rank."""
        return next(iter(self.baseline.ranks), None)

    def guesses(self, step: int, kinds: Collection[str]) -> list[Guess]:
        """What the baseline had rewritten by this step, and what it joined in it."""
        made = [guess for guess in self.baseline.everywhere(Guess) if guess.kind in kinds]
        lasting = [guess for guess in made if guess.kind in REWRITES and guess.step < step]
        return lasting + [guess for guess in made if guess.step == step]

    @cached_property
    def steps(self) -> list[Gap]:
        """Every step that both sides finished with a finite gradient."""
        one = self.one
        if one is None:
            return []
        nudged = [run.ranks[0] for run in self.nudged if run.ranks]
        groups = Split(self.source.ranks).groups
        found = []
        for step in replicas.steps(self.candidate):
            updates, expected = gradients.updates(self.candidate, step), one.last(Update, step)
            if expected is None or any(update.skipped for update in updates):
                continue
            if all(gradients.is_finite(gradients.own_gradient(update)) for update in [*updates, expected]):
                tolerance = gradients.measure_tolerance(one, nudged, self.candidate, step)
                found.append(gradients.compare(step, updates, expected, tolerance, groups))
        return found
