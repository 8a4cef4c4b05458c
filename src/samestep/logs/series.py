"""A log's columns, once they are on an axis."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


@dataclass(frozen=True)
class Series:
    """One column along the axis. `steps` are the log's own, or its epochs if it has none."""

    name: str
    x: np.ndarray
    y: np.ndarray
    steps: np.ndarray

    def where(self, keep: np.ndarray | slice) -> "Series":
        return Series(self.name, self.x[keep], self.y[keep], self.steps[keep])

    @property
    def finite(self) -> "Series":
        return self.where(np.isfinite(self.y))

    @property
    def ends_finite(self) -> bool:
        return bool(np.isfinite(self.y[-1]))


class Metric(NamedTuple):
    """A column of the bad log, and that column of each good log that has it."""

    bad: Series
    goods: list[Series]


@dataclass(frozen=True)
class Log:
    name: str
    series: dict[str, Series]  # by identity. A column that each rank writes is here as their mean
    by_rank: dict[str, dict[int, Series]]
    unit: str  # of `steps`
    steps_per_epoch: float | None
    last_step: float  # that any line names
    samples_per_step: float | None  # as the user gave it
    is_excerpt: bool  # a few pasted lines

    @property
    def columns(self) -> list[str]:
        return [series.name for series in self.series.values()]

    @property
    def end(self) -> float:
        """How far along the axis it reaches."""
        return max(float(series.x[-1]) for series in self.series.values())
