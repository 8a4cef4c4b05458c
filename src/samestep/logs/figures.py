"""The curves that a comparison's report shows."""

from collections.abc import Collection, Sequence

import numpy as np

from samestep.findings import Finding
from samestep.logs.aligned import Logs
from samestep.logs.departures import WATCHED_ROLES
from samestep.logs.names import identity, role
from samestep.logs.series import Series
from samestep.render.plot import Curve

# These keep a report small, however long and wide the logs are.
MAX_CURVES = 6
MAX_POINTS = 240


def curves(logs: Logs, findings: Sequence[Finding], compared: Collection[str]) -> dict[str, Curve]:
    """By column, those in trouble first."""
    names = [name for finding in findings for name in finding.subjects]
    names += [bad.name for bad, _ in logs.with_role(*WATCHED_ROLES) if not bad.ends_finite]
    names += sorted(compared, key=role)
    return {name: _curve(logs, name, findings) for name in list(dict.fromkeys(names))[:MAX_CURVES]}


def _curve(logs: Logs, name: str, findings: Sequence[Finding]) -> Curve:
    key = identity(name)
    bad = logs.bad.series[key]
    lines = {f"{log.name} (good)": log.series[key] for log in logs.good if key in log.series}
    lines[logs.bad.name] = bad
    x = np.unique(np.concatenate([series.x[:: 1 + series.x.size // MAX_POINTS] for series in lines.values()]))
    x = x[:: 1 + x.size // (MAX_POINTS + 1)]
    return Curve(
        x=x.tolist(),
        axis=logs.axis,
        series={label: _thinned(line, x) for label, line in lines.items()},
        marks=[_place(bad, finding.step or 0) for finding in findings if name in finding.subjects[:1]],
    )


def _place(series: Series, step: int) -> float:
    """Where a step lies on the axis."""
    index = int(np.searchsorted(series.steps, step))
    return float(series.x[min(index, series.x.size - 1)])


def _thinned(series: Series, x: np.ndarray) -> list[float | None]:
    """The worst value from each point up to the next, so that a spike or a NaN survives."""
    starts = np.searchsorted(series.x, x)
    filled = np.flatnonzero(starts < np.append(starts[1:], series.x.size))
    worst = np.minimum if role(series.name) == "score" else np.maximum
    values = dict(zip(filled.tolist(), worst.reduceat(series.y, starts[filled]).tolist()))
    return [values.get(index) for index in range(x.size)]
