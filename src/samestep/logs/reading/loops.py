"""Tells the training loop's rows from the evaluation's, and from the settings above them."""

import numpy as np

from samestep.logs.names import COUNTER, PHASES, TOTAL, identity, is_evaluation, is_training, role
from samestep.logs.reading.table import Column

Columns = dict[str, Column]
MIN_LOSSES = 4  # with fewer, what stands above them may be the very line that the user means
NO_ROWS = np.zeros(0, np.int32)


def separate(columns: Columns) -> Columns:
    columns = _without_idle_counters(columns)
    for phase, rows in _evaluation_rows(columns).items():
        columns = _renamed(columns, rows, phase)
    columns = _without_redundant_bars(columns)
    return _without_settings({name: column for name, column in columns.items() if role(name) != "phase"})


def _rows_with(columns: Columns, *roles: str) -> np.ndarray:
    found = [column.rows for name, column in columns.items() if role(name) in roles]
    return np.unique(np.concatenate([NO_ROWS, *found]))


def _without(columns: Columns, rows: np.ndarray, *roles: str) -> Columns:
    """With no role given, the rows leave every column."""
    kept = {
        name: column.where(~np.isin(column.rows, rows)) if not roles or role(name) in roles else column
        for name, column in columns.items()
    }
    return {name: column for name, column in kept.items() if column.rows.size}


def _without_idle_counters(columns: Columns) -> Columns:
    """A bar with no metric on it may count anything: a download, or the shards of a checkpoint."""
    if COUNTER not in columns:
        return columns
    idle = np.setdiff1d(columns[COUNTER].rows, _rows_with(columns, "loss", "score", "norm", "rate"))
    return _without(columns, idle, "counter", "total")


def _evaluation_rows(columns: Columns) -> dict[str, np.ndarray]:
    """By phase. If that would be all rows with a loss, the word was something else, such as a logger's name."""
    labels = [column for name, column in columns.items() if role(name) == "phase"]
    if not labels and TOTAL not in columns:
        return {}
    found = {
        phase: np.concatenate([NO_ROWS, *(label.rows[label.values == number] for label in labels)])
        for number, phase in enumerate(PHASES)
    }
    training = found.pop("train")
    labelled = np.concatenate([training, *found.values()])
    if TOTAL in columns:
        totals = columns[TOTAL]
        found["val"] = np.append(found["val"], _in_other_loops(totals.where(~np.isin(totals.rows, labelled))))
    losses = _rows_with(columns, "loss")
    if losses.size and np.isin(losses, np.concatenate(list(found.values()))).all():
        return {}
    return {phase: rows for phase, rows in found.items() if rows.size}


def _in_other_loops(totals: Column) -> np.ndarray:
    """The rows of loops of another length that run between the passes of the first one."""
    if not totals.rows.size:
        return NO_ROWS
    first_loop = totals.values == totals.values[0]
    between = ~first_loop & (totals.rows < totals.rows[first_loop][-1])
    return totals.rows[np.isin(totals.values, totals.values[between])]


def _renamed(columns: Columns, rows: np.ndarray, phase: str) -> Columns:
    found = _without(columns, rows, "counter", "total")
    spellings = {identity(name): name for name in found}
    for name, column in list(found.items()):
        inside = np.isin(column.rows, rows)
        if role(name) == "step" and _counts_its_own_batches(column, inside):
            found[name] = column.where(~inside)
        elif role(name) in ("loss", "score") and inside.any() and not (is_evaluation(name) or is_training(name)):
            target = spellings.get(identity(f"{phase} {name}"), f"{phase} {name}")
            found[name] = column.where(~inside)
            found[target] = column.where(inside).joined(found.get(target))
    return {name: column for name, column in found.items() if column.rows.size}


def _counts_its_own_batches(step: Column, evaluating: np.ndarray) -> bool:
    """An evaluation that gives the training's step never gives an earlier one than the row before it."""
    training, evaluation = step.where(~evaluating), step.where(evaluating)
    if not training.rows.size or not evaluation.rows.size:
        return False
    return bool(np.mean(evaluation.values < training.at(evaluation.rows)) > 1 / 2)


def _without_redundant_bars(columns: Columns) -> Columns:
    """Where the loss is logged with its step, a bar repeats it less exactly."""
    if COUNTER not in columns:
        return columns
    steps = _rows_with(columns, "step")
    if np.intersect1d(steps, _rows_with(columns, "loss")).size < 2:
        return columns
    bars = columns[COUNTER].rows
    return _without(_without(columns, np.setdiff1d(bars, steps)), bars, "counter", "total")


def _without_settings(columns: Columns) -> Columns:
    """Leaves out what is only named above the first row that has both a count and a loss."""
    unknown = [name for name in columns if role(name) in ("other", "norm", "rate")]
    counts = [column.rows for name, column in columns.items() if role(name) in ("step", "epoch", "counter")]
    losses = [column.rows for name, column in columns.items() if role(name) == "loss"]
    if not (unknown and counts and losses) or max(map(len, losses)) < MIN_LOSSES:
        return columns
    start = max(max(counts, key=len)[0], max(losses, key=len)[0])
    return {name: column for name, column in columns.items() if name not in unknown or column.rows[-1] >= start}
