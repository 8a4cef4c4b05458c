"""A log's columns that count: steps, epochs, samples seen, and the rank that wrote a row."""

import numpy as np

from samestep.logs.names import AXES, role
from samestep.logs.reading.table import Column

ORDER = "record"  # the axis of logs that have no clock
CLOCK_SAMPLES = 1000  # values that are enough to tell a clock from a constant
MAX_FALLING_SHARE = 0.1  # a count of samples that falls more often than this is a batch's size, not a total
RESTART_SHARE = 0.5  # steps that fall at more than this share of the epochs' turns count within each epoch
NEARLY_THROUGH = 0.75  # of a loop's length. A count that falls from beyond it has begun another pass
MIN_PASSES = 4  # with fewer, they may be whole runs that were written to one file
EXCERPT_VALUES = 8  # a log with fewer values in each column is a few pasted lines


class Clocks:
    def __init__(self, columns: dict[str, Column], samples_per_step: float | None = None) -> None:
        self.steps_per_epoch: float | None = None
        self.is_excerpt = all(column.rows.size < EXCERPT_VALUES for column in columns.values())
        longest = _longest_by_role(columns)
        self._columns = _running(longest)
        steps = self._use_loop(longest) if "total" in longest else None
        if self.is_excerpt and not self.axes:
            self._columns.update({kind: longest[kind] for kind in ("step", "epoch") if kind in longest})
        if self.has("step") and self.has("epoch"):
            self._relate_steps_to_epochs(longest.get("total"))
        steps = self._columns.get("step", steps)
        if samples_per_step and steps:
            self._columns["samples"] = Column(steps.rows, steps.values * samples_per_step)
        self.samples_per_step = samples_per_step if steps else None

    def _use_loop(self, longest: dict[str, Column]) -> Column | None:
        """Reads counters such as `50/500`. Within an epoch they count batches, which need not be steps.

        Returns the batches so far, if the log is left without steps.
        """
        counter = self._columns.get("step", longest.get("counter"))
        if counter is None or not _moves(counter):
            return None
        lengths = np.maximum(longest["total"].at(counter.rows), 1)
        if not self.has("epoch"):
            self._columns["step"] = counter
            turns = (np.diff(counter.values) < 0) & (counter.values > NEARLY_THROUGH * lengths)[:-1]
            if turns.sum() + 1 >= MIN_PASSES:
                self._columns["epoch"] = Column(counter.rows, np.append(0.0, np.cumsum(turns)) + 1)
            elif "epoch" in longest and np.isin(counter.rows, longest["epoch"].rows).all():
                self._columns["epoch"] = Column(counter.rows, longest["epoch"].values[0] - 1 + counter.values / lengths)
        if self.has("step"):
            return None
        epochs = self.at("epoch", counter.rows)
        if (epochs % 1).any() or not (np.diff(counter.values) < 0).any():  # it counts through the whole run
            self._columns["step"] = counter
            return None
        self.steps_per_epoch = float(np.median(lengths))
        return Column(counter.rows, counter.values + (epochs - epochs.min()) * lengths)

    def _relate_steps_to_epochs(self, total: Column | None) -> None:
        step = self._columns["step"]
        steps = step.values
        epochs = self.at("epoch", step.rows)
        turns = np.flatnonzero(np.diff(epochs) > 0)
        if turns.size and np.mean(steps[turns + 1] < steps[turns]) > RESTART_SHARE:
            length = steps.max()
            if total:
                length = max(length, np.median(total.values))
            elif steps.min() == 0:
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
        if clock == ORDER:
            return np.arange(1.0, rows.size + 1)
        return self._columns[clock].at(rows)

    def own_rows(self, column: Column) -> Column:
        """Where some rows carry a count, the others with this column are progress bars or summaries."""
        for clock in filter(self.has, ("step", "epoch")):
            known = self._columns[clock].rows
            own = known[np.minimum(np.searchsorted(known, column.rows), known.size - 1)] == column.rows
            if own.sum() > 1:
                return column.where(own)
        return column


def _longest_by_role(columns: dict[str, Column]) -> dict[str, Column]:
    """One that moves is preferred, and then the one that moves further."""
    counting = [(role(name), column) for name, column in columns.items()]
    finite = [
        (kind, column.where(np.isfinite(column.values)))
        for kind, column in counting
        if kind in (*AXES, "rank", "counter", "total") and np.isfinite(column.values).any()
    ]
    return dict(sorted(finite, key=lambda entry: (_moves(entry[1]), entry[1].rows.size, np.ptp(entry[1].values))))


def _running(longest: dict[str, Column]) -> dict[str, Column]:
    found = {kind: column for kind, column in longest.items() if kind in (*AXES, "rank") and _moves(column)}
    if "samples" in found and np.mean(np.diff(found["samples"].values) < 0) > MAX_FALLING_SHARE:
        del found["samples"]
    return found


def _moves(column: Column) -> bool:
    return np.unique(column.values[:: 1 + column.values.size // CLOCK_SAMPLES]).size > 1
