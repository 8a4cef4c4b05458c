"""A JSON document that holds a list of records, such as the Trainer's trainer_state.json."""

import itertools
import json
import re
from typing import Any

from samestep.errors import UsageError
from samestep.logs.names import role
from samestep.logs.reading.lines import parse_record
from samestep.logs.reading.table import Table

BEGINNING = re.compile(r'\s*(\{\s*\n|\[\s*\{|\{.*?"log_history"\s*:\s*\[)')
SPACE = re.compile(r"\s*")
CUT_OFF_CHARACTERS = 200  # an error this close to the end means that the file was cut off
RECORDS_AT_ONCE = 256
CLOCKS = ("step", "epoch")


def is_document(head: str) -> bool:
    return bool(BEGINNING.match(head))


def read_document(text: str, table: Table) -> None:
    """Records are taken as they are parsed, so they never pile up, and a file that was cut off keeps them."""

    records: list[dict[str, Any]] = []
    nested = False

    def take(record: dict[str, Any]) -> dict[str, Any] | None:
        nonlocal nested
        if "log_history" in record or not ("step" in record or any(role(name) in CLOCKS for name in record)):
            nested = True
            return record
        records.append(dict(zip(*parse_record(record))) if nested else record)
        if len(records) >= RECORDS_AT_ONCE:
            _move(records, table)
        return None

    decoder = json.JSONDecoder(object_hook=take)
    position = len(text) - len(text.lstrip())
    try:
        while position < len(text):
            end = decoder.raw_decode(text, position)[1]
            position = space.end() if (space := SPACE.match(text, end)) else end
    except json.JSONDecodeError as error:
        if error.pos < len(text.rstrip()) - CUT_OFF_CHARACTERS or not (table.num_rows or records):
            raise UsageError(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise UsageError("its JSON is nested too deeply") from None
    _move(records, table)


def _move(records: list[dict[str, Any]], table: Table) -> None:
    for names, group in itertools.groupby(records, tuple):
        alike = list(group)
        table.add_rows(names, itertools.chain.from_iterable(map(dict.values, alike)), table.reserve(len(alike)))
    records.clear()
