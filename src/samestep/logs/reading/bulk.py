"""Reads many lines at once, where they differ only in their numbers. One line is parsed to learn where those are."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from samestep.logs.names import role
from samestep.logs.reading.table import Table, phase_number

Parsed = tuple[tuple[str, ...], Iterable[Any]] | None  # a line's names and cells

MIN_LINES = 32  # with fewer alike, learning their form saves little
NUMERALS = b"0123456789.+-eE"
ONLY_NUMERALS = bytes(byte if byte in NUMERALS else ord(" ") for byte in range(256))
TOKEN = re.compile(r"[-+0-9.eE]+")


def read_lines(lines: list[str], parse: Callable[[str], Parsed], table: Table) -> None:
    if not lines:
        return
    first_row = table.reserve(len(lines)).start
    skeletons = "\n".join(lines).encode().translate(None, NUMERALS).split(b"\n")
    alike: dict[bytes, list[int]] = defaultdict(list)
    for index, skeleton in enumerate(skeletons):
        alike[skeleton].append(index)
    for indices in alike.values():
        group = [lines[index] for index in indices]
        if len(group) < MIN_LINES or (columns := _columns(group, parse)) is None:
            for index, line in zip(indices, group):
                if parsed := parse(line):
                    table.add(*parsed, first_row + index)
        else:
            table.add_columns(columns, first_row, indices)


def _may_be_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(re.fullmatch(r"(?i)[-+\d.,e %]+|[-+]?(nan|inf(inity)?)", cell))
    return cell is not None and not isinstance(cell, list)


def _with_positions(line: str) -> str:
    """The line with each number replaced by its place among the tokens. Parsing it shows where each value is."""
    positions = itertools.count()

    def position_of(match: re.Match[str]) -> str:
        position = next(positions)
        before = line[match.start() - 1 : match.start()]
        in_a_fraction = before == "/" and line[: match.start() - 1][-1:].isdigit()
        attached = before.isalnum() or (before in ("_", "@", "/") and not in_a_fraction)
        in_a_name = attached or not any(map(str.isdigit, match[0]))
        return match[0] if in_a_name else str(position)

    return TOKEN.sub(position_of, line)


def _names_vary(names: tuple[str, ...], positions: set[str], first_tokens: list[str], tokens: list[bytes]) -> bool:
    """Whether a token that is part of a name, as in `loss_1`, is another on some line."""
    for index, token in enumerate(first_tokens):
        if str(index) in positions or not any(token in name for name in names):
            continue
        on_each_line = tokens[index :: len(first_tokens)]
        if on_each_line.count(token.encode()) < len(on_each_line):
            return True
    return False


def _columns(lines: list[str], parse: Callable[[str], Parsed]) -> dict[str, list[float]] | None:
    """None unless every line provably has the first one's names, with a number in each place."""
    first_tokens = TOKEN.findall(lines[0])
    tokens = "\n".join(lines).encode().translate(ONLY_NUMERALS).split()
    parsed = parse(lines[0])
    probed = parse(_with_positions(lines[0]))
    if not parsed or not probed or len(tokens) != len(first_tokens) * len(lines):
        return None
    names, cells = parsed
    probed_names, positions = probed
    if names != probed_names or _names_vary(names, set(map(str, positions)), first_tokens, tokens):
        return None
    columns = {}
    try:
        for name, cell, position in zip(names, cells, positions):
            if role(name) == "phase":
                columns[name] = [phase_number(cell)] * len(lines)
            if not name or role(name) == "phase" or not _may_be_number(cell):
                continue
            if float(first_tokens[int(position)]) != float(cell):
                return None
            columns[name] = list(map(float, tokens[int(position) :: len(first_tokens)]))
    except (ValueError, TypeError, IndexError, OverflowError):
        return None
    return columns
