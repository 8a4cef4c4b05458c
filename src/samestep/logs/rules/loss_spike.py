"""A loss jumps far above its neighbours, and comes back."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from samestep import causes
from samestep.findings import Finding
from samestep.logs import curves
from samestep.logs.aligned import Logs
from samestep.logs.rule import AFFECTED_TOO, ENDS_NON_FINITE, NOT_LOGGED, LogRule
from samestep.logs.series import Metric, Series
from samestep.logs.settle import settle
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import subjects

CAUSE = causes.named("loss-spike")
TOPIC = "the loss"
LIKELY = ("clip-before-sync", "loss-weighting", "collective-corrupt")
MIN_POINTS = 10  # to measure the noise by
# A spike rises above the curve around it by all three of these.
SIGMAS = 10
LEVEL_SHARE = 0.5
RANGE_SHARE = 0.25  # of the curve's range: near zero, a loss can double from one batch to the next and mean nothing
RANGE_QUANTILE = 0.95  # the top of that range, which leaves out a steep start
MIN_HALF_WINDOW, WINDOW_PARTS = 3, 20  # the curve around it is a median this many bins, or parts, to each side
MAX_GAP = 2  # high values this close together are one spike
OVER_USUAL = 2  # one device has spikes too, so it must rise this many times as far as any in a good log
SEVERE = 3  # this many times the good logs' highest value is an error
MAX_LISTED = 5


@dataclass(frozen=True)
class Spikes:
    series: Series  # its finite part
    starts: np.ndarray
    rises: np.ndarray
    levels: np.ndarray  # that each rises from

    @property
    def peaks(self) -> np.ndarray:
        return self.levels + self.rises

    def where(self, keep: np.ndarray) -> "Spikes":
        return Spikes(self.series, self.starts[keep], self.rises[keep], self.levels[keep])


def check(logs: Logs) -> Iterator[Result]:
    losses = logs.with_role("loss")
    if not losses:
        yield Skipped(TOPIC, NOT_LOGGED)
    found = []
    severe = False
    for loss in losses:
        name = loss.bad.name
        if not loss.bad.ends_finite:
            yield Skipped(name, ENDS_NON_FINITE)
        elif loss.bad.finite.y.size < MIN_POINTS:
            yield Skipped(name, "too few values to look for spikes")
        elif (spikes := _unusual_spikes(loss)).starts.size:
            found.append(spikes)
            severe = severe or _is_severe(spikes, loss.goods)
            yield Skipped(name, AFFECTED_TOO)
        else:
            yield Passed(name)
    if found:
        yield _finding(logs, found, severe)


def _spikes(series: Series) -> Spikes:
    none = Spikes(series, np.zeros(0, int), np.zeros(0), np.zeros(0))
    if series.y.size < MIN_POINTS:
        return none
    own = curves.trend(series)
    half = max(MIN_HALF_WINDOW, own.x.size // WINDOW_PARTS)
    level = curves.rolling_median(own.level, half)
    level[:half] = np.maximum(level[:half], np.maximum(own.level[:half], series.y[0]))  # a steep start is no spike
    level = np.interp(series.x, own.x, level)
    rise = np.minimum(series.y, curves.HUGE) - level
    curve_range = np.quantile(own.level, RANGE_QUANTILE) - own.level.min()
    floor = np.maximum(LEVEL_SHARE * np.abs(level), RANGE_SHARE * curve_range)
    high = np.flatnonzero(rise > np.maximum(SIGMAS * own.at("noise", series.x), floor))
    high = high[high < series.y.size - 1]  # the last value has not come back
    if not high.size:
        return none
    firsts = np.flatnonzero(np.diff(high, prepend=-np.inf) > MAX_GAP)
    return Spikes(series, high[firsts], np.maximum.reduceat(rise[high], firsts), level[high[firsts]])


def _unusual_spikes(loss: Metric) -> Spikes:
    spikes = _spikes(loss.bad.finite)
    usual = max((_spikes(good.finite).rises.max(initial=0) for good in loss.goods), default=0)
    came_back = loss.bad.y[-1] < spikes.levels + spikes.rises / 2
    return spikes.where((spikes.rises > OVER_USUAL * usual) & came_back)


def _is_severe(spikes: Spikes, goods: list[Series]) -> bool:
    if not goods:
        return False
    highest = max(np.abs(good.finite.y).max(initial=0) for good in goods)
    return bool(spikes.peaks.max() > SEVERE * highest)


def _finding(logs: Logs, found: list[Spikes], severe: bool) -> Finding:
    first = min(found, key=lambda spikes: spikes.series.x[spikes.starts[0]])
    series = first.series
    index, *later = first.starts
    step = int(series.steps[index])
    notes = []
    if later:
        steps = [f"{series.steps[start]:.10g}" for start in later[:MAX_LISTED]]
        if len(later) > MAX_LISTED:
            steps.append("...")
        notes.append(f"{len(later)} more, at {logs.bad.unit} {', '.join(steps)}")
    return Finding(
        CAUSE.name,
        f"{series.name} spikes from {first.levels[0]:.4g} to {first.peaks[0]:.4g} at {logs.moment(series, index)}",
        "error" if severe else "warning",
        step=step,
        subjects=subjects([series.name, *(spikes.series.name for spikes in found)]),
        notes=tuple(notes),
        help=settle(*LIKELY, step=logs.as_step(step)),
    )


RULE = LogRule(CAUSE, TOPIC, check, priority=40)
