"""The first NaN or Inf in the log."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep import causes
from samestep.findings import Finding
from samestep.logs.aligned import Logs
from samestep.logs.departures import WATCHED_ROLES
from samestep.logs.names import identity, role
from samestep.logs.rule import AFFECTED_TOO, ENDS_NON_FINITE, LogRule
from samestep.logs.series import Metric, Series
from samestep.logs.settle import settle
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import rank_list, some, subjects

CAUSE = causes.named("non-finite")
LIKELY = ("loss-weighting (a shard with no valid target)", "state-not-synced", "op-mismatch")
MAX_SETTING_VALUES = 2  # a loss that is infinite more often than this, and never finite, is no setting
FATAL_VALUES = 2  # a column must end with this many, since one may be a loss scaler's skipped step
# A loss that ends in zeros hides a NaN, unless it could have reached zero by learning.
MIN_ZEROS = 3
NEAR_ZERO_SHARE = 0.05  # of its median: a loss this low before the zeros came down by itself
COMMON_ZEROS_SHARE = 0.05  # of its earlier values: a loss that is zero this often may be zero at the end too


class FirstBad(NamedTuple):
    """A column's first value that is not finite."""

    series: Series
    position: int

    @property
    def x(self) -> float:
        return float(self.series.x[self.position])


def check(logs: Logs) -> Iterator[Result]:
    found = [entry for metric in logs.with_role(*WATCHED_ROLES, "rate", "other") if (entry := _news(logs, metric))]
    zeroed = [loss.bad for loss in logs.with_role("loss") if _falls_to_zero(loss)]
    if found:
        yield _non_finite(logs, found)
    elif zeroed:
        yield _logged_as_zero(logs, zeroed[0])
    else:
        yield Passed()  # finite values alone put no column in order
    affected = [entry.series.name for entry in found] + [series.name for series in zeroed]
    for name in affected:
        yield Skipped(name, AFFECTED_TOO)
    for bad, _ in logs.with_role(*WATCHED_ROLES):
        if not bad.ends_finite and bad.name not in affected:
            yield Skipped(bad.name, ENDS_NON_FINITE)


def follows_nan(logs: Logs, step: int) -> bool:
    """Once a loss is NaN, every score collapses. That is no second cause."""
    return any(finding.severity == "error" and (finding.step or 0) <= step for finding in RULE.judge(logs).findings)


def _news(logs: Logs, metric: Metric) -> FirstBad | None:
    """A column that a good log cannot fill either, such as an absent class's score, is no news."""
    found = _first_bad(metric.bad)
    if (
        found is None
        and logs.bad.is_excerpt
        and role(metric.bad.name) in ("loss", "norm")
        and not metric.bad.ends_finite
    ):
        found = FirstBad(metric.bad, 0)  # a few lines may hold nothing but infinities
    if found is None:
        return None
    if _is_fatal(metric.bad) or all(_first_bad(good) is None for good in metric.goods):
        return found
    return None


def _first_bad(series: Series) -> FirstBad | None:
    """An infinity before any value is a setting, or a best value so far."""
    leading_infinities = np.logical_and.accumulate(np.isinf(series.y))
    bad = np.flatnonzero(~np.isfinite(series.y) & ~leading_infinities)
    if bad.size:
        return FirstBad(series, int(bad[0]))
    if role(series.name) == "loss" and series.y.size > MAX_SETTING_VALUES and leading_infinities.all():
        return FirstBad(series, 0)
    return None


def _is_fatal(series: Series) -> bool:
    """It had values, and ends without."""
    return bool(np.isfinite(series.y).any() and not np.isfinite(series.y[-FATAL_VALUES:]).any())


def _is_serious(logs: Logs, series: Series) -> bool:
    """A few pasted lines cannot show whether a NaN lasts, and they were pasted for its sake."""
    return role(series.name) == "loss" or _is_fatal(series) or (logs.bad.is_excerpt and bool(np.isnan(series.y[-1])))


def _non_finite(logs: Logs, found: list[FirstBad]) -> Finding:
    serious = [entry for entry in found if _is_serious(logs, entry.series)]
    candidates = serious or found
    first = min(candidates, key=lambda entry: (entry.x, role(entry.series.name) != "loss"))
    series, index = first
    names = [series.name, *(entry.series.name for entry in candidates if entry.x == first.x and entry is not first)]
    ranks = _ranks_with(logs, first)
    step = int(series.steps[index])
    return Finding(
        CAUSE.name,
        _message(logs, first, names, ranks),
        "error" if serious else "warning",
        step=step,
        ranks=ranks,
        subjects=subjects(names),
        notes=(_outlook(logs, series),),
        help=settle(*LIKELY, step=logs.as_step(step)),
    )


def _outlook(logs: Logs, series: Series) -> str:
    if not series.ends_finite and not logs.bad.is_excerpt:
        return "it never recovers"
    outlook = "it recovers" if series.ends_finite else "these few lines do not show whether it recovers"
    return f"{outlook}, as it would after a loss scaler's skipped step" if role(series.name) == "norm" else outlook


def _ranks_with(logs: Logs, first: FirstBad) -> tuple[int, ...]:
    by_rank = logs.bad.by_rank.get(identity(first.series.name), {})
    return tuple(rank for rank, own in by_rank.items() if not np.isfinite(own.y[own.x == first.x]).all())


def _message(logs: Logs, first: FirstBad, names: list[str], ranks: tuple[int, ...]) -> str:
    verb = "turns" if len(names) == 1 else "turn"
    kind = "NaN" if np.isnan(first.series.y[first.position]) else "infinite"
    where = f" on {rank_list(ranks)}" if ranks else ""
    return f"{some(names)} {verb} {kind} at {logs.moment(*first)}{where}"


def _last_non_zero(series: Series) -> int:
    return int(np.flatnonzero(series.y)[-1])


def _falls_to_zero(loss: Metric) -> bool:
    values = loss.bad.y
    if not values.any() or values[-MIN_ZEROS:].any():
        return False
    last = _last_non_zero(loss.bad)
    sudden = abs(values[last]) > NEAR_ZERO_SHARE * np.median(np.abs(values[: last + 1]))
    seldom_zero = last > 0 and np.mean(values[:last] == 0) < COMMON_ZEROS_SHARE
    return bool(sudden and seldom_zero and all(good.y[-1] for good in loss.goods))


def _logged_as_zero(logs: Logs, loss: Series) -> Finding:
    last = _last_non_zero(loss)
    step = int(loss.steps[last + 1])
    return Finding(
        CAUSE.name,
        f"{loss.name} falls from {loss.y[last]:.4g} to exactly 0 at {logs.moment(loss, last + 1)} for good",
        step=step,
        subjects=(loss.name,),
        notes=("that is how the Hugging Face Trainer logs a NaN, unless logging_nan_inf_filter is off",),
        help=settle(*LIKELY, step=logs.as_step(step)),
    )


RULE = LogRule(CAUSE, "finite values", check, priority=50)
