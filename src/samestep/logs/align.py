"""Puts a log's columns on its clocks, and several logs on one axis."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from samestep.errors import UsageError
from samestep.logs.aligned import Logs
from samestep.logs.names import identity, is_evaluation, role
from samestep.logs.reading.table import Column
from samestep.logs.series import Log, Series

AXES = ("samples", "epoch", "step")
ORDER = "record"  # the axis of logs that have no clock
MAX_SKEW = 3  # ranks that share a log may be this many records apart; to go further back is to resume
CLOCK_SAMPLES = 1000  # values that are enough to tell a clock from a constant
MAX_FALLING_SHARE = 0.1  # a count of samples that falls more often than this is a batch's size, not a total
RESTART_SHARE = 0.5  # steps that fall at more than this share of the epochs' turns count within each epoch
EPOCH_TOLERANCE = 0.02  # epochs this close in length are taken to have equally many steps
MAX_GAP_FACTOR = 2  # NaNs that stand for empty cells come in regular gaps, none over this many times the median
REPEATED_EPOCH_SHARE = 0.4  # with this share of records repeating an epoch, they are its steps and not duplicates


def is_metric(column: str) -> bool:
    return role(column) not in (*AXES, "rank", "ignored")


class Clocks:
    """A log's columns that count: steps, epochs, samples seen, and the rank that wrote a row."""

    def __init__(self, columns: dict[str, Column]) -> None:
        self._columns: dict[str, Column] = {}
        for name, column in sorted(columns.items(), key=lambda item: (item[1].rows.size, np.ptp(item[1].values))):
            finite = np.isfinite(column.values)
            sampled = column.values[finite][:: 1 + finite.size // CLOCK_SAMPLES]
            if role(name) in (*AXES, "rank") and np.unique(sampled).size > 1:
                self._columns[role(name)] = column.where(finite)
        self.steps_per_epoch: float | None = None
        if self.has("samples") and np.mean(np.diff(self._columns["samples"].values) < 0) > MAX_FALLING_SHARE:
            del self._columns["samples"]
        if self.has("step") and self.has("epoch"):
            self._relate_steps_to_epochs()

    def _relate_steps_to_epochs(self) -> None:
        step = self._columns["step"]
        steps = step.values
        epochs = self.at("epoch", step.rows)
        turns = np.flatnonzero(np.diff(epochs) > 0)
        if turns.size and np.mean(steps[turns + 1] < steps[turns]) > RESTART_SHARE:
            length = steps.max()
            if steps.min() == 0:
                length += np.diff(np.unique(steps)).min()
            steps = steps + (epochs - epochs.min()) * length
            self._columns["step"] = Column(step.rows, steps)
        if turns.size > 1 and (span := epochs[turns[-1]] - epochs[turns[0]]) > 0:
            self.steps_per_epoch = float((steps[turns[-1]] - steps[turns[0]]) / span) or None
        elif turns.size:
            self.steps_per_epoch = float(steps[turns[0]] - steps[0] + np.median(np.diff(steps))) or None

    def has(self, clock: str) -> bool:
        return clock in self._columns

    @property
    def axes(self) -> list[str]:
        return [axis for axis in AXES if self.has(axis)]

    def at(self, clock: str, rows: np.ndarray) -> np.ndarray:
        """A row with no count of its own has the one before it."""
        if clock == ORDER:
            return np.arange(1.0, rows.size + 1)
        column = self._columns[clock]
        return column.values[np.maximum(np.searchsorted(column.rows, rows, "right") - 1, 0)]

    def own_rows(self, column: Column) -> Column:
        """Where some rows carry a count, the others with this column are progress bars or summaries."""
        for clock in filter(self.has, ("step", "epoch")):
            known = self._columns[clock].rows
            own = known[np.minimum(np.searchsorted(known, column.rows), known.size - 1)] == column.rows
            if own.sum() > 1:
                return column.where(own)
        return column


def choose_axis(logs: dict[str, Clocks], wanted: str | None) -> str:
    common = [axis for axis in AXES if all(clocks.has(axis) for clocks in logs.values())]
    if wanted and wanted in common:
        return wanted
    if common and not wanted:
        return "step" if "step" in common and _steps_are_alike(list(logs.values())) else common[0]
    if wanted or any(clocks.axes for clocks in logs.values()):
        raise UsageError(f"the logs cannot be lined up by {wanted or 'samples, epoch or step'}: {_counted(logs)}")
    return ORDER


def _steps_are_alike(logs: list[Clocks]) -> bool:
    """Whether an epoch is known to have equally many steps in each log."""
    first, *others = (clocks.steps_per_epoch or math.nan for clocks in logs)
    return all(math.isclose(length, first, rel_tol=EPOCH_TOLERANCE) for length in others)


def _counted(logs: dict[str, Clocks]) -> str:
    return "; ".join(f"{name} counts {' and '.join(clocks.axes) or 'nothing'}" for name, clocks in logs.items())


def align(tables: Sequence[tuple[str, dict[str, Column]]], wanted: str | None = None) -> Logs:
    clocks = [Clocks(columns) for _, columns in tables]
    axis = choose_axis({name: own for (name, _), own in zip(tables, clocks)}, wanted)
    remarks: list[str] = []
    *good, bad = (_log(name, columns, own, axis, remarks) for (name, columns), own in zip(tables, clocks))
    return Logs(good, bad, axis, list(dict.fromkeys(remarks)))


def _log(name: str, columns: dict[str, Column], clocks: Clocks, axis: str, remarks: list[str]) -> Log:
    unit = next(filter(clocks.has, ("step", "epoch", "samples")), ORDER)
    series = {}
    by_rank = {}
    for label in filter(is_metric, columns):
        column = clocks.own_rows(columns[label])
        if _has_nan_for_empty(label, column.values):
            column = column.where(~np.isnan(column.values))
            remarks.append(f"the regular NaNs of {label} were read as empty")
        parts = {}
        for rank, own in _split_by_rank(column, clocks).items():
            kept = _kept(clocks.at(unit, own.rows), unit)
            parts[rank] = _series(label, own.where(kept), clocks, axis, unit)
            if not kept.all():
                remarks.append(f"{name} goes back to an earlier {unit}, and the later values were used")
        series[identity(label)] = _mean(list(parts.values()))
        if len(parts) > 1:
            by_rank[identity(label)] = parts
    last_row = np.array([max(column.rows[-1] for column in columns.values())])
    return Log(name, series, by_rank, unit, clocks.steps_per_epoch, float(clocks.at(unit, last_row)[0]))


def _split_by_rank(column: Column, clocks: Clocks) -> dict[int, Column]:
    if not clocks.has("rank"):
        return {0: column}
    ranks = clocks.at("rank", column.rows)
    return {int(rank): column.where(ranks == rank) for rank in np.unique(ranks)}


def _has_nan_for_empty(name: str, values: np.ndarray) -> bool:
    """An evaluation is logged now and then, and some writers fill the rows between with NaN."""
    if role(name) in ("loss", "norm", "rate") and not is_evaluation(name):
        return False
    gaps = np.diff(np.flatnonzero(~np.isnan(values)), prepend=-1, append=values.size)
    if gaps.size <= 2:  # one value, or none
        return False
    usual = np.median(gaps[:-1])
    return bool(usual > 1 and gaps.max() <= MAX_GAP_FACTOR * usual)


def _kept(steps: np.ndarray, unit: str) -> np.ndarray:
    """A resumed run repeats steps, and what came before the resume was abandoned."""
    moves = np.diff(steps, prepend=-np.inf)
    skew = MAX_SKEW * np.median(moves[moves > 0]) if unit != "epoch" else 0
    goes_back = moves < -skew
    # A lone record that looks back, as "best so far: epoch 3" does, is a summary.
    summaries = goes_back & (np.append(steps[1:], np.inf) > steps - moves)
    resumes = np.where(goes_back & ~summaries, steps, np.inf)
    earliest_resume_from = np.minimum.accumulate(resumes[::-1])[::-1]
    earliest_resume_after = np.append(earliest_resume_from[1:], np.inf)
    return ~summaries & (steps < earliest_resume_after)


def _series(name: str, column: Column, clocks: Clocks, axis: str, unit: str) -> Series:
    steps = clocks.at(unit, column.rows)
    series = Series(name, clocks.at(axis, column.rows), column.values, steps).where(np.argsort(steps, kind="stable"))
    repeated = np.diff(series.steps, prepend=-np.inf) == 0
    if unit != "epoch" or np.mean(repeated) < REPEATED_EPOCH_SHARE:
        series = _averaged(series, series.steps)
    if axis == "epoch":
        series = replace(series, x=_within_epochs(series.x))
    return series


def _within_epochs(epochs: np.ndarray) -> np.ndarray:
    """Spreads the records of each epoch over it, so that the last falls on the epoch's number."""
    if (epochs % 1).any():
        return epochs
    _, starts, counts = np.unique(epochs, return_index=True, return_counts=True)
    lengths = counts.astype(float)
    if counts.size > 1:  # the last epoch may be unfinished
        lengths[-1] = max(counts[-1], np.median(counts[:-1]))
    position = np.arange(epochs.size) - np.repeat(starts, counts) + 1
    return np.maximum.accumulate(epochs - 1 + position / np.repeat(lengths, counts))


def _mean(parts: list[Series]) -> Series:
    x, y, steps = (np.concatenate([getattr(part, name) for part in parts]) for name in ("x", "y", "steps"))
    return _averaged(Series(parts[0].name, x, y, steps), x)


def _averaged(series: Series, keys: np.ndarray) -> Series:
    """One value for each key. A NaN among several stays a NaN."""
    if (np.diff(keys) > 0).all():
        return series
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return Series(
        series.name, series.x[first], np.bincount(inverse, series.y) / np.bincount(inverse), series.steps[first]
    )
