"""Puts a log's columns on its clocks, and several logs on one axis."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from samestep.errors import UsageError
from samestep.logs.aligned import Logs
from samestep.logs.clocks import ORDER, Clocks
from samestep.logs.names import AXES, identity, is_evaluation, is_metric, role
from samestep.logs.reading.table import Column
from samestep.logs.series import Log, Series

MAX_SKEW = 3  # ranks that share a log may be this many records apart; to go further back is to resume
EPOCH_TOLERANCE = 0.02  # epochs this close in length are taken to have equally many steps
MAX_GAP_FACTOR = 2  # NaNs that stand for empty cells come in regular gaps, none over this many times the median
REPEATED_EPOCH_SHARE = 0.4  # with this share of records repeating an epoch, they are its steps and not duplicates


class Source(NamedTuple):
    """One run's log, as it was read."""

    name: str
    columns: dict[str, Column]
    samples_per_step: float | None = None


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
    if any(clocks.samples_per_step for clocks in logs):
        return False
    first, *others = (clocks.steps_per_epoch or math.nan for clocks in logs)
    return all(math.isclose(length, first, rel_tol=EPOCH_TOLERANCE) for length in others)


def _counted(logs: dict[str, Clocks]) -> str:
    return "; ".join(f"{name} counts {' and '.join(clocks.axes) or 'nothing'}" for name, clocks in logs.items())


def align(sources: Sequence[Source], wanted: str | None = None) -> Logs:
    clocks = [Clocks(source.columns, source.samples_per_step) for source in sources]
    for source, own in zip(sources, clocks):
        if source.samples_per_step and not own.samples_per_step:
            raise UsageError(f"{source.name} counts no steps, so the samples per step are of no use")
    axis = choose_axis({source.name: own for source, own in zip(sources, clocks)}, wanted)
    remarks: list[str] = []
    *good, bad = (_log(source.name, source.columns, own, axis, remarks) for source, own in zip(sources, clocks))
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
    last_step = float(clocks.at(unit, last_row)[0])
    return Log(
        name, series, by_rank, unit, clocks.steps_per_epoch, last_step, clocks.samples_per_step, clocks.is_excerpt
    )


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
    if unit != "epoch" or np.mean(repeated) < REPEATED_EPOCH_SHARE or is_evaluation(name):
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
