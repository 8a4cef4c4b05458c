"""The gradient's norm rises far above its own past."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from samestep import causes
from samestep.findings import Finding
from samestep.logs import curves
from samestep.logs.aligned import Logs
from samestep.logs.departures import MIN_POINTS, MIN_POINTS_ALONE, comparable
from samestep.logs.names import identity
from samestep.logs.rule import AFFECTED_TOO, NOT_LOGGED, TOO_FEW_VALUES, LogRule
from samestep.logs.rules import gradient_outlier
from samestep.logs.series import Metric, Series
from samestep.logs.settle import settle
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import subjects

CAUSE = causes.named("gradient-explodes")
TOPIC = "the gradient's norm"
LIKELY = ("stale-gradient", "loss-weighting", "collective-corrupt")
OF_SOMETHING_ELSE = re.compile(r"\b(weights?|params?|parameters?|[wp]norm|embed\w*|act\w*|logits?|features?)\b")
WARNING_RATIO = 100  # to its usual level so far
ERROR_RATIO = 1000
OVER_GOOD = 10  # times the good logs' highest value
OVER_START = 10  # times its first values: as a loss nears zero the norm does too, and then one hard batch stands out
CALM_RATIO = 3  # the finding begins where it was last this close to its usual level
LAST_POINTS = 3


class Explosion(NamedTuple):
    series: Series  # its finite part
    position: int
    usual: float
    lasts: bool


def check(logs: Logs) -> Iterator[Result]:
    norms = [norm for norm in logs.with_role("norm") if _is_of_gradients(norm.bad.name)]
    if not norms:
        yield Skipped(TOPIC, NOT_LOGGED)
    reported = {entry.series.name for entry in logs.departures}
    reported.update(name for finding in gradient_outlier.RULE.judge(logs).findings for name in finding.subjects)
    found = []
    for norm in norms:
        name = norm.bad.name
        if norm.bad.finite.y.size < MIN_POINTS_ALONE and not comparable(norm):
            yield Skipped(name, TOO_FEW_VALUES)
        elif explosion := _explosion(norm):
            yield Skipped(name, AFFECTED_TOO)
            found += [] if name in reported else [explosion]
        else:
            yield Passed(name)
    if found:
        yield _finding(logs, found)


def _is_of_gradients(name: str) -> bool:
    return "grad" in identity(name) or not OF_SOMETHING_ELSE.search(identity(name))


def _explosion(norm: Metric) -> Explosion | None:
    series = norm.bad.finite
    if series.y.size < MIN_POINTS_ALONE:
        return None
    own = curves.trend(series)
    by_bin = [np.median(own.level[: max(index, MIN_POINTS)]) for index in range(own.x.size)]
    usual = np.repeat(by_bin, np.diff(own.starts, append=series.y.size))
    highest_good = max((good.finite.y.max(initial=0) for good in norm.goods), default=0)
    floor = max(OVER_GOOD * highest_good, OVER_START * np.median(series.y[:MIN_POINTS]))
    high = (series.y > np.maximum(WARNING_RATIO * usual, floor)) & (usual > 0)
    high[:MIN_POINTS] = False
    if not high.any():
        return None
    first = int(high.argmax())
    calm = np.flatnonzero(series.y[:first] <= CALM_RATIO * usual[first])
    lasts = series.y[-LAST_POINTS:].min() > ERROR_RATIO * usual[first]
    return Explosion(series, int(calm[-1]) + 1 if calm.size else first, float(usual[first]), bool(lasts))


def _finding(logs: Logs, found: list[Explosion]) -> Finding:
    series, position, usual, lasts = min(found, key=lambda entry: (not entry.lasts, entry.series.x[entry.position]))
    step = int(series.steps[position])
    peak = series.y[position:].max()
    return Finding(
        CAUSE.name,
        f"{series.name} rises to {peak / usual:.4g} times its usual level, from {logs.moment(series, position)}",
        "error" if lasts else "warning",
        step=step,
        subjects=subjects([series.name, *(entry.series.name for entry in found)]),
        notes=(f"it was near {usual:.4g}, reaches {peak:.4g}, and ends at {series.y[-1]:.4g}",),
        help=settle(*LIKELY, step=logs.as_step(step)),
    )


RULE = LogRule(CAUSE, TOPIC, check, priority=35)
