"""One comparison, from the paths to the report."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from samestep.errors import UsageError
from samestep.findings import Report, verdict
from samestep.logs import coverage, figures
from samestep.logs.align import Source, align
from samestep.logs.aligned import Logs
from samestep.logs.clocks import ORDER
from samestep.logs.names import AXES, is_metric
from samestep.logs.reading.exports import runs_in
from samestep.logs.reading.files import read_logs
from samestep.logs.reading.table import Column
from samestep.logs.rule import all_rules

MAX_RUNS = 20  # in one export
AXIS_WORDS = {"samples": "samples seen", ORDER: "the order of records, as no log counts steps"}


def compare(*logs: str | os.PathLike[str], by: str | None = None, samples_per_step: Sequence[float] = ()) -> Report:
    """Compares the last log with the good ones before it, as `samestep compare` does. One log is judged alone.

    `samples_per_step` has one number for each run. Raises UsageError where the command line would exit with 2.
    """
    if not logs or by not in (None, *AXES):
        raise UsageError(f"compare takes one log or more, and aligns them by {', '.join(AXES)} or by itself")
    names = [os.fspath(log) for log in logs]
    if names.count("-") > 1:
        raise UsageError("standard input can be read only once")
    by_file = [_sources(name, columns) for name, columns in zip(names, read_logs([Path(name) for name in names]))]
    sources = _with_sizes([source for runs in by_file for source in runs], samples_per_step)
    # The order of the runs within one export says nothing, so each is the suspect in turn.
    reports = []
    for suspect in reversed(sources[-len(by_file[-1]) :]):
        others = [source for source in sources if source is not suspect]
        with np.errstate(all="ignore"):
            reports.append(_report(align([*others, suspect], by), shlex.join(names)))
        if reports[-1].errors:
            return reports[-1]
    return max(reports, key=lambda report: (bool(report.reason), len(report.findings)))


def _sources(name: str, columns: dict[str, Column]) -> list[Source]:
    name = "standard input" if name == "-" else name
    if not any(map(is_metric, columns)):
        raise UsageError(
            f"no metric was found in {name}. It should hold JSON lines, CSV with a header, or key=value pairs"
        )
    runs = [Source(f"{run} in {name}", own) for run, own in runs_in(columns).items() if any(map(is_metric, own))]
    if len(runs) > MAX_RUNS:
        raise UsageError(f"{name} holds {len(runs)} runs, and the limit is {MAX_RUNS}. Export fewer")
    return runs or [Source(name, columns)]


def _with_sizes(sources: list[Source], samples_per_step: Sequence[float]) -> list[Source]:
    if not samples_per_step:
        return sources
    if len(samples_per_step) != len(sources) or not all(0 < size < math.inf for size in samples_per_step):
        runs = coverage.listed([source.name for source in sources])
        raise UsageError(f"the samples per step take one positive number for each run: {runs}")
    return [source._replace(samples_per_step=size) for source, size in zip(sources, samples_per_step)]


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
