"""Reads one run's log, whatever its format."""

import io
import itertools
import multiprocessing
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from samestep.errors import UsageError
from samestep.logs.reading.bulk import read_lines
from samestep.logs.reading.delimited import find_delimiter, read_delimited
from samestep.logs.reading.documents import is_document, read_document
from samestep.logs.reading.folders import find_log
from samestep.logs.reading.lines import COLOUR, NUMBER, parse_line
from samestep.logs.reading.loops import separate
from samestep.logs.reading.table import Column, Table
from samestep.logs.reading.tensorboard import is_event_file, read_events

STANDARD_INPUT = Path("-")
MAX_BYTES = 512_000_000
LONG_BYTES = 10_000_000  # a log this long is worth a process of its own
MAX_READERS = 2
BLOCK_CHARACTERS = 1 << 20
HEAD_CHARACTERS = 1000  # searched for a NUL, which text does not have
RECENT_LINES = 200  # that a last line is held against, to tell whether it was cut off
MAX_NUMBER_CHARACTERS = 40
NUMBERS = re.compile(NUMBER)
NOT_FINITE = re.compile(r"(?i)\b(nan|inf)\b")
LAST_NUMBER = re.compile(r"[-+\d.eE]*$")


def read_logs(paths: Sequence[Path]) -> list[dict[str, Column]]:
    """Long ones are read side by side."""
    long = [path for path in paths if path.is_file() and path.stat().st_size > LONG_BYTES]
    if len(long) < 2 or STANDARD_INPUT in paths or sys.platform != "linux":
        return [read_log(path) for path in paths]
    with multiprocessing.get_context("fork").Pool(
        min(len(paths), MAX_READERS), signal.signal, (signal.SIGTERM, signal.SIG_DFL)
    ) as pool:
        return pool.map(read_log, paths, chunksize=1)


def read_log(path: Path) -> dict[str, Column]:
    table = Table()
    try:
        if path == STANDARD_INPUT:
            _read_text(io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="replace"), table)
        else:
            _read_path(path, table)
        columns = separate(table.columns())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UsageError as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    return columns


def _read_path(path: Path, table: Table) -> None:
    parts = find_log(path) if path.is_dir() else [(path, "")]
    if (size := sum(part.stat().st_size for part, _ in parts)) > MAX_BYTES:
        raise UsageError(f"it has {size / 1e6:.0f} MB, and the limit is {MAX_BYTES / 1e6:.0f} MB. Keep fewer lines")
    for part, prefix in parts:
        if is_event_file(part):
            read_events(part, prefix, table)
        else:
            with part.open(encoding="utf-8-sig", errors="replace") as file:
                _read_text(file, table)


def _read_text(file: TextIO, table: Table) -> None:
    block = file.read(BLOCK_CHARACTERS)
    if not block.strip():
        raise UsageError("it is empty")
    if "\0" in block[:HEAD_CHARACTERS]:
        raise UsageError("it is not UTF-8 text. If it is compressed, a spreadsheet or UTF-16, save it as plain UTF-8")
    if is_document(block):
        read_document(block + file.read(), table)
        return
    blocks = _whole_lines(block, file)
    first = next(blocks)
    blocks = itertools.chain([first], blocks)
    if delimiter := find_delimiter(first):
        read_delimited(itertools.chain.from_iterable(blocks), delimiter, table)
    else:
        for lines in blocks:
            read_lines(lines, parse_line, table)


def _whole_lines(block: str, file: TextIO) -> Iterator[list[str]]:
    size = 0
    rest = ""
    recent: list[str] = []
    while block:
        size += len(block)
        if size > MAX_BYTES or len(rest) > BLOCK_CHARACTERS:  # a pipe has no size to ask for
            raise UsageError(f"it is longer than {MAX_BYTES / 1e6:.0f} MB, or has a line of over a million characters")
        *lines, rest = COLOUR.sub("", rest + block).replace("\0", "").replace("\ufeff", "").split("\n")
        recent = (recent + lines)[-RECENT_LINES:]
        block = file.read(BLOCK_CHARACTERS)
        if not block and not _is_cut_off(rest, recent):
            lines.append(rest)
        yield lines


def _is_cut_off(last: str, earlier: list[str]) -> bool:
    """Of a last line with no line end: whether no earlier one has its form, or all end in longer numbers."""

    def tail(line: str) -> int:
        match = LAST_NUMBER.search(line[-MAX_NUMBER_CHARACTERS:])
        return len(match[0]) if match else 0

    form = NUMBERS.sub("0", last)
    alike = [line for line in earlier if NUMBERS.sub("0", line) == form]
    if not alike:
        return len(earlier) > 1 and not last.rstrip().endswith("}") and not NOT_FINITE.search(last)
    return 0 < tail(last) < min(map(tail, alike))
