"""Runs controls and what-ifs until every difference from the reference has a cause. Most correct scripts need none."""

from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import doubts, fit, scales, schedules
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.pipeline import clipping, controls, tracing
from samestep.pipeline.experiment import adopt, at_step, last_step, open_gaps
from samestep.pipeline.runs import Runs, reached
from samestep.recording.events import Collective, Input, Normalise
from samestep.rules import registry

DOUBTFUL = 10  # a gap within this many tolerances may be rounding, whatever seems to explain it


def diagnose(evidence: Evidence, runs: Runs) -> Iterator[Evidence]:
    """Yields the evidence after each experiment."""
    yield (evidence := tracing.trace_non_finite(evidence, runs))
    if evidence.one is None:
        return
    yield (evidence := _measure_schedule(evidence, runs))
    # Each with whether it is worth making only while a gap has no cause.
    experiments = (
        (controls.tame, True),
        (_hand_over, True),
        (_shard_statistics, True),
        (_carry_gradients, False),
        (controls.control_rewrites, False),
        (clipping.see_past_clipping, False),
        (controls.control_factor, False),
        (_control_joins, True),
        (_pad_globally, True),
        (_calibrate, False),
        (tracing.trace_difference, True),
        (controls.control_row_order, False),
    )
    for experiment, needs_open_gap in experiments:
        if not needs_open_gap or open_gaps(evidence, runs):
            yield (evidence := experiment(evidence, runs))


def _control_joins(evidence: Evidence, runs: Runs) -> Evidence:
    """Where dropout masks met the wrong rows, the step can still be compared without them."""
    evidence = controls.control_joins(evidence, runs)
    tamed = controls.tame(evidence, runs) if evidence.joins_hold is False else evidence
    return controls.control_joins(tamed, runs) if tamed is not evidence and open_gaps(tamed, runs) else tamed


def _carry_gradients(evidence: Evidence, runs: Runs) -> Evidence:
    drops = (call.drops_gradient and call.kind == "all_gather" for call in evidence.first.of(Collective))
    if not evidence.gaps or not any(drops):
        return evidence
    run = runs.rerun("trying a gather that carries gradients", last_step(evidence), gather_gradients=True)
    found = adopt(evidence, replace(evidence, compared_ranks=run.recording), "gather_gradients")
    if found is None:
        return evidence
    what_if = found.what_ifs["gather_gradients"]
    old, new = at_step(evidence, what_if.step), at_step(found, what_if.step)
    if old and new and new.names and new.size > old.size and fit.common_factor(replace(new, expected=old.observed)):
        return evidence  # the script had made up for the lost gradients exactly
    # Scripts make up for the lost gradients with a factor, which has to go along with the old gather.
    scaled = next(((gap, fitted) for gap in found.gaps if (fitted := fit.common_factor(gap))), None)
    if scaled and scaled[0].step == what_if.step:
        what_if = replace(what_if, after=scaled[0].size_after(scaled[1][1]), closed=True)
    if scaled:
        what_if = replace(what_if, factor=scaled[1][0])
    elif found.gaps and scales.line_that_scales(found, what_if.step, found.world_size):
        what_if = replace(what_if, factor=found.world_size)
    runs.keep_in_rerun(gather_gradients=True)
    return replace(found, what_ifs={**found.what_ifs, "gather_gradients": what_if})


def _hand_over(evidence: Evidence, runs: Runs) -> Evidence:
    _, reference = evidence.pair
    if reference is None or not any(entry.match == "misaligned" for entry in reference.of(Input)):
        return evidence
    return _in_reference(evidence, runs, "pairing rows as the ranks did", "hand_over")


def _shard_statistics(evidence: Evidence, runs: Runs) -> Evidence:
    if not evidence.first.of(Normalise):
        return evidence
    return _in_reference(evidence, runs, "accounting for BatchNorm", "shard_statistics")


def _in_reference(evidence: Evidence, runs: Runs, title: str, switch: str) -> Evidence:
    run = runs.reference(title, last_step(evidence), **{switch: True})
    found = (
        adopt(evidence, replace(evidence, compared_reference=run.recording), switch) if run.recording.ranks else None
    )
    if found:
        runs.keep_in_reference(**{switch: True})
    return found or evidence


def _pad_globally(evidence: Evidence, runs: Runs) -> Evidence:
    if not evidence.one or not any(entry.padded for entry in evidence.one.of(Input)):
        return evidence
    if doubts.joins_failed(evidence, open_gaps(evidence, runs)[0]):
        return evidence
    run = runs.rerun("trying equal padding", last_step(evidence), pad_globally=True)
    if reached(run, last_step(evidence)):
        runs.keep_in_rerun(pad_globally=True)  # a trace needs equal shapes, whether or not padding matters
    return adopt(evidence, replace(evidence, compared_ranks=run.recording), "pad_globally") or evidence


def _calibrate(evidence: Evidence, runs: Runs) -> Evidence:
    """A fit can explain rounding too, so a cause that closes only a marginal gap waits for this measurement."""
    explained, still_open = registry.explanations(evidence, runs.options.allow)
    steps = {finding.step for finding in explained}
    if not still_open and not any(_is_marginal(gap) for gap in evidence.gaps if gap.step in steps):
        return evidence
    for seed in (1, 2):
        last = evidence.gaps[-1].step
        nudged = [runs.reference("measuring rounding", last, nudge=sign * seed).recording for sign in (1, -1)]
        evidence = replace(evidence, nudged=(*evidence.nudged, *nudged))
        gaps = open_gaps(evidence, runs)
        if len(gaps) != 1 or not _is_marginal(gaps[0]):
            break
    return evidence


def _is_marginal(gap: Gap) -> bool:
    return max(gap.tolerance.excess(gap.observed, gap.expected).values()) <= DOUBTFUL


def _measure_schedule(evidence: Evidence, runs: Runs) -> Evidence:
    together, own = evidence.batch_sizes or (1, 1)
    if together == own or (step := schedules.first_bend(evidence)) is None:
        return evidence
    run = runs.reference("measuring the schedule", step, own_length=True)
    return replace(evidence, own_length=run.recording) if run.recording.ranks else evidence
