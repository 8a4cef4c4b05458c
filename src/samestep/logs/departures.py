"""Finds where a metric turns worse than the good logs' noise allows or, with no good log, than its own past."""

import re
from dataclasses import dataclass

import numpy as np

from samestep.logs import curves
from samestep.logs.curves import HUGE, TINY, Trend
from samestep.logs.names import Role, identity, is_evaluation, role
from samestep.logs.series import Metric, Series

WATCHED_ROLES: tuple[Role, ...] = ("loss", "score", "norm")
MIN_POINTS = 4  # to compare with a good log
MIN_POINTS_ALONE = 2 * MIN_POINTS  # one log has to supply both the past and the departure from it
START_PARTS = 20  # the first of this many parts of a series shows where it began
BLOW_UP = 20  # a loss that grows this many times has exploded
MARGIN_IN_NOISE = 8  # for an onset, a margin counts as at most this many standard deviations

# What another seed may do.
LAG = 1.35  # get somewhere this much later
SIGMAS = 4  # stray by this many standard errors
PROGRESS_SHARE = 0.25  # end this much of the good log's progress behind; half of that with several good logs
LEVEL_SHARE = 0.03  # and on top of that, differ by this much of the level
NORM_FACTOR = 10  # the batch size alone changes a gradient's norm
MAX_NOISE_FACTOR = 2  # the bad log's own noise widens the margin only so far: being erratic is a way of being bad
PROGRESS_QUANTILE = 0.9  # progress counts from here, so that a steep start does not widen the margin
MIN_BINS_BEYOND, BEYOND_PARTS = 3, 12  # a departure spans this many bins, and one of this many parts of the log
LASTING_SHARE = 0.4  # beyond the margin for this much of the log, it is an error even if it comes back

# Against a loss's own past.
LAST_POINTS = 3  # their median is where the loss ends, since the smoothed level lags behind a late rise
OVER_FIRST_LOSS = 3  # an exploded term ends this far above where the largest loss began, unless NaN cuts it short
MIN_WEIGHT = 0.01  # that a term is taken to have in a total
MIN_GAIN_SIGMAS = 8  # a loss can only fall back if it had clearly improved
FALL_BACK_SHARE = 0.7  # of that gain, which it then loses
FALL_BACK_FACTOR = 1.5  # and the level at which it has lost that much is this far above its best
CALM_SHARE = 0.5  # a loss within this much of its best has not left yet
CALM_BINS_BACK = 8  # the noise is read this far back, where the rise does not inflate it as much


@dataclass(frozen=True)
class Departure:
    series: Series  # its finite part
    index: int
    expected: float  # there
    worst: float
    blew_up: bool
    lasts: bool  # until the end, or for much of the log

    @property
    def x(self) -> float:
        return float(self.series.x[self.index])

    @property
    def step(self) -> int:
        return int(self.series.steps[self.index])

    @property
    def is_exploded_loss(self) -> bool:
        return self.blew_up and role(self.series.name) == "loss"


def comparable(metric: Metric) -> Metric | None:
    """The finite part of a metric that the good logs cover, if there is enough of it."""
    goods = [finite for good in metric.goods if (finite := good.finite).x.size >= MIN_POINTS]
    if not goods:
        return None
    start = min(good.x[0] for good in goods)
    end = max(good.x[-1] for good in goods)
    bad = metric.bad.finite
    bad = bad.where((bad.x >= start) & (bad.x <= end))
    return Metric(bad, goods) if bad.x.size >= MIN_POINTS else None


def find_departures(metrics: list[Metric]) -> list[Departure]:
    """Earliest first. At one point a loss leads, and then the one that grows most."""
    losses = [bad.finite.y for bad, _ in metrics if role(bad.name) == "loss"]
    first_loss = max((float(np.abs(_start(loss)).max()) for loss in losses if loss.size), default=0)
    if any(_is_an_improving_total(bad) for bad, _ in metrics):
        first_loss /= MIN_WEIGHT
    found = [departure for metric in metrics if (departure := _departure(metric, first_loss))]
    return sorted(found, key=lambda entry: (entry.x, role(entry.series.name) != "loss", -_growth(entry)))


def _is_an_improving_total(series: Series) -> bool:
    """While the total falls, a term that outgrows it has a small weight in it."""
    if not re.fullmatch(r"(train(ing)? )?(total )?loss", identity(series.name)) or not series.ends_finite:
        return False
    return bool(series.y[-LAST_POINTS:].max() < np.median(_start(series.y)))


def _start(values: np.ndarray) -> np.ndarray:
    return values[: 1 + values.size // START_PARTS]


def _growth(departure: Departure) -> float:
    return abs(departure.worst) / (abs(departure.expected) or 1)


def _departure(metric: Metric, first_loss: float) -> Departure | None:
    """Where the good logs end, or have no such column, a loss is held against its own past."""
    shared = comparable(metric)
    if shared and (departure := _from_good_logs(*shared)):
        return departure
    if role(metric.bad.name) != "loss":
        return None
    if shared is None:
        return _from_itself(metric.bad, first_loss)
    if shared.bad.x.size == metric.bad.finite.x.size:
        return None
    departure = _from_itself(metric.bad, first_loss)
    return departure if departure and departure.x > shared.bad.x[-1] else None


def _from_good_logs(bad: Series, goods: list[Series]) -> Departure | None:
    sign = -1 if role(bad.name) == "score" else 1  # times this, higher is worse
    own = curves.trend(bad)
    others = [curves.trend(good) for good in goods]
    levels = np.array([sign * other.at("level", own.x) for other in others])
    ceiling = np.max([_worst_nearby(other, sign, own.x) for other in others], axis=0)
    margin = _seed_margin(own, others, sign) + LEVEL_SHARE * np.abs(ceiling) + np.ptp(levels, axis=0)
    if role(bad.name) == "norm":
        margin += (NORM_FACTOR - 1) * np.abs(ceiling)
    beyond = sign * own.level > ceiling + margin
    stretch = curves.first_stretch(beyond, max(MIN_BINS_BEYOND, own.x.size // BEYOND_PARTS))
    if stretch is None:
        return None
    seen = bad.where(own.through_start_of(stretch[0] + 1))
    expected = np.interp(seen.x, own.x, levels.mean(0))
    noise = np.maximum(others[0].at("noise", seen.x), np.interp(seen.x, own.x, margin) / MARGIN_IN_NOISE)
    gap = sign * np.clip(seen.y, -HUGE, HUGE) - expected
    index = curves.ramp_start(gap, curves.onset(gap / np.maximum(noise, TINY)))
    worst = sign * float((sign * bad.y[index:]).max())
    blew_up = sign > 0 and own.level[stretch[0] :].max() > BLOW_UP * np.abs(ceiling).max()
    lasts = beyond[-1] or beyond.mean() > LASTING_SHARE
    return Departure(bad, index, sign * float(expected[index]), worst, bool(blew_up), bool(lasts))


def _seed_margin(own: Trend, others: list[Trend], sign: int) -> np.ndarray:
    """How much worse another seed may be: by noise, or by making less progress."""
    good_errors = [other.at("standard_error", own.x) for other in others]
    own_error = np.minimum(own.standard_error, MAX_NOISE_FACTOR * good_errors[0])
    error = np.hypot(np.mean(good_errors, axis=0), own_error)
    levels = [sign * other.level for other in others]
    progress = np.mean([np.quantile(level, PROGRESS_QUANTILE) - level.min() for level in levels])
    return np.maximum(SIGMAS * error, PROGRESS_SHARE * progress / min(2, len(others)))


def _worst_nearby(good: Trend, sign: int, x: np.ndarray) -> np.ndarray:
    elapsed = x - good.x[0]
    starts = np.maximum(np.searchsorted(good.x, good.x[0] + elapsed / LAG, "right") - 1, 0)
    ends = np.searchsorted(good.x, good.x[0] + elapsed * LAG) + 1
    return np.array([(sign * good.level[start : max(end, start + 1)]).max() for start, end in zip(starts, ends)])


def _from_itself(series: Series, first_loss: float) -> Departure | None:
    """A term may grow from nothing as a model learns, so it must end above where the largest loss began."""
    bad = series.finite
    if bad.x.size < MIN_POINTS_ALONE:
        return None
    own = curves.trend(bad)
    end = float(max(own.level[-1], np.median(bad.y[-LAST_POINTS:])))
    floor = OVER_FIRST_LOSS * first_loss if series.ends_finite else first_loss
    blew_up = bool(end > BLOW_UP * abs(own.level.min()) and end > floor)
    # An evaluation's loss rises again whenever a model overfits.
    fell_back = not is_evaluation(bad.name) and _fell_back(own, end)
    if not (blew_up or fell_back):
        return None
    index, expected = _leaves_its_best(bad, own)
    return Departure(bad, index, expected, float(bad.y[index:].max()), blew_up, lasts=blew_up)


def _fell_back(own: Trend, end: float) -> bool:
    top = int(_start(own.level).argmax())
    best = own.level[top:].min()
    gain = own.level[top] - best
    if gain <= MIN_GAIN_SIGMAS * own.standard_error.max():
        return False
    return bool(end > best + FALL_BACK_SHARE * gain > FALL_BACK_FACTOR * best)


def _leaves_its_best(bad: Series, own: Trend) -> tuple[int, float]:
    """Where the loss last leaves its best level so far, and what was expected there."""
    best = np.minimum.accumulate(own.level)
    margin = np.maximum(2 * SIGMAS * np.minimum.accumulate(own.noise), CALM_SHARE * np.abs(best))
    last_calm = np.flatnonzero(own.level <= best + margin)[-1]
    seen = bad.where(own.through_start_of(last_calm + 2))
    level = own.level.copy()
    level[last_calm:] = own.level[max(last_calm - 1, 0)]
    expected = np.interp(seen.x, own.x, level)
    noise = max(own.noise[max(last_calm - CALM_BINS_BACK, 0)], margin[last_calm] / MARGIN_IN_NOISE, TINY)
    index = curves.onset((np.clip(seen.y, -HUGE, HUGE) - expected) / noise)
    return index, float(expected[index])
