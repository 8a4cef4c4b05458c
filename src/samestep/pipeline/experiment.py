"""What the controls and the what-ifs share."""

from dataclasses import replace

from samestep.analysis import gradients
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.pipeline.runs import Runs
from samestep.rules import registry

MATTERS = 0.03  # a what-if that moves the gradient this much has found something, even if a gap remains


def open_gaps(evidence: Evidence, runs: Runs) -> list[Gap]:
    return registry.explanations(evidence, runs.options.allow)[1]


def last_step(evidence: Evidence) -> int:
    return evidence.comparisons[-1].step


def at_step(evidence: Evidence, step: int) -> Gap | None:
    return next((gap for gap in evidence.comparisons if gap.step == step), None)


def in_doubt(evidence: Evidence, why: str) -> Evidence:
    return replace(evidence, open_doubt=evidence.open_doubt or why)


def adopt(before: Evidence, after: Evidence, name: str) -> Evidence | None:
    """The evidence with a what-if's run in place of the original, if that made a difference."""
    now = {gap.step: gap for gap in after.comparisons}
    if any(gap.step not in now for gap in before.comparisons):
        return None
    for gap in before.gaps:
        new = now[gap.step]
        moved = max(gradients.relative(new.observed, gap.observed), gradients.relative(new.expected, gap.expected))
        if (not new.names and new.size < gap.size / 10) or moved > MATTERS or new.size < gap.size / 100:
            what_if = WhatIf(gap.step, gap.size, new.size, not new.names, gap.names)
            return replace(after, what_ifs={**before.what_ifs, name: what_if})
    return None
