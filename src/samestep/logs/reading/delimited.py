"""CSV, with any common delimiter, titles above it, and headers that come again."""

import csv
import itertools
import re
from collections.abc import Iterable

from samestep.errors import UsageError
from samestep.logs.names import role
from samestep.logs.reading.exports import BETWEEN
from samestep.logs.reading.lines import NUMBER, parse_line
from samestep.logs.reading.table import Table

ROWS_AT_ONCE = 256
MAX_HEAD_CHARACTERS = 100_000  # of a line. The csv module refuses a field that is much longer
HEAD_LINES = 2000  # searched for a header
ROWS_BELOW_HEADER = 3  # one of these must hold numbers
DELIMITERS = "\t;,|"
STARTS_AS_A_NUMBER = re.compile(rf"\s*({NUMBER})(?![a-zA-Z_])")
HOLDS_A_VALUE = re.compile(rf"""[=:][\s'"]*{NUMBER}|\s{NUMBER}\s+\w+\s+{NUMBER}|\s=\s""")


def _is_header(row: list[str]) -> bool:
    names = [cell.rpartition(BETWEEN)[2] for cell in row if cell.strip()]
    plain = not any(STARTS_AS_A_NUMBER.match(name) or HOLDS_A_VALUE.search(name) for name in names)
    return len(names) > 1 and plain and any(role(name) not in ("other", "ignored", "phase") for name in names)


def _holds_numbers(row: list[str]) -> bool:
    return len([cell for cell in row if STARTS_AS_A_NUMBER.match(cell)]) > 1


def find_delimiter(lines: list[str]) -> str:
    """The one that gives a header with rows of numbers below it, unless that is a table among a text log's lines."""
    for delimiter in DELIMITERS:
        split = (next(csv.reader([line[:MAX_HEAD_CHARACTERS]], delimiter=delimiter), []) for line in lines[:HEAD_LINES])
        rows = [row for row in split if any(row)]
        for index, row in enumerate(rows):
            if any(map(_holds_numbers, rows[index + 1 : index + 1 + ROWS_BELOW_HEADER])) and _is_header(row):
                if _outweighs_text(row, rows[index + 1 :], lines):
                    return delimiter
                break
    return ""


def _outweighs_text(header: list[str], rows: list[list[str]], lines: list[str]) -> bool:
    parsed = filter(None, map(parse_line, lines))
    num_text_lines = sum(any(role(name) in ("loss", "score") for name in names) for names, _ in parsed)
    if not num_text_lines:
        return True
    is_a_history = any(role(name) in ("loss", "step", "epoch") for name in header)
    return is_a_history and sum(len(row) == len(header) and _holds_numbers(row) for row in rows) > num_text_lines


def read_delimited(lines: Iterable[str], delimiter: str, table: Table) -> None:
    names: tuple[str, ...] = ()
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t")
    try:
        while chunk := list(itertools.islice(rows, ROWS_AT_ONCE)):
            if all(len(row) == len(names) > 0 and (row[0][:1].isdigit() or row[-1][:1].isdigit()) for row in chunk):
                table.add_rows(names, itertools.chain.from_iterable(chunk), table.reserve(len(chunk)))
                continue
            for number, row in enumerate(chunk, rows.line_num - len(chunk) + 1):
                names = _read_row(row, number, names, table)
    except csv.Error as error:
        raise UsageError(f"line {rows.line_num} is not CSV: {error}") from None


def _read_row(row: list[str], number: int, names: tuple[str, ...], table: Table) -> tuple[str, ...]:
    """Returns the names for the rows that follow."""
    if _is_header(row):
        names = tuple(cell.strip() for cell in row)
        if twice := next((name for name in names if name and names.count(name) > 1), None):
            raise UsageError(f"line {number} has two columns called {twice!r}. Rename one")
    elif names and row and (len(row) == len(names) or STARTS_AS_A_NUMBER.match(row[0])):
        if any(cell.strip() for cell in row[len(names) :]):
            raise UsageError(f"line {number} has {len(row)} cells, but its header has {len(names)}")
        table.add(names, (row + [""] * len(names))[: len(names)])
    return names
