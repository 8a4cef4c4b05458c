"""A score falls far below what it had reached. It takes no good log to see that."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samestep import causes
from samestep.findings import Finding
from samestep.logs import curves
from samestep.logs.aligned import Logs
from samestep.logs.departures import MIN_POINTS_ALONE, comparable
from samestep.logs.names import is_evaluation
from samestep.logs.rule import AFFECTED_TOO, NOT_LOGGED, TOO_FEW_VALUES, LogRule
from samestep.logs.rules.non_finite import follows_nan
from samestep.logs.series import Metric, Series
from samestep.logs.settle import settle
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import subjects

CAUSE = causes.named("score-collapses")
TOPIC = "scores"
LIKELY = ("state-not-synced", "batch-statistics", "metric-differs")
LOST_SHARE = 0.4  # of its best level. A score for two classes loses little more when it falls to chance
LOST_SHARE_IN_TRAINING = 0.7  # for an error, since a discriminator's accuracy is meant to fall to a half
SIGMAS = 6
MIN_BINS = 3


@dataclass(frozen=True)
class Collapse:
    series: Series  # its finite part
    position: int
    best: float
    low: float
    lasts: bool


def check(logs: Logs) -> Iterator[Result]:
    scores = logs.with_role("score")
    if not scores:
        yield Skipped(TOPIC, NOT_LOGGED)
    departed = {entry.series.name for entry in logs.departures}
    found = []
    for score in scores:
        name = score.bad.name
        if score.bad.finite.y.size < MIN_POINTS_ALONE and not comparable(score):
            yield Skipped(name, TOO_FEW_VALUES)
        elif collapse := _unusual_collapse(score):
            yield Skipped(name, AFFECTED_TOO)
            if name not in departed and not follows_nan(logs, int(collapse.series.steps[collapse.position])):
                found.append(collapse)
        else:
            yield Passed(name)
    if found:
        yield _finding(logs, found, [score.bad.name for score in scores])


def _unusual_collapse(score: Metric) -> Collapse | None:
    return None if any(_collapse(good.finite) for good in score.goods) else _collapse(score.bad.finite)


def _collapse(series: Series) -> Collapse | None:
    if series.y.size < MIN_POINTS_ALONE or series.y.min() < 0:
        return None
    own = curves.trend(series)
    # A level counts once it was held, since an untrained model's first score can be high by luck.
    held = sliding_window_view(np.pad(own.level, (MIN_BINS - 1, 0)), MIN_BINS).min(1)
    best = np.maximum.accumulate(held)
    low = best - own.level > np.maximum(LOST_SHARE * best, SIGMAS * own.standard_error)
    stretch = curves.first_stretch(low, MIN_BINS)
    if stretch is None:
        return None
    lasts = bool(low[-MIN_BINS:].all())
    start = int(np.flatnonzero(~low)[-1]) + 1 if lasts else stretch[0]
    first = int(own.starts[start - 1])
    position = first + int(np.argmax(series.y[first:] < (1 - LOST_SHARE) * best[start]))
    lowest = own.level[-1] if lasts else own.level[start : stretch[1]].min()
    return Collapse(series, position, float(best[start]), float(lowest), lasts)


def _is_severe(collapse: Collapse, found: list[Collapse], names: list[str]) -> bool:
    """One class's score may fall as the others rise, so most scores of its kind must."""
    evaluates = is_evaluation(collapse.series.name)
    deep = evaluates or collapse.low < (1 - LOST_SHARE_IN_TRAINING) * collapse.best
    fallen = sum(is_evaluation(entry.series.name) == evaluates for entry in found)
    return collapse.lasts and deep and 2 * fallen >= sum(is_evaluation(name) == evaluates for name in names)


def _finding(logs: Logs, found: list[Collapse], names: list[str]) -> Finding:
    severe = [entry for entry in found if _is_severe(entry, found, names)]
    first = min(severe or found, key=lambda entry: entry.series.x[entry.position])
    series = first.series
    step = int(series.steps[first.position])
    return Finding(
        CAUSE.name,
        f"{series.name} collapses from {first.best:.4g} to {first.low:.4g} at {logs.moment(series, first.position)}",
        "error" if severe else "warning",
        step=step,
        subjects=subjects([series.name, *(entry.series.name for entry in found)]),
        notes=("it never recovers" if first.lasts else "it comes back later",),
        help=settle(*LIKELY, step=logs.as_step(step)),
    )


RULE = LogRule(CAUSE, TOPIC, check, priority=60)
