"""Runs the rules, folds symptoms under their cause, and puts the root cause first."""

import importlib
import math
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from samestep.analysis import doubts, fit
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding
from samestep.recording.events import Site, State
from samestep.recording.reader import Recording
from samestep.rules import advice, unexplained

# At one step, an earlier cause leads a later one, and gets the first try at explaining a gap.
CAUSES = (
    "collective-corrupt",
    "op-mismatch",
    "init-differs",
    "step-skipped",
    "collective-mismatch",
    "transport-hang",
    "hyperparameter-differs",
    "non-finite",
    "data-duplicated",
    "data-lost",
    "dataset-differs",
    "rows-misaligned",
    "stale-gradient",
    "gradient-not-synced",
    "clip-before-sync",
    "batch-statistics",
    "cross-sample-loss",
    "padding-dependent",
    "loss-weighting",
    "gradient-scale",
    "state-not-synced",
    "schedule-differs",
    "rng-shared",
    "data-order-repeats",
    "metric-differs",
    "gradient-outlier",
    "idle-rank",
    "unexplained",
)
# After one of these the ranks are no longer one model, so a later one is its symptom.
DERAILING = (*CAUSES[:8], "gradient-not-synced")
SYMPTOMS = {
    **{cause: {*DERAILING, "state-not-synced", "schedule-differs", "unexplained"} for cause in DERAILING},
    "non-finite": {*DERAILING, "state-not-synced", "schedule-differs", "loss-weighting", "unexplained"},
    "data-duplicated": {"data-lost", "rng-shared"},
    "gradient-scale": {"unexplained"},
    "rows-misaligned": {"state-not-synced", "unexplained"},
    "state-not-synced": {"batch-statistics", "cross-sample-loss", "unexplained"},
}
SEVERITIES = ("error", "warning", "note")


def _rules(causes: Collection[str] = CAUSES) -> list[Any]:
    return [importlib.import_module(f"samestep.rules.{cause.replace('-', '_')}") for cause in causes]


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    if (
        doubts.keeps_a_small_divisor(evidence, gap)
        or doubts.saw_no_input(evidence, gap)
        or doubts.missed_a_shard(evidence, gap)
        or doubts.is_untested(evidence, gap)
    ):
        return None
    if evidence.parting and doubts.spoils_a_trace(evidence, gap):
        evidence = replace(evidence, parting=None)
    found = (rule.explain(evidence, gap) for rule in _rules() if hasattr(rule, "explain"))
    return next(filter(None, found), None)


def explanations(evidence: Evidence, allowed: Collection[str]) -> tuple[list[Finding], list[Gap]]:
    """The causes of the gaps, and the gaps still open. Past an allowed cause, the search goes on."""
    found: dict[str, Finding] = {}
    still_open = []
    for gap in evidence.gaps:
        if _is_accounted_for(evidence, gap):
            continue
        finding = explain(evidence, gap)
        if finding is None:
            still_open.append(gap)
            continue
        found.setdefault(finding.cause, finding)
        if finding.cause not in allowed:
            return list(found.values()), []
        if not finding.confirmed:
            still_open.append(gap)
        elif evidence.parting and evidence.parting.step == gap.step:
            break  # only one step is traced, and it stands for the rest
    return list(found.values()), still_open


def _is_accounted_for(evidence: Evidence, gap: Gap) -> bool:
    """A factor that made up for a fault belongs to that fault's finding. The script itself does not have it."""
    factors = [what_if.factor for what_if in evidence.what_ifs.values() if what_if.factor != 1]
    found = fit.common_factor(gap) if factors else None
    return found is not None and math.isclose(found[0], factors[0], rel_tol=1e-3)


def judge(evidence: Evidence, allowed: Collection[str] = (), causes: Collection[str] = CAUSES) -> tuple[Finding, ...]:
    found, still_open = explanations(evidence, allowed)
    found += [finding for rule in _rules(causes) if hasattr(rule, "check") for finding in rule.check(evidence)]
    # Copies that part for an allowed cause are not unexplained as well.
    excused = {name for finding in found if finding.cause in allowed for name in finding.subjects}
    found = [f for f in found if f.cause != "unexplained" or "unexplained" in allowed or not set(f.subjects) <= excused]
    if still_open and not any(finding.step == still_open[0].step for finding in found if finding.cause in allowed):
        found += unexplained.remainder(evidence, still_open[0])
    return tuple(_finish(evidence, finding, allowed) for finding in arrange(found, allowed))


def arrange(findings: list[Finding], allowed: Collection[str] = ()) -> list[Finding]:
    def priority(finding: Finding) -> tuple[int, bool, int, int]:
        severity = 2 if finding.cause in allowed else SEVERITIES.index(finding.severity)
        return severity, finding.cause == "unexplained", finding.step or 0, CAUSES.index(finding.cause)

    kept: list[Finding] = []
    for finding in sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), *priority(finding)[1:])):
        causes = [
            root
            for root in kept
            if root.severity == "error" and root.cause not in allowed and (root.step or 0) <= (finding.step or 0)
        ]
        folded = any(finding.cause in SYMPTOMS.get(root.cause, ()) for root in causes)
        if not folded and all(root.cause != finding.cause for root in kept):
            kept.append(finding)
    return sorted(kept, key=priority)


def plain_names(ranks: Recording) -> Callable[[str], str]:
    """A function that names the tensors in a text as the user does."""
    models = {state.model for state in ranks.everywhere(State)} | {"loose"}
    prefix = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, sorted(models, reverse=True)))}):(\w?)")

    def plain(text: str) -> str:
        bare = len(models) <= 2
        return prefix.sub(lambda m: m[2] if m[2] and (bare or m[1] == "loose") else f"{m[1]}.{m[2]}".rstrip("."), text)

    return plain


def _finish(evidence: Evidence, finding: Finding, allowed: Collection[str]) -> Finding:
    """Words it for the script's library, and attaches the source lines."""
    plain, is_allowed = plain_names(evidence.ranks), finding.cause in allowed
    places = [
        replace(place, label=plain(place.label), text=evidence.code.line(Site(place.file, place.line)))
        for place in finding.locations
    ]
    return replace(
        finding,
        severity="note" if is_allowed else finding.severity,
        allowed=is_allowed,
        message=plain(finding.message),
        help=plain(finding.help and (advice.for_libraries(evidence, finding) or finding.help)),
        notes=tuple(map(plain, finding.notes)),
        subjects=tuple(map(plain, finding.subjects)),
        locations=tuple(place for place in places if not place.package),
        library_locations=tuple(place for place in places if place.package),
    )
