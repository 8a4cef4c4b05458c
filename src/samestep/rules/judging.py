"""Asks the rules, folds symptoms under their cause, and puts the root cause first."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from samestep.advice.wording import for_the_user
from samestep.analysis import doubts, fit
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments import looking_past
from samestep.experiments.experiment import Explanations
from samestep.findings import Finding
from samestep.outcomes import Outcome, Passed, Result, Skipped
from samestep.rules import extent, unexplained
from samestep.rules.registry import rules
from samestep.rules.rule import GRADIENTS, NO_REFERENCE, Occasion, Rule

SEVERITIES = ("error", "warning", "note")
FURTHER_FAULTS = "further faults in the gradients"
CATCH_ALL = unexplained.RULE


@dataclass(frozen=True)
class Judgement:
    findings: tuple[Finding, ...] = ()  # worded for the user, the root cause first
    outcomes: tuple[Outcome, ...] = ()  # one for each rule that was asked


def judge(evidence: Evidence, allowed: Collection[str] = (), occasion: Occasion = Occasion.CHECK) -> Judgement:
    explained = explanations(evidence, allowed) if occasion is Occasion.CHECK else None
    asked = [rule for rule in rules().values() if occasion in rule.occasions]
    outcomes = [_ask(rule, evidence, explained) for rule in asked if rule is not CATCH_ALL]
    if explained:
        excused = [finding for outcome in outcomes for finding in outcome.findings if finding.cause in allowed]
        results = [*unexplained.what_is_left(evidence, explained.open_gaps, excused), *extent.of_comparison(evidence)]
        outcomes.insert(0, Outcome.of(CATCH_ALL.cause, CATCH_ALL.topic, results))
    findings = arrange([finding for outcome in outcomes for finding in outcome.findings], allowed)
    return Judgement(tuple(for_the_user(evidence, f, f.cause in allowed) for f in findings), tuple(outcomes))


def skip_all(reason: str, besides: Judgement | None = None) -> Judgement:
    """For a check whose rules cannot be asked, or only some of them."""
    asked = besides or Judgement()
    skipped = Skipped("the rest of the step" if asked.outcomes else "the step", reason)
    done = {outcome.cause for outcome in asked.outcomes}
    left = [rule for rule in rules().values() if Occasion.CHECK in rule.occasions and rule.cause not in done]
    return replace(asked, outcomes=(*asked.outcomes, *(Outcome.of(r.cause, r.topic, [skipped]) for r in left)))


def _ask(rule: Rule, evidence: Evidence, explained: Explanations | None) -> Outcome:
    results: list[Result] = []
    if rule.explain and explained:
        results += [finding for finding in explained.findings if finding.cause == rule.cause]
        results = results or [_as_no_cause_of_a_gap(evidence, explained)]
    return Outcome.of(rule.cause, rule.topic, [*results, *rule.check(evidence)])


def _as_no_cause_of_a_gap(evidence: Evidence, explained: Explanations) -> Passed | Skipped:
    if not evidence.compared:
        return Skipped(GRADIENTS, NO_REFERENCE)
    if not explained.is_complete:
        return Skipped(FURTHER_FAULTS, "the search ends at the first cause that is not allowed")
    if explained.open_gaps:
        return Skipped(FURTHER_FAULTS, "the difference that is left may hide them")
    return Passed()


def explanations(evidence: Evidence, allowed: Collection[str]) -> Explanations:
    """The search ends at the first cause that is not allowed."""
    found: dict[str, Finding] = {}
    open_gaps = []
    pending = list(evidence.gaps)
    while pending:
        gap = pending.pop(0)
        if _is_accounted_for(evidence, gap):
            continue
        finding = _explain(evidence, gap)
        if finding is None:
            open_gaps.append(gap)
            continue
        found.setdefault(finding.cause, finding)
        if finding.cause not in allowed:
            return Explanations(list(found.values()), [], is_complete=False)
        if not finding.confirmed:
            open_gaps.append(gap)
        elif evidence.divergence_at(gap.step):
            behind = looking_past.gaps_behind_the_trace(evidence)
            if behind is None:
                return Explanations(list(found.values()), [*open_gaps, gap])
            pending = [later for later in behind if later.step >= gap.step]
            evidence = replace(evidence, divergence=None)
    return Explanations(list(found.values()), open_gaps)


def _explain(evidence: Evidence, gap: Gap) -> Finding | None:
    if doubts.spoils_any_cause(evidence, gap):
        return None
    if evidence.divergence and doubts.spoils_a_trace(evidence, gap):
        evidence = replace(evidence, divergence=None)
    attempts = (rule.explain(evidence, gap) for rule in rules().values() if rule.explain)
    return next(filter(None, attempts), None)


def _is_accounted_for(evidence: Evidence, gap: Gap) -> bool:
    """A factor that made up for a fault belongs to that fault's finding. The script itself does not have it."""
    made_up = [what_if.factor for what_if in evidence.what_ifs if what_if.factor != 1]
    found = fit.common_factor(gap) if made_up else None
    return found is not None and fit.is_factor(found.value, made_up[0])


def arrange(findings: Iterable[Finding], allowed: Collection[str] = ()) -> list[Finding]:
    """One finding for each cause, with no symptoms. Those of allowed causes come last."""

    def by_importance(finding: Finding) -> tuple[int, bool, int, int]:
        rule = rules()[finding.cause]
        return SEVERITIES.index(finding.severity), rule is CATCH_ALL, finding.step or 0, rule.priority

    def as_shown(finding: Finding) -> tuple[int, bool, int, int]:
        return by_importance(replace(finding, severity="note") if finding.cause in allowed else finding)

    kept: list[Finding] = []
    for finding in sorted(findings, key=by_importance):
        roots = [root for root in kept if root.cause not in allowed]
        is_new = all(other.cause != finding.cause for other in kept)
        if is_new and not any(_is_symptom(finding, root) for root in roots):
            kept.append(finding)
    return sorted(kept, key=as_shown)


def _is_symptom(finding: Finding, root: Finding) -> bool:
    comes_after = (root.step or 0) <= (finding.step or 0)
    return root.severity == "error" and comes_after and rules()[root.cause].accounts_for(rules()[finding.cause])
