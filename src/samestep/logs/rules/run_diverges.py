"""A metric leaves the good logs' noise for the worse."""

from collections.abc import Iterator

from samestep import causes
from samestep.logs.aligned import Logs
from samestep.logs.departures import MIN_POINTS_ALONE, WATCHED_ROLES, comparable
from samestep.logs.divergence import Divergence
from samestep.logs.rule import AFFECTED_TOO, NO_GOOD_LOG, NOT_LOGGED, TOO_FEW_VALUES, LogRule
from samestep.logs.rules.non_finite import follows_nan
from samestep.logs.series import Metric
from samestep.outcomes import Passed, Result, Skipped

CAUSE = causes.named("run-diverges")
TOPIC = "losses and scores"
LIKELY = ("gradient-not-synced", "gradient-scale", "batch-statistics", "data-duplicated")


def check(logs: Logs) -> Iterator[Result]:
    if not logs.with_role("loss", "score"):
        yield Skipped(TOPIC, NOT_LOGGED)
    departed = {entry.series.name for entry in logs.departures}
    for metric in logs.with_role(*WATCHED_ROLES):
        if metric.bad.name in departed:
            yield Skipped(metric.bad.name, AFFECTED_TOO)
        else:
            yield _without_departure(logs, metric)
    divergence = Divergence.of(logs)
    if divergence is None or divergence.first.is_exploded_loss or follows_nan(logs, divergence.first.step):
        return
    first = divergence.first
    leaves = "leaves the good run's noise" if logs.good else "falls back towards where it began"
    yield divergence.finding(CAUSE, f"{first.series.name} {leaves} at {divergence.moment(first)}", LIKELY)


def _without_departure(logs: Logs, metric: Metric) -> Passed | Skipped:
    name = metric.bad.name
    if metric.goods:
        enough = comparable(metric) is not None
    elif not logs.good:
        enough = metric.bad.finite.y.size >= MIN_POINTS_ALONE
    else:
        return Skipped(name, NO_GOOD_LOG)
    return Passed(name) if enough else Skipped(name, TOO_FEW_VALUES)


RULE = LogRule(CAUSE, TOPIC, check, priority=20)
