"""Where a curve's points fall on a page or a screen."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

MAX_SERIES = 9  # the page has eight colours, and a dashed line for the reference
NUM_TICKS = 4  # at least, on an axis, and at most twice as many
MAX_COLUMNS = 60  # that show values on hover
LOG_SCALE_RANGE = 100  # on a linear scale, a wider range would flatten the low values


class _Points(TypedDict):
    x: list[float]
    axis: str
    series: dict[str, list[float | None]]  # by name, a value for each x


class Curve(_Points, total=False):
    """An entry of a report's figures["curves"]."""

    marks: list[float]  # where findings begin
    tolerance: float  # drawn as a level line


@dataclass(frozen=True)
class Line:
    name: str
    label: str
    points: list[tuple[float, float]]  # from 0 to 1, across and up


class Tick(NamedTuple):
    place: float  # from 0 to 1
    label: str


class Column(NamedTuple):
    """The stretch of a plot that is nearest to one x, and the values there."""

    left: float
    right: float
    place: float
    rows: list[str]


@dataclass(frozen=True)
class Plot:
    title: str
    axis: str
    x: tuple[str, str]
    y: tuple[str, str]
    lines: list[Line]
    marks: list[Tick]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    columns: list[Column]
    tolerance: float | None  # up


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

    def y_values(self) -> list[float]:
        if not self.logarithmic:
            return _round_values(self.low, self.high)
        powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
        return [10.0**power for power in powers[:: 1 + len(powers) // (2 * NUM_TICKS)]]

    def _scaled(self, y: float) -> float:
        return math.log(y) if self.logarithmic else y / 2  # halved, so that the widest range does not overflow


def plot(title: str, curve: Curve) -> Plot:
    series = list(curve["series"].items())
    if len(series) > MAX_SERIES:
        series = [*series[: MAX_SERIES - 1], series[-1]]
    xs = curve["x"]
    values = [value for _, ys in series for value in ys if value is not None and math.isfinite(value)]
    values += [curve["tolerance"]] if "tolerance" in curve else []
    frame = _Frame(xs[0], xs[-1], min(values, default=0), max(values, default=0))
    return Plot(
        f"{title} (log scale)" if frame.logarithmic else title,
        curve["axis"],
        (f"{frame.left:.6g}", f"{frame.right:.6g}"),
        (f"{frame.low:.3g}", f"{frame.high:.3g}"),
        [_line(name, xs, ys, frame) for name, ys in series],
        [Tick(frame.across(x), f"{x:.6g}") for x in curve.get("marks", ())],
        [Tick(frame.across(x), f"{x:.6g}") for x in _round_values(frame.left, frame.right) if _is_on(xs, x)],
        [Tick(frame.up(y), f"{y:.4g}") for y in frame.y_values()],
        _columns(curve["axis"], xs, series, frame),
        frame.up(curve["tolerance"]) if "tolerance" in curve else None,
    )


def _is_on(xs: list[float], x: float) -> bool:
    """There is no step 2.5."""
    return x % 1 == 0 or any(other % 1 for other in xs)


def _round_values(low: float, high: float) -> list[float]:
    widest = high / NUM_TICKS - low / NUM_TICKS
    if widest <= 1e-9 * max(abs(low), abs(high), 1e-290):
        return [low]
    power = 10.0 ** math.floor(math.log10(widest))
    gap = max(factor * power for factor in (1, 2, 5) if factor * power <= widest * (1 + 1e-9))
    gap *= 2 if high / gap - low / gap > 1.5 * NUM_TICKS else 1
    return [count * gap for count in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _columns(axis: str, xs: list[float], series: list[tuple[str, list[float | None]]], frame: _Frame) -> list[Column]:
    shown = range(0, len(xs), math.ceil(len(xs) / MAX_COLUMNS))
    places = [frame.across(xs[index]) for index in shown]
    edges = [0, *((left + right) / 2 for left, right in itertools.pairwise(places)), 1]
    return [
        Column(
            left,
            right,
            place,
            [f"{axis} {xs[index]:.6g}", *(f"{name}: {ys[index]:.5g}" for name, ys in series if ys[index] is not None)],
        )
        for index, place, left, right in zip(shown, places, edges, edges[1:])
    ]


def _line(name: str, xs: list[float], ys: list[float | None], frame: _Frame) -> Line:
    known = [(x, y) for x, y in zip(xs, ys) if y is not None]
    broken = [x for x, y in known if not math.isfinite(y)]
    label = f"{name} (not finite at {broken[0]:g})" if broken else name
    return Line(name, label, [(frame.across(x), frame.up(y)) for x, y in known if math.isfinite(y)])
