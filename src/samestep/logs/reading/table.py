"""Gathers rows into sparse columns. Rows with the same names are converted together, which keeps it fast."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.errors import UsageError
from samestep.logs.names import PHASES, identity, phase_of, role

CELLS_AT_ONCE = 1 << 19
MAX_COLUMNS = 20_000
CELLS_FOR_DECIMAL_MARK = 2000  # of each kind of row, searched for a number that shows the mark
DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|[\d.]+,(\d{1,2}|\d{4,})|\d{4,},\d+|\d,\d+[eE][-+]?\d+) ?%?")
DECIMAL_POINT = re.compile(r"[-+]?(0\.\d+|[\d,]+\.(\d{1,2}|\d{4,})|\d{4,}\.\d+|\d\.\d+[eE][-+]?\d+) ?%?")
THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
UNIT = re.compile(r"(?<=\d)\s*(?![kKmM]$)[^\W\d_]+$")  # but 10k is not 10
DECORATION = str.maketrans({"\u2212": "-", **dict.fromkeys(" '%\u00a0\u202f\u2019")})


@dataclass(frozen=True)
class Column:
    rows: np.ndarray
    values: np.ndarray

    def where(self, keep: np.ndarray) -> "Column":
        return Column(self.rows[keep], self.values[keep])

    def at(self, rows: np.ndarray) -> np.ndarray:
        """A row with no value of its own has the one before it."""
        return self.values[np.maximum(np.searchsorted(self.rows, rows, "right") - 1, 0)]

    def joined(self, *others: "Column | None") -> "Column":
        pieces = [self, *filter(None, others)]
        rows = np.concatenate([piece.rows for piece in pieces])
        order = np.argsort(rows, kind="stable")
        return Column(rows[order], np.concatenate([piece.values for piece in pieces])[order])


def phase_number(label: object) -> float:
    """Its place in PHASES, or -1."""
    phase = phase_of(label)
    return PHASES.index(phase) if phase else -1


class Table:
    def __init__(self) -> None:
        self.num_rows = 0
        self._waiting: dict[tuple[str, ...], tuple[array[int], list[Any]]] = {}
        self._num_waiting = 0
        self._pieces: dict[str, list[Column]] = defaultdict(list)
        self._spellings: dict[str, str] = {}
        self._decimal_mark = ""

    def reserve(self, count: int) -> range:
        """The numbers of this many new rows."""
        self.num_rows += count
        return range(self.num_rows - count, self.num_rows)

    def add(self, names: tuple[str, ...], cells: Iterable[Any], row: int | None = None) -> None:
        """A cell is a number or its text. An empty name, an empty cell and other text are left out."""
        self.add_rows(names, cells, self.reserve(1) if row is None else (row,))

    def add_rows(self, names: tuple[str, ...], cells: Iterable[Any], rows: Sequence[int]) -> None:
        found = self._waiting.get(names) or self._waiting.setdefault(names, (array("i"), []))
        found[0].extend(rows)
        found[1].extend(cells)
        self._num_waiting += len(names) * len(rows)
        if self._num_waiting > CELLS_AT_ONCE:
            self._convert()

    def add_columns(self, columns: dict[str, list[float]], first_row: int, offsets: list[int]) -> None:
        rows = np.array(offsets, np.int32) + first_row
        for name, values in columns.items():
            self._keep(name, Column(rows, np.array(values)))

    def columns(self) -> dict[str, Column]:
        self._convert()
        found = {}
        for name in list(self._pieces):
            found[name] = Column.joined(*self._pieces.pop(name))
        return found

    def _convert(self) -> None:
        self._decimal_mark = self._decimal_mark or self._find_decimal_mark()
        for names, (rows, cells) in self._waiting.items():
            for name, position in {name: position for position, name in enumerate(names) if name}.items():
                self._keep(name, self._column(name, np.array(rows, np.int32), cells[position :: len(names)]))
        self._waiting = {}
        self._num_waiting = 0

    def _find_decimal_mark(self) -> str:
        sampled = (cell for _, cells in self._waiting.values() for cell in cells[:CELLS_FOR_DECIMAL_MARK])
        texts = [cell.strip() for cell in sampled if isinstance(cell, str)]
        for mark, pattern in ((",", DECIMAL_COMMA), (".", DECIMAL_POINT)):
            if any(map(pattern.fullmatch, texts)):
                return mark
        return ""

    def _keep(self, name: str, column: Column) -> None:
        if column.rows.size:
            self._pieces[self._spellings.setdefault(identity(name), name)].append(column)
        if len(self._pieces) > MAX_COLUMNS:
            raise UsageError(f"it has more than {MAX_COLUMNS} different names, which is the limit")

    def _column(self, name: str, rows: np.ndarray, cells: list[Any]) -> Column:
        if role(name) == "phase":
            by_label = {label: phase_number(label) for label in set(map(str, cells))}
            return Column(rows, np.array([by_label[str(cell)] for cell in cells]))
        for _ in range(2):  # as they are, and then without the empty ones
            with suppress(ValueError, TypeError, OverflowError):
                if self._decimal_mark != ",":
                    return Column(rows, np.fromiter(map(float, cells), np.float64, len(cells)))
            present = [index for index, cell in enumerate(cells) if cell != "" and cell is not None]
            rows, cells = rows[present], [cells[index] for index in present]
        numbers = [self._number(name, cell) for cell in cells]
        present = [index for index, number in enumerate(numbers) if number is not None]
        return Column(rows[present], np.array([numbers[index] for index in present], np.float64))

    def _number(self, name: str, cell: Any) -> float | None:
        if isinstance(cell, str):
            cell = UNIT.sub("", cell).translate(DECORATION)
            if self._decimal_mark == ",":
                if "." in cell and GROUPED_BY_POINTS.fullmatch(cell):
                    cell = cell.replace(".", "")
                cell = cell.replace(",", ".")
            elif THOUSANDS.fullmatch(cell):
                if not self._decimal_mark and cell.count(",") == 1 and "." not in cell:
                    raise UsageError(
                        f"{cell!r} under {name!r} may be a decimal or a thousand. Save it with decimal points"
                    )
                cell = cell.replace(",", "")
        try:
            return float(cell)
        except (ValueError, TypeError, OverflowError):
            return None
