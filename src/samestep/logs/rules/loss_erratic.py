"""A loss that was calm begins to jump about."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep import causes
from samestep.findings import Finding
from samestep.logs import curves
from samestep.logs.aligned import Logs
from samestep.logs.rule import AFFECTED_TOO, NOT_LOGGED, LogRule
from samestep.logs.series import Metric, Series
from samestep.logs.settle import settle
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import subjects

CAUSE = causes.named("loss-erratic")
TOPIC = "the loss"
LIKELY = ("state-not-synced", "batch-statistics", "schedule-differs")
MIN_POINTS = 24  # a calm stretch and a wild one, each long enough to measure its noise
# Its noise is erratic beyond all three of these.
OVER_CALM = 6  # times the usual noise before it
LEVEL_SHARE = 0.1
RANGE_SHARE = 0.05  # of the curve's range, since near zero any noise is large beside the level
OVER_GOOD = 3  # times the noise of the good logs there
MIN_BINS = 8
CALM_FACTOR = 2  # the finding begins where its noise was last within this many times the usual


class Unrest(NamedTuple):
    series: Series  # its finite part
    position: int
    calm: float
    wild: float


def check(logs: Logs) -> Iterator[Result]:
    losses = logs.with_role("loss")
    if not losses:
        yield Skipped(TOPIC, NOT_LOGGED)
    departed = {entry.series.name for entry in logs.departures}
    found = []
    for loss in losses:
        if unrest := _unrest(loss):
            found += [] if loss.bad.name in departed else [unrest]
            yield Skipped(loss.bad.name, AFFECTED_TOO)
        elif loss.bad.finite.y.size >= MIN_POINTS:
            yield Passed(loss.bad.name)
    if losses and all(loss.bad.finite.y.size < MIN_POINTS for loss in losses):
        yield Skipped("whether the loss turns erratic", f"that takes {MIN_POINTS} values")
    if found:
        yield _finding(logs, found)


def _unrest(loss: Metric) -> Unrest | None:
    series = loss.bad.finite
    if series.y.size < MIN_POINTS:
        return None
    own = curves.trend(series)
    usual = np.array([np.quantile(own.noise[: index + 1], 1 / 4) for index in range(own.x.size)])
    floors = [OVER_CALM * usual, LEVEL_SHARE * np.abs(own.level), np.full(own.x.size, RANGE_SHARE * np.ptp(own.level))]
    goods = [finite for good in loss.goods if (finite := good.finite).y.size]
    floors += [OVER_GOOD * curves.trend(good).at("noise", own.x) for good in goods]
    stretch = curves.first_stretch(own.noise > np.max(floors, axis=0), MIN_BINS)
    if stretch is None or stretch[1] - stretch[0] < MIN_BINS:
        return None
    calm = usual[stretch[0]]
    start = np.flatnonzero(own.noise[: stretch[0]] <= CALM_FACTOR * calm)[-1] + 1
    return Unrest(series, int(own.starts[start]), float(calm), float(own.noise[slice(*stretch)].max()))


def _finding(logs: Logs, found: list[Unrest]) -> Finding:
    series, position, calm, wild = min(found, key=lambda entry: entry.series.x[entry.position])
    step = int(series.steps[position])
    return Finding(
        CAUSE.name,
        f"{series.name} turns erratic from about {logs.moment(series, position)}",
        "warning",
        step=step,
        subjects=subjects([series.name, *(entry.series.name for entry in found)]),
        notes=(f"its noise grows from {calm:.2g} to {wild:.2g}",),
        help=settle(*LIKELY, step=logs.as_step(step)),
    )


RULE = LogRule(CAUSE, TOPIC, check, priority=45)
