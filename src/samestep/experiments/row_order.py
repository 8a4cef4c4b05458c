"""The reference holds the ranks' rows one rank after another, which may not be how one device holds them."""

from samestep.analysis import gradients, row_order, samples
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, from_the_start, in_doubt
from samestep.outcomes import Skipped
from samestep.recording.events import Chance, Input
from samestep.recording.plan import Changes
from samestep.recording.reader import Process

NUM_STEPS = 3  # an order that matters does so at every step
FAILED = "one device holds a batch's rows in another order, and the replay in that one failed"
INEXACT = (
    "the gradient changes when the rows are put in one device's order, but random draws that could not be "
    "made to follow them may be the reason. Switch off dropout and mixing for the check"
)


def _agreeing(evidence: Evidence) -> list[Gap]:
    return [gap for gap in evidence.compared[:NUM_STEPS] if not gap.names]


def _order(evidence: Evidence) -> dict[str, list[list[int]]]:
    agreeing = _agreeing(evidence)
    if evidence.one is None or evidence.one_by_one or not agreeing:
        return {}
    return row_order.one_devices_order(evidence.readers, evidence.one, agreeing[-1].step)


def _replay_in_order(evidence: Evidence, lab: Lab) -> tuple[Evidence, WhatIf | Skipped | None]:
    if evidence.comparison.baseline_changes.shard_statistics:
        why = "normalising each shard apart needs the ranks' own"
        return evidence, Skipped("whether the order of a batch's rows matters", why)
    agreeing = _agreeing(evidence)
    steps = from_the_start(evidence, last=agreeing[-1].step)  # the order counts batches from the first
    run = lab.run(
        evidence, Trial("replaying in one device's order", "reference", Changes(row_order=_order(evidence)), steps)
    )
    if not run.finished:
        return in_doubt(evidence, FAILED), None
    moved = _moved_in_most(agreeing, run.compared_in(evidence))
    if not moved:
        return evidence, None
    old, new = moved[0]
    if not _is_exact(run.recording.ranks[0], old.step):
        return in_doubt(evidence, INEXACT), None
    return evidence, WhatIf(old.step, new.size, old.size, True, new.names)


def _moved_in_most(agreeing: list[Gap], ordered: Evidence) -> list[tuple[Gap, Gap]]:
    """The steps that the new order changes, before and after, if those are more than half of them."""
    # Rounding was measured around the first reference, so that one's tolerance holds here too.
    pairs = [
        (old, gradients.compare(old.step, new.ranks, new.reference, old.tolerance))
        for old in agreeing
        if (new := ordered.at_step(old.step))
    ]
    moved = [(old, new) for old, new in pairs if new.names and new.size > gradients.LARGEST_ROUNDING]
    return moved if 2 * len(moved) > len(pairs) else []


def _is_exact(one: Process, step: int) -> bool:
    """Whether the reference made all its inputs itself, and every draw followed its rows."""
    if one.of(Chance, step) or not all(draw.constant for draw in samples.draws_on_merged_axis(one, step)):
        return False
    return all(entry.match not in ("substituted", "differs") for entry in one.of(Input, step))


ONE_DEVICES_ORDER = Experiment(Stage.ROW_ORDER, lambda evidence: bool(_order(evidence)), _replay_in_order)
