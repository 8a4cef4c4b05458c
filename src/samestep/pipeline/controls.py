"""Runs that test the reference itself: its guesses and its order of rows."""

from dataclasses import replace

from samestep.analysis import doubts, fit, gradients, row_order, samples
from samestep.analysis.evidence import JOINS, Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.pipeline.experiment import at_step, in_doubt, last_step, open_gaps
from samestep.pipeline.runs import Runs, reached
from samestep.recording.events import Chance, Draw, Input
from samestep.rules import registry

MAX_NAMES_TRIED = 6  # each costs a run
ORDER_STEPS = 3  # an order that matters does so at every step
ORDER_MATTERS = 0.03  # summing in another order can flip a ReLU, which moves a deep network's gradient up to this far
# A control that moves the gradient by less than this share of the gap leaves the gap standing.
SURVIVES = 0.1


def control_rewrites(evidence: Evidence, runs: Runs) -> Evidence:
    """A variable may only look like a batch size. If the gap closes when it is left alone, it was none."""
    explained, still_open = registry.explanations(evidence, runs.options.allow)
    if not still_open and not any(finding.cause == "gradient-scale" for finding in explained):
        return evidence
    gap = (still_open or evidence.gaps)[0]
    sizes, counts = (
        [guess.subject for guess in evidence.guesses(gap.step, kind)] for kind in ("batch-size", "world-size")
    )
    choices = [sizes] if len(sizes) > 1 else []
    choices += [[name] for name in [*sizes, *counts]]
    untested = replace(evidence, rewrites_hold=False)
    harmless: list[str] = []
    for number, names in enumerate(choices):
        if set(names) <= set(harmless):
            continue
        if number > MAX_NAMES_TRIED:
            return untested
        run = runs.reference(f"replaying with {', '.join(names)} left alone", last_step(evidence), leave_alone=names)
        if run.timed_out:
            return untested
        control = replace(evidence, compared_reference=run.recording) if reached(run, gap.step) else None
        new = at_step(control, gap.step) if control else None
        if control is None or new is None:
            continue  # one device cannot take the whole batch without this rewrite
        if not gradients.differing(new.expected, gap.expected):
            harmless += names
        summed = doubts.is_summed(control, gap.step)
        # A batch size that turns a sum into a mean is one. Without it, a missing division would look right.
        if new.size >= gap.size / 2 or (_is_multiple(new, gap) and (summed or names[0] in counts)):
            continue
        if summed or names[0] in counts:
            return untested  # it may be the divisor of one term
        runs.keep_in_reference(leave_alone=names)
        return control if evidence.compared_reference else replace(evidence, reference=run.recording)
    return evidence


def _is_multiple(one: Gap, other: Gap) -> bool:
    return fit.common_factor(replace(one, observed=other.expected, names=list(one.expected))) is not None


def control_factor(evidence: Evidence, runs: Runs) -> Evidence:
    gap = evidence.gaps[0] if evidence.gaps else None
    if gap is None or not doubts.needs_first_shard(evidence, gap) or not fit.reweigh(gap):
        return evidence
    run = runs.reference("replaying one shard alone", gap.step, first_shard=True)
    return replace(evidence, first_shard=run.recording) if reached(run, gap.step) else evidence


def control_joins(evidence: Evidence, runs: Runs) -> Evidence:
    """Tensors that were joined rightly give the same gradient in either order of the shards."""
    gap = open_gaps(evidence, runs)[0]
    if not evidence.guesses(gap.step, *JOINS) or _only_constant_draws(evidence, gap.step):
        return replace(evidence, joins_hold=None)
    run = runs.reference("joining the shards in another order", gap.step, reverse=True)
    new = at_step(replace(evidence, compared_reference=run.recording), gap.step) if reached(run, gap.step) else None
    holds = new is not None and (
        not gap.tolerance.exceeded(new.expected, gap.expected)
        or gradients.relative(new.expected, gap.expected) < SURVIVES * gap.size
    )
    return replace(evidence, joins_hold=holds)


def _only_constant_draws(evidence: Evidence, step: int) -> bool:
    _, reference = evidence.pair
    draws = reference.of(Draw, step) if reference else []
    return not evidence.guesses(step, "input") and all(draw.constant for draw in draws)


def tame(evidence: Evidence, runs: Runs) -> Evidence:
    """Chance that cannot be replayed is taken out, and both runs are made again."""
    one = evidence.one
    if one is None or evidence.tamed or evidence.compared_ranks:
        return evidence
    steps = [gap.step for gap in evidence.gaps]
    misjoined = evidence.joins_hold is False and any(evidence.guesses(step, "draw") for step in steps)
    if not misjoined and not any(one.of(Chance, step) or samples.draws_on_merged_axis(one, step) for step in steps):
        return evidence
    last = last_step(evidence)
    ranks = runs.record(tame=True)
    reference = None if ranks.problem else runs.first_reference(last)
    if reference is None or not reached(reference, last):
        runs.restore(evidence.ranks)
        return evidence
    return replace(
        evidence, compared_ranks=ranks.recording, compared_reference=reference.recording, tamed=True, joins_hold=None
    )


def control_row_order(evidence: Evidence, runs: Runs) -> Evidence:
    """The reference holds the ranks' rows one rank after another, which may not be how one device holds them."""
    agreeing = [gap for gap in evidence.comparisons[:ORDER_STEPS] if not gap.names]
    if evidence.one is None or evidence.dealt or not agreeing:
        return evidence
    last = agreeing[-1].step
    order = row_order.one_devices_order(evidence.ranks.ranks, evidence.one, last)
    if not order:
        return evidence
    if "shard_statistics" in evidence.what_ifs:  # its groups are the ranks' rows, one after another
        return replace(evidence, unchecked=(*evidence.unchecked, "whether the order of a batch's rows matters"))
    run = runs.reference("replaying in one device's order", last, row_order=order)
    if not reached(run, last):
        return in_doubt(evidence, "one device holds a batch's rows in another order, and the replay in that one failed")
    ordered = replace(evidence, compared_reference=run.recording)
    pairs = [(gap, new) for gap in agreeing if (new := at_step(ordered, gap.step))]
    # Rounding was measured around the first reference, so that one's tolerance holds here too.
    pairs = [(gap, gradients.compare(new.step, new.ranks, new.reference, gap.tolerance)) for gap, new in pairs]
    moved = [(gap, new) for gap, new in pairs if new.names and new.size > ORDER_MATTERS]
    if 2 * len(moved) <= len(pairs):
        return evidence
    if not _is_exact(ordered, moved[0][0].step):
        return in_doubt(
            evidence,
            "the gradient changes when the rows are put in one device's order, but random draws that could not be "
            "made to follow them may be the reason. Switch off dropout and mixing for the check",
        )
    gap, new = moved[0]
    what_if = WhatIf(gap.step, new.size, gap.size, True, new.names)
    return replace(evidence, what_ifs={**evidence.what_ifs, "row_order": what_if})


def _is_exact(evidence: Evidence, step: int) -> bool:
    """Whether the reference made all its inputs itself, and every draw followed its rows."""
    _, reference = evidence.pair
    if reference is None or reference.of(Chance, step):
        return False
    merged = [draw for draw in samples.draws_on_merged_axis(reference, step) if not draw.constant]
    return not merged and all(entry.match not in ("substituted", "differs") for entry in reference.of(Input, step))
