"""Puts a check's report together."""

from samestep import outcomes
from samestep.advice.wording import plain_names
from samestep.analysis import arrangement, ignoring
from samestep.analysis.evidence import Evidence
from samestep.findings import Report, verdict
from samestep.pipeline import figures, overview
from samestep.pipeline.crashes import Trouble
from samestep.pipeline.runs import Runs
from samestep.rules.judging import Judgement


def build_report(runs: Runs, evidence: Evidence, judgement: Judgement, trouble: Trouble) -> Report:
    found = verdict(judgement.findings, trouble.reason)
    # A hang explains why the run ended, and why nothing followed it.
    hung = evidence.agreement.mismatch or evidence.stalled
    if not trouble.reason or (found == "different" and (hung or not trouble.output)):
        trouble = Trouble("")
    return Report(
        found,
        invocation=str(runs.options.command),
        summary=overview.summary(evidence),
        steps_compared=len(evidence.compared),
        findings=judgement.findings,
        reason=trouble.reason,
        script_output=trouble.output,
        checked=outcomes.in_order(judgement.outcomes),
        not_checked=outcomes.not_checked(judgement.outcomes),
        rules=tuple(outcome.status for outcome in judgement.outcomes),
        altered=(*overview.altered(evidence), *runs.altered, runs.launcher.describe_protection()),
        changes=tuple(overview.changes(evidence)),
        machines=tuple({"rank": str(rank.start.rank), **rank.machine} for rank in evidence.ranks),
        figures=figures.figures(evidence),
        folder=str(runs.launcher.folder),
        ignored=_ignored(runs, evidence),
        layout="" if runs.lacks_a_placement(evidence) else arrangement.describe(evidence.ranks, evidence.split),
    )


def _ignored(runs: Runs, evidence: Evidence) -> tuple[str, ...]:
    plain = plain_names(evidence.recording)
    hidden, unmatched = [], []
    for pattern in runs.options.ignore:
        names = [plain(name) for name in runs.tensor_names if ignoring.matches(name, pattern)]
        hidden += names
        if not names:
            unmatched.append(f"nothing that matches {pattern!r}")
    return tuple(dict.fromkeys(hidden + unmatched))
