"""What a rule is."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any

from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments.experiment import Experiment
from samestep.findings import Finding
from samestep.outcomes import Result

GRADIENTS = "gradients against one device"
# Reasons that several rules give for skipping.
NO_STEP = "no step was finished"
NO_REFERENCE = "no step could be compared with a 1-rank run"
NOT_FOLLOWED = "they are followed in PyTorch only"
NO_LOADER = "only a data loader can be followed"


class Occasion(Flag):
    """When a rule is asked."""

    CHECK = auto()
    OTHER_MODEL = auto()  # in a check whose ranks do not hold one device's model, and so may rightly differ
    WATCHED_STEP = auto()  # the ranks' figures of a watched step disagree
    WATCHED_WINDOW = auto()  # every few watched steps
    PAUSE = auto()  # no watched rank has made progress for a moment
    STANDSTILL = auto()  # nor for much longer than a step


def _nothing(evidence: Evidence) -> Iterable[Result]:
    return ()


@dataclass(frozen=True)
class Rule:
    cause: str
    priority: int  # at one step, a lower one leads, and gets the first try at explaining a gap
    topic: str  # what is not in order if it fails
    # Yields findings, and Passed or Skipped for what it looked at.
    check: Callable[[Evidence], Iterable[Result]] = _nothing
    # Names the cause of a difference from the reference, if it is this one.
    explain: Callable[[Evidence, Gap], Finding | None] | None = None
    experiments: tuple[Experiment[Any], ...] = ()
    occasions: Occasion = Occasion.CHECK
    # Which later findings are folded into this one.
    symptoms: tuple[str, ...] = ()
    parts_the_ranks: bool = False  # they are no longer one model, so a later cause that parts them is its symptom
    follows_from_parting: bool = False  # it is a symptom of any cause that parts the ranks

    def accounts_for(self, later: "Rule") -> bool:
        follows = later.parts_the_ranks or later.follows_from_parting
        return later.cause in self.symptoms or (self.parts_the_ranks and follows)
