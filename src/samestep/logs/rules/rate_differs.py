"""The learning rate, or the pace of its schedule, differs by a constant factor."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep import causes
from samestep.findings import Finding, Severity
from samestep.logs.aligned import Logs
from samestep.logs.rule import AFFECTED_TOO, NO_GOOD_LOG, NOT_LOGGED, TOO_FEW_VALUES, LogRule
from samestep.logs.series import Metric, Series
from samestep.logs.settle import settle
from samestep.outcomes import Passed, Result, Skipped

CAUSE = causes.named("rate-differs")
TOPIC = "the learning rate"
CLOSE = 0.05  # logs round their rates
NEAR_ZERO_SHARE = 0.05  # of the highest rate. Below it, a ratio says little
NEARLY_ALL, MOST = 0.9, 0.7  # shares of the values that agree on a factor. MOST will do if no pace fits either
PACES = (2, 3, 4, 6, 8, 16, 32, 64)  # usual numbers of devices
MIN_PACE_POINTS = 5
MIN_PACE_RANGE = 0.3  # of the highest rate: a flat schedule fits every pace
BATCH_TOLERANCE = 0.1  # the global batch is only estimated, from the steps in an epoch
MAX_POINTS = 2000  # more would only cost time


class Pace(NamedTuple):
    speed: float  # how much faster the schedule runs
    factor: float  # on the rate itself


def check(logs: Logs) -> Iterator[Result]:
    results = [(rate.bad.name, _judge(logs, rate)) for rate in logs.with_role("rate")]
    if not results:
        yield Skipped(TOPIC, NOT_LOGGED)
    reported = False
    for name, result in results:
        if not isinstance(result, Finding):
            yield result
        elif reported:
            yield Skipped(name, AFFECTED_TOO)
        else:
            reported = True
            yield result


def _judge(logs: Logs, rate: Metric) -> Result:
    bad = rate.bad.finite
    bad = bad.where(slice(None, None, 1 + bad.x.size // MAX_POINTS))
    goods = [finite for good in rate.goods if (finite := good.finite).x.size]
    if not goods:
        return Skipped(bad.name, NO_GOOD_LOG)
    by_log = [_ratios(bad, good) for good in goods]
    if any(ratios.size and _share_near(ratios, 1) >= NEARLY_ALL for ratios in by_log):
        return Passed(bad.name)
    if not all(ratios.size for ratios in by_log):
        return Skipped(bad.name, TOO_FEW_VALUES)
    difference = _difference(logs, bad, goods[0])
    if difference is None:
        return Passed(bad.name)
    return _finding(logs, bad, goods[0], *difference)


def _ratios(bad: Series, good: Series, speed: float = 1, origin: float = 0) -> np.ndarray:
    """The bad log's rate over the good one's, where the latter is not close to zero."""
    x = origin + (bad.x - origin) * speed
    expected = np.interp(x, good.x, good.y, math.nan, math.nan)
    keep = expected > NEAR_ZERO_SHARE * good.y.max()
    return bad.y[keep] / expected[keep]


def _share_near(ratios: np.ndarray, value: float) -> float:
    return float(np.mean(np.abs(ratios / value - 1) < CLOSE))


def _constant(ratios: np.ndarray, share: float) -> float | None:
    if ratios.size < 2:
        return None
    middle = float(np.median(ratios))
    return middle if middle > 0 and _share_near(ratios, middle) >= share else None


def _pace(bad: Series, good: Series) -> Pace | None:
    for speed in [*PACES, *(1 / pace for pace in PACES)]:
        for origin in (0, -1):  # epochs that count from zero are logged at their end
            ratios = _ratios(bad, good, speed, origin)
            used = bad.y[(bad.x - origin) * speed + origin <= good.x[-1]]
            varies = ratios.size >= MIN_PACE_POINTS and np.ptp(used) > MIN_PACE_RANGE * used.max()
            if varies and (factor := _constant(ratios, NEARLY_ALL)):
                return Pace(speed, factor)
    return None


def _difference(logs: Logs, bad: Series, good: Series) -> tuple[str, Severity] | None:
    """How the rates differ, unless they mostly agree."""
    ratios = _ratios(bad, good)
    factor = _constant(ratios, NEARLY_ALL)
    if factor is None and (pace := _pace(bad, good)):
        message = f"the schedule of {bad.name} runs {pace.speed:.3g} times as fast as the good run's, by {logs.axis}"
        if abs(pace.factor - 1) > CLOSE:
            message += f", and is {pace.factor:.3g} times as high"
        return message, "error"
    factor = factor or _constant(ratios, MOST)
    if factor is None:
        return f"{bad.name} follows another schedule than the good run's", "warning"
    if abs(factor - 1) < CLOSE:
        return None
    message = f"{bad.name} is {factor:.3g} times the good run's"
    growth = _batch_growth(logs)
    if growth and any(math.isclose(factor, scaling, rel_tol=BATCH_TOLERANCE) for scaling in (growth, growth**0.5)):
        return f"{message}, in line with a global batch {growth:.3g} times as large", "warning"
    return message, "error"


def _batch_growth(logs: Logs) -> float | None:
    if logs.good[0].samples_per_step and logs.bad.samples_per_step:
        return logs.bad.samples_per_step / logs.good[0].samples_per_step
    good, bad = logs.good[0].steps_per_epoch, logs.bad.steps_per_epoch
    return good / bad if good and bad else None


def _finding(logs: Logs, bad: Series, good: Series, message: str, severity: Severity) -> Finding:
    differs = ~np.isclose(bad.y, np.interp(bad.x, good.x, good.y), rtol=CLOSE, atol=0)
    notes = []
    there, here = logs.good[0].steps_per_epoch, logs.bad.steps_per_epoch
    if there and here:
        notes.append(f"an epoch has {there:.4g} steps in the good run and {here:.4g} here")
    return Finding(
        CAUSE.name,
        message,
        severity,
        step=int(bad.steps[np.argmax(differs)]),
        subjects=(bad.name,),
        notes=tuple(notes),
        help=settle("schedule-differs", "a scaling that was meant"),
    )


RULE = LogRule(CAUSE, TOPIC, check, priority=10)
