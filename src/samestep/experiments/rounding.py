"""Measures how far rounding moves the reference's own gradient, which widens the tolerance."""

import math
from dataclasses import replace

from samestep.analysis import gradients
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, compared_steps
from samestep.recording.events import Backward
from samestep.recording.plan import Changes
from samestep.recording.reader import Process

DOUBTFUL = 10  # a gap within this many tolerances may be rounding, whatever seems to explain it
SAME_LOSS = 1e-6  # about ten float32 roundings
SEEDS = (1, 2)


class Postponed:
    """The result of a measurement that waits for the trace, since a cause that closes the gap saves its runs."""


def _before_the_trace(evidence: Evidence, lab: Lab) -> tuple[Evidence, Postponed | None]:
    explanations = lab.explanations(evidence)
    explained_steps = {finding.step for finding in explanations.findings}
    # A fit can explain rounding too, so a cause that closes only a marginal gap waits for this measurement.
    if any(_is_marginal(gap) for gap in evidence.gaps if gap.step in explained_steps):
        return _measure(evidence, lab), None
    if not explanations.open_gaps:
        return evidence, None
    if _is_more_than_rounding(evidence, explanations.open_gaps[0]):
        return evidence, Postponed()
    return _measure(evidence, lab), None


def _is_postponed(evidence: Evidence) -> bool:
    return MEASURE_ROUNDING.result(evidence) is not None and not evidence.comparison.nudged


def _after_the_trace(evidence: Evidence, lab: Lab) -> tuple[Evidence, None]:
    if lab.explanations(evidence).are_proved:
        return evidence, None
    # As if nothing had been traced: a cause that the trace only suggests must not cut the measurement short.
    measured = _measure(replace(evidence, divergence=None), lab)
    traced = evidence.divergence
    if traced and any(gap.step == traced.step for gap in measured.gaps):
        return replace(measured, divergence=traced), None
    return measured, None


def _measure(evidence: Evidence, lab: Lab) -> Evidence:
    for seed in SEEDS:
        steps = compared_steps(evidence, last=evidence.gaps[-1].step)
        up, down = (Trial("measuring rounding", "reference", Changes(nudge=nudge), steps) for nudge in (seed, -seed))
        runs = lab.run(evidence, up, then=[down]).recording, lab.run(evidence, down).recording
        evidence = replace(evidence, comparison=replace(evidence.comparison, nudged=evidence.comparison.nudged + runs))
        open_gaps = lab.explanations(evidence).open_gaps
        if len(open_gaps) != 1 or not _is_marginal(open_gaps[0]):
            break
    return evidence


def _is_more_than_rounding(evidence: Evidence, gap: Gap) -> bool:
    """A ReLU that flips moves the gradient, but leaves the loss as it is."""
    if gap.size > gradients.LARGEST_ROUNDING:
        return True
    comparison = evidence.comparison
    total = sum(_loss(rank, gap.step) for rank in comparison.candidate.ranks)
    alone = _loss(comparison.baseline.ranks[0], gap.step)
    same_loss = any(math.isclose(total, count * alone, rel_tol=SAME_LOSS) for count in (1, evidence.world_size))
    return not same_loss and not _is_marginal(gap)


def _loss(process: Process, step: int) -> float:
    return sum(event.loss or 0 for event in process.of(Backward, step))


def _is_marginal(gap: Gap) -> bool:
    return max(gap.tolerance.excess(gap.observed, gap.expected).values()) <= DOUBTFUL


MEASURE_ROUNDING = Experiment(Stage.ROUNDING, lambda evidence: bool(evidence.gaps), _before_the_trace)
MEASURE_ROUNDING_LATE: Experiment[None] = Experiment(Stage.ROUNDING_AFTER_TRACE, _is_postponed, _after_the_trace)
