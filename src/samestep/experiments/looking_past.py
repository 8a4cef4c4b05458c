"""Removes a traced cause from every step, so that allowing it hides no other fault.

A trace proves its cause in one step, and only up to a constant factor.
"""

import statistics
from dataclasses import replace

from samestep.analysis import divergence, gradients
from samestep.analysis.divergence import Divergence
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments import tracing
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, compared_steps
from samestep.recording.plan import Changes
from samestep.recording.reader import Recording

CLEARLY = 0.25  # of the way from one possible factor to the other, on a logarithmic scale


def _applies(evidence: Evidence) -> bool:
    return tracing.closed_by_global_statistics(evidence) is not None


def _use_global_statistics_throughout(evidence: Evidence, lab: Lab) -> tuple[Evidence, Recording | None]:
    if not lab.explanations(evidence).findings:
        return evidence, None
    steps = compared_steps(evidence)
    traced = Changes(trace_step=steps[0], trace_until=steps[-1])
    on_ranks = Trial("tracing every step on the ranks", "ranks", traced, steps)
    on_one = replace(on_ranks, title="tracing every step on 1 rank", side="reference")
    ranks = lab.run(evidence, on_ranks, then=[on_one])
    reference = lab.run(evidence, on_one, then=[on_ranks])
    if not (ranks.finished and reference.finished):
        return evidence, None
    found = (divergence.find(ranks.recording, reference.recording.ranks[0], step) for step in steps)
    outputs = {str(entry.step): entry.global_statistics for entry in found if entry}
    changes = replace(traced, replaced_by_step=outputs)
    run = lab.run(evidence, Trial("trying global statistics in every step", "ranks", changes, steps))
    return evidence, run.recording if run.finished else None


def gaps_behind_the_trace(evidence: Evidence) -> list[Gap] | None:
    """What is left of the gaps once the traced cause is removed. None if it was not."""
    run = EVERY_STEP.result(evidence)
    if run is None or evidence.divergence is None:
        return None
    old = evidence.gaps
    updates = [gradients.updates(run, gap.step) for gap in old]
    if not all(updates):
        return None
    new = [gradients.compare(g.step, u, g.reference, g.tolerance, g.groups) for g, u in zip(old, updates)]
    shrinkage = _shrinkage(evidence.divergence, old, new)
    if shrinkage is None:
        return None
    if shrinkage > 1:
        new = [_multiplied(gap, shrinkage) for gap in new]
    return [gap for gap in new if gap.names]


def _shrinkage(found: Divergence, old: list[Gap], new: list[Gap]) -> int | None:
    """How many times smaller the removal itself made the gradient. None if that is not clear.

    With a global sum in place each shard gives only its share of the gradient, and the shares are still averaged.
    """
    if found.only_averages:
        return 1
    num_shards = len(found.pair.shards)
    sizes = [[gradients.whole_norm(gap.observed) for gap in pair] for pair in zip(old, new)]
    ratios = [before / after for before, after in sizes if after]
    if not ratios:
        return None
    ratio, margin = statistics.median(ratios), num_shards**CLEARLY
    return next((factor for factor in (1, num_shards) if factor / margin < ratio < factor * margin), None)


def _multiplied(gap: Gap, factor: float) -> Gap:
    observed = gradients.combine([(factor, gap.observed)])
    return replace(gap, observed=observed, names=gap.tolerance.exceeded(observed, gap.expected))


EVERY_STEP = Experiment(Stage.LOOK_PAST_THE_TRACE, _applies, _use_global_statistics_throughout, needs_open_gap=True)
