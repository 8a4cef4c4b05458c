"""The level and the noise of a curve, and the point at which it changes. Cost does not grow with the log."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from samestep.logs.series import Series

MAX_BINS = 400
HUGE = 1e150  # beyond this, sums and squares overflow
TINY = 1e-30  # stands in for a divisor of zero
SIGMA_PER_MAD = 1.4826  # for normal noise, the standard deviation over the median absolute deviation
MEDIAN_ERROR = 1.25  # for normal noise, the standard error of a median over that of a mean
BEND_VARIANCE = 1.5  # a value less the mean of its two neighbours has this many times the variance of one value
# The level is a median over a window that reaches this share of the bins to each side, within these bounds.
LEVEL_WINDOW_PARTS, MAX_LEVEL_HALF, MIN_BINS_TO_SMOOTH = 30, 7, 12
# The noise is a median over a wider window, since a spread takes more values to measure than a level.
NOISE_WINDOW_PARTS, MIN_NOISE_HALF = 10, 8
MAX_SURPRISE = 6  # in standard deviations, so that one wild value cannot decide an onset
END_PARTS = 50  # the last of this many parts of a series shows how high it ends
RAMP_REACH = 4  # a ramp's foot is sought this many times as far before an onset as the values go on after it
MIN_ALLOWANCE = 0.25  # in standard deviations, so that noise alone does not add up to an onset


def rolling_median(values: np.ndarray, half: int) -> np.ndarray:
    half = min(half, values.size - 1)
    return np.median(sliding_window_view(np.pad(values, half, "reflect"), 2 * half + 1), axis=1)


@dataclass(frozen=True)
class Trend:
    """A finite series in at most MAX_BINS bins."""

    x: np.ndarray
    starts: np.ndarray  # of each bin, in the series
    level: np.ndarray
    standard_error: np.ndarray  # of `level`
    noise: np.ndarray  # the standard deviation of one logged value

    def at(self, part: Literal["level", "standard_error", "noise"], x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.x, getattr(self, part))

    def through_start_of(self, index: int) -> slice:
        """The series up to the first value of this bin, or of the last bin if there are fewer."""
        return slice(int(self.starts[min(index, self.x.size - 1)]) + 1)


def trend(series: Series) -> Trend:
    starts = np.unique(np.linspace(0, series.y.size, MAX_BINS, endpoint=False).astype(int))
    counts = np.diff(np.append(starts, series.y.size))
    x = np.add.reduceat(series.x, starts) / counts
    means = np.add.reduceat(np.clip(series.y, -HUGE, HUGE), starts) / counts
    half = 0
    if x.size >= MIN_BINS_TO_SMOOTH:
        half = int(np.clip(x.size // LEVEL_WINDOW_PARTS, 1, MAX_LEVEL_HALF))
    level = rolling_median(means, half)
    for index in range(half):  # a reflected median would flatten a steep start
        level[index] = np.median(means[: 2 * index + 1])
    spread = _spread(means)
    standard_error = spread * min(1, MEDIAN_ERROR / np.sqrt(2 * half + 1))
    return Trend(x, starts, level, standard_error, spread * np.sqrt(counts))


def _spread(values: np.ndarray) -> np.ndarray:
    """The local standard deviation, from second differences, which take the slope out."""
    if values.size < 3:
        return np.zeros(values.size)
    bends = np.abs(values[1:-1] - (values[:-2] + values[2:]) / 2)
    half = max(MIN_NOISE_HALF, values.size // NOISE_WINDOW_PARTS)
    return SIGMA_PER_MAD * rolling_median(np.pad(bends, 1, "edge"), half) / BEND_VARIANCE**0.5


def first_stretch(flags: np.ndarray, length: int) -> tuple[int, int] | None:
    """The start and end of the first stretch of true values that is this long. Two will do at the very end."""
    edges = np.flatnonzero(np.diff(np.concatenate([[0], flags, [0]])))
    for start, end in edges.reshape(-1, 2).tolist():
        needed = min(2, length) if end == flags.size else length
        if end - start >= needed:
            return start, end
    return None


def onset(surprise: np.ndarray) -> int:
    """Where values, in standard deviations from what was expected, began to be as high as they are at the end."""
    clipped = np.clip(surprise, -MAX_SURPRISE, MAX_SURPRISE)
    end = clipped[-max(1, clipped.size // END_PARTS) :]
    allowance = max(np.median(end) / 2, MIN_ALLOWANCE)
    return int(np.argmin(np.concatenate([[0], np.cumsum(clipped - allowance)[:-1]])))


def ramp_start(gap: np.ndarray, onset: int) -> int:
    """A gap that opens slowly began before it stood out.

    If a ramp fits it better than a jump at `onset` does, this is where the ramp has risen by the noise.
    """
    first = max(0, onset - RAMP_REACH * (gap.size - onset))
    places = np.unique(np.linspace(first, gap.size - 1, MAX_BINS).astype(int))
    feet = places[places < onset]
    if feet.size < 2 or feet.size == places.size:
        return onset
    shapes = np.vstack([places >= onset, np.maximum(places - feet[:, None], 0)]).astype(float)
    shapes -= shapes.mean(1, keepdims=True)
    best = int(np.argmax(shapes @ gap[places] / np.linalg.norm(shapes, axis=1)))
    if best <= 1:
        return onset
    slope = shapes[best] @ gap[places] / (shapes[best] @ shapes[best])
    noise = np.std(gap[places] - slope * shapes[best])
    return min(onset, int(feet[best - 1] + 1 + noise / slope)) if slope > 0 else onset
