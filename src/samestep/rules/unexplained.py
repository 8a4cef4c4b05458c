"""A real difference that no rule accounts for."""

from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import doubts
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments import controls, looking_past, rounding, tracing
from samestep.findings import Finding, at
from samestep.rules.phrases import gap_note, percent, some, subjects
from samestep.rules.rule import GRADIENTS, Rule


def what_is_left(evidence: Evidence, open_gaps: list[Gap], allowed: list[Finding]) -> Iterator[Finding]:
    """It is asked last, with what the other rules have left, and with their findings that the user has allowed."""
    excused = {name for finding in allowed for name in finding.subjects}
    finding = _drift(evidence)
    if finding and not excused.issuperset(finding.subjects):
        yield finding
    if open_gaps and all(finding.step != open_gaps[0].step for finding in allowed):
        yield _open_gap(evidence, open_gaps[0])


def _open_gap(evidence: Evidence, gap: Gap) -> Finding:
    """A gap is an error only if the reference provably had the same inputs."""
    if doubt := doubts.doubt(evidence, gap):
        return Finding(
            RULE.cause,
            f"the gradient differs from the 1-rank run's by {percent(gap.size)}, which may be samestep's own doing",
            "warning",
            step=gap.step,
            ranks=evidence.all_ranks,
            subjects=subjects(gap.names),
            notes=(doubt,),
        )
    backward = (evidence.backward_site(gap.step), "")
    finding = Finding(
        RULE.cause,
        f"the gradient of {some(gap.names)} differs from one device's",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects(gap.names),
        locations=at(backward),
        notes=(gap_note(gap),),
        help="look for anything near this line that depends on the rank, the world size or the rest of the shard",
    )
    if evidence.split.has_stages:
        finding = replace(
            finding, help="check that each stage pairs every micro-batch with its own gradient and targets"
        )
    found = evidence.divergence_at(gap.step)
    if found is None:
        return finding
    op = found.pair.reference
    return replace(
        finding,
        subjects=subjects([op.module, *gap.names]),
        locations=at((op.site, "the runs part here"), backward),
        notes=(*finding.notes, f"the first output that differs is {op.name}'s, in the {op.direction} pass"),
    )


def _drift(evidence: Evidence) -> Finding | None:
    drift = evidence.agreement.drift
    if drift is None:
        return None
    return Finding(
        RULE.cause,
        f"the ranks hold different values of {some(drift.names)}",
        step=drift.step,
        ranks=drift.odd_ranks,
        subjects=subjects(drift.names),
        locations=at((evidence.update_site(drift.step - 1), "they were equal before this update")),
        help="look for an optimizer that uses the local loss, or draws random numbers",
    )


RULE: Rule = Rule(
    "unexplained",
    1000,
    GRADIENTS,
    experiments=(
        controls.FIX_RANDOMNESS,
        controls.CONTROL_REWRITES,
        controls.CONTROL_JOINS,
        rounding.MEASURE_ROUNDING,
        tracing.TRACE_DIFFERENCE,
        rounding.MEASURE_ROUNDING_LATE,
        looking_past.EVERY_STEP,
    ),
    follows_from_parting=True,
)
