"""Experiments that remove one suspected cause, and go on from that run if it made a difference."""

from collections.abc import Callable

from samestep.analysis import fit, gradients
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.experiments.experiment import Experiment, Lab, Side, Stage, Trial, TrialRun, compared_steps
from samestep.recording.plan import Changes

# A gap that falls to this share of its size was removed: if what is left is within the tolerance, or whatever it is.
SHRUNK_AND_CLOSED = 0.1
SHRUNK = 0.01


def removing(title: str, side: Side, changes: Changes, applies: Callable[[Evidence], bool]) -> Experiment[WhatIf]:
    def perform(evidence: Evidence, lab: Lab) -> tuple[Evidence, WhatIf | None]:
        return adopt(evidence, lab.run(evidence, Trial(title, side, changes, compared_steps(evidence))))

    return Experiment(Stage.REMOVE_CAUSES, applies, perform, needs_open_gap=True)


def adopt(before: Evidence, run: TrialRun) -> tuple[Evidence, WhatIf | None]:
    """The evidence with a run in place of its side, if that changed a gap. Otherwise the evidence as it was."""
    after = run.compared_in(before)
    now = {gap.step: gap for gap in after.compared}
    if any(gap.step not in now for gap in before.compared):
        return before, None
    for old in before.gaps:
        new = now[old.step]
        closed = not new.names
        moved = max(gradients.relative(new.observed, old.observed), gradients.relative(new.expected, old.expected))
        shrank = new.size < old.size * (SHRUNK_AND_CLOSED if closed else SHRUNK)
        if moved > gradients.LARGEST_ROUNDING or shrank or _leaves_only_a_weighting(old, new):
            return after, WhatIf(old.step, old.size, new.size, closed, old.names)
    return before, None


def _leaves_only_a_weighting(old: Gap, new: Gap) -> bool:
    """A small cause beside a larger one hardly moves the gap, but keeps the larger one from accounting for it."""
    return fit.reweigh(old) is None and fit.reweigh(new) is not None
