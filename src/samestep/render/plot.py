"""Where a curve's points fall on a page or a screen."""

import math
from dataclasses import dataclass
from typing import TypedDict

MAX_SERIES = 9  # the page has eight colours, and a dashed line for the reference
LOG_SCALE_RANGE = 100  # on a linear scale, a wider range would flatten the low values


class _Points(TypedDict):
    x: list[float]
    axis: str
    series: dict[str, list[float | None]]  # by name, a value for each x


class Curve(_Points, total=False):
    """An entry of a report's figures["curves"]."""

    marks: list[float]  # where findings begin


@dataclass(frozen=True)
class Line:
    name: str
    label: str
    points: list[tuple[float, float]]  # from 0 to 1, across and up


@dataclass(frozen=True)
class Plot:
    title: str
    axis: str
    x: tuple[str, str]
    y: tuple[str, str]
    lines: list[Line]
    marks: list[float]  # across


@dataclass(frozen=True)
class _Frame:
    """The ranges that a plot spans."""

    left: float
    right: float
    low: float
    high: float

    @property
    def logarithmic(self) -> bool:
        return self.low > 0 and self.high > LOG_SCALE_RANGE * self.low

    def across(self, x: float) -> float:
        width = (self.right - self.left) or 1
        return min(1, max(0, (x - self.left) / width))

    def up(self, y: float) -> float:
        height = (self._scaled(self.high) - self._scaled(self.low)) or 1
        return (self._scaled(y) - self._scaled(self.low)) / height

    def _scaled(self, y: float) -> float:
        return math.log(y) if self.logarithmic else y / 2  # halved, so that the widest range does not overflow


def plot(title: str, curve: Curve) -> Plot:
    series = list(curve["series"].items())
    if len(series) > MAX_SERIES:
        series = [*series[: MAX_SERIES - 1], series[-1]]
    xs = curve["x"]
    values = [value for _, ys in series for value in ys if value is not None and math.isfinite(value)]
    frame = _Frame(xs[0], xs[-1], min(values, default=0), max(values, default=0))
    return Plot(
        f"{title} (log scale)" if frame.logarithmic else title,
        curve["axis"],
        (f"{frame.left:.6g}", f"{frame.right:.6g}"),
        (f"{frame.low:.3g}", f"{frame.high:.3g}"),
        [_line(name, xs, ys, frame) for name, ys in series],
        [frame.across(x) for x in curve.get("marks", ())],
    )


def _line(name: str, xs: list[float], ys: list[float | None], frame: _Frame) -> Line:
    known = [(x, y) for x, y in zip(xs, ys) if y is not None]
    broken = [x for x, y in known if not math.isfinite(y)]
    label = f"{name} (not finite at {broken[0]:g})" if broken else name
    return Line(name, label, [(frame.across(x), frame.up(y)) for x, y in known if math.isfinite(y)])
