"""Removes a traced cause from every step, so that allowing it hides no other fault.

A trace proves its cause in one step, and only up to a constant factor.
"""

from dataclasses import dataclass, replace

from samestep.analysis import divergence, gradients
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments import tracing
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, TrialRun, compared_steps, one_step
from samestep.recording.plan import Changes
from samestep.recording.reader import Process, Recording

CLEARLY = 0.25  # of the way from one possible factor to the other, on a logarithmic scale


@dataclass(frozen=True)
class Removal:
    recording: Recording
    shrinkage: int


def _applies(evidence: Evidence) -> bool:
    return tracing.closed_by_global_statistics(evidence) is not None


def _use_global_statistics_throughout(evidence: Evidence, lab: Lab) -> tuple[Evidence, Removal | None]:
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
    one_device = reference.recording.ranks[0]
    found = (divergence.find(ranks.recording, one_device, step) for step in steps)
    outputs = {str(entry.step): entry.global_statistics for entry in found if entry}
    changes = replace(traced, replaced_by_step=outputs)
    removed = lab.run(evidence, Trial("trying global statistics in every step", "ranks", changes, steps))
    shrinkage = _shrinkage(evidence, lab, removed, one_device) if removed.finished else None
    return evidence, Removal(removed.recording, shrinkage) if shrinkage else None


def _shrinkage(evidence: Evidence, lab: Lab, removed: TrialRun, one_device: Process) -> int | None:
    """How many times smaller the removal itself made the gradient. None if that is not clear.

    A ratio of sums has a smaller slope at the whole batch's sums than at a shard's, while a plain sum has the same.
    The control keeps the global statistics, but gives each sum the size that it has on a shard.
    """
    gap = evidence.at_step(evidence.divergence.step) if evidence.divergence else None
    if gap is None:
        return None
    pairs = divergence.pair_up(removed.recording, one_device, gap.step).values()
    sums = {pair.instance: len(pair.shards) for pair in pairs if pair.sums_rows}
    sums = {op: sums[op] for op in removed.trial.changes.replaced_by_step.get(str(gap.step), {}) if op in sums}
    if not sums:
        return 1
    changes = replace(removed.trial.changes, replaced_divided_by=sums)
    control = lab.run(evidence, Trial("trying sums of a shard's size", "ranks", changes, one_step(gap.step)))
    sized, whole = _in_another_run(gap, control.recording), _in_another_run(gap, removed.recording)
    if sized is None or whole is None or not gradients.whole_norm(whole.observed):
        return None
    ratio = gradients.whole_norm(sized.observed) / gradients.whole_norm(whole.observed)
    num_shards = max(sums.values())
    margin = num_shards**CLEARLY
    return next((factor for factor in (1, num_shards) if factor / margin < ratio < factor * margin), None)


def gaps_behind_the_trace(evidence: Evidence) -> list[Gap] | None:
    """What is left of the gaps once the traced cause is removed. None if it was not."""
    removal = EVERY_STEP.result(evidence)
    if removal is None or evidence.divergence is None:
        return None
    new = [found for gap in evidence.gaps if (found := _in_another_run(gap, removal.recording))]
    if len(new) < len(evidence.gaps):
        return None
    if removal.shrinkage > 1:
        new = [_multiplied(gap, removal.shrinkage) for gap in new]
    return [gap for gap in new if gap.names]


def _in_another_run(gap: Gap, run: Recording) -> Gap | None:
    updates = gradients.updates(run, gap.step)
    return gradients.compare(gap.step, updates, gap.reference, gap.tolerance, gap.groups) if updates else None


def _multiplied(gap: Gap, factor: float) -> Gap:
    observed = gradients.combine([(factor, gap.observed)])
    return replace(gap, observed=observed, names=gap.tolerance.exceeded(observed, gap.expected))


EVERY_STEP = Experiment(Stage.LOOK_PAST_THE_TRACE, _applies, _use_global_statistics_throughout, needs_open_gap=True)
