"""One comparison, from the paths to the report."""

import os
import shlex
from pathlib import Path

import numpy as np

from samestep.errors import UsageError
from samestep.findings import Report, verdict
from samestep.logs import coverage, figures
from samestep.logs.align import AXES, ORDER, align, is_metric
from samestep.logs.aligned import Logs
from samestep.logs.reading.files import read_logs
from samestep.logs.rule import all_rules

AXIS_WORDS = {"samples": "samples seen", ORDER: "the order of records, as no log counts steps"}


def compare(*logs: str | os.PathLike[str], by: str | None = None) -> Report:
    """Compares the last log with the good ones before it, as `samestep compare` does. One log is judged alone.

    Raises UsageError where the command line would exit with 2.
    """
    if not logs or by not in (None, *AXES):
        raise UsageError(f"compare takes one log or more, and aligns them by {', '.join(AXES)} or by itself")
    names = [os.fspath(log) for log in logs]
    tables = list(zip(names, read_logs([Path(name) for name in names])))
    for name, columns in tables:
        if not any(map(is_metric, columns)):
            raise UsageError(
                f"no metric was found in {name}. It should hold JSON lines, CSV with a header, or key=value pairs"
            )
    with np.errstate(all="ignore"):
        return _report(align(tables, by), shlex.join(names))


def _report(logs: Logs, invocation: str) -> Report:
    outcomes = [rule.judge(logs) for rule in all_rules()]
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    findings.sort(key=lambda finding: (finding.severity != "error", finding.step or 0))
    compared = coverage.num_values_compared(logs)
    reason = coverage.obstacle(logs, compared)
    return Report(
        verdict(findings, reason),
        "compare",
        invocation,
        summary=_summary(logs),
        steps_compared=max(compared.values(), default=0),
        findings=tuple(findings),
        reason=reason,
        checked=coverage.columns_in_order(logs, outcomes),
        not_checked=coverage.left_unchecked(logs, outcomes),
        altered=tuple(logs.remarks),
        figures={
            "aligned_by": logs.axis,
            "step_unit": logs.bad.unit,
            "curves": figures.curves(logs, findings, compared),
        },
        rules=tuple(coverage.abridged(outcome).status for outcome in outcomes),
    )


def _summary(logs: Logs) -> str:
    axis = AXIS_WORDS.get(logs.axis, logs.axis)
    if not logs.good:
        return f"looked inside {logs.bad.name}, by {axis}"
    summary = f"compared {logs.bad.name} with {coverage.listed([log.name for log in logs.good])}, aligned by {axis}"
    good, bad = logs.good[0].steps_per_epoch, logs.bad.steps_per_epoch
    if logs.axis != "step" and good and bad:
        summary += f" ({good:.4g} and {bad:.4g} steps an epoch)"
    return summary
