"""Logs of one record a line: JSON, or `key=value` and `key: value` among other text."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from samestep.logs.names import role
from samestep.logs.reading.bulk import Parsed

NUMBER = r"[-+]?(?:\d+(?:[.,]\d+)*\.?(?:[eE][-+]?\d+)?|\.\d+|(?i:nan|inf(?:inity)?)\b)"
# Splitting on this leaves: text, separator, number, text, and so on. A bar's `45%|` is no value.
VALUE = re.compile(rf"""([=: \t])[ \t"'\[(]*(?:tensor\(|np\.float\d+\()?({NUMBER})""")
QUALIFIER = r"(?i:train(?:ing)?|val(?:id(?:ation)?)?|test|eval|learning|grad(?:ient)?|global|consumed|total|lm) "
KEY = re.compile(rf"""((?:\b{QUALIFIER})*[^\W\d][\w./@-]*)["']?\s*$""")
BAR = re.compile(r"(\w+: *)?\d+%\|[^|]*\|")
COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
KEY_CHARACTERS = 80
DECODER = json.JSONDecoder()


def parse_line(line: str) -> Parsed:
    if line.lstrip().startswith('{"'):
        try:
            return parse_record(DECODER.raw_decode(line.lstrip())[0])
        except (ValueError, RecursionError):
            if not line.rstrip().endswith("}"):
                return None  # cut off, where a job was killed
    pieces = VALUE.split(BAR.sub(" ", line) if "%|" in line else line)
    names = _names(tuple(pieces[0:-1:3]), tuple(pieces[1::3]))
    return (names, pieces[2::3]) if names else None


@lru_cache(maxsize=4096)
def _names(texts: tuple[str, ...], separators: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(_name(text[-KEY_CHARACTERS:], separator) for text, separator in zip(texts, separators))
    return names if any(names) else ()


@lru_cache(maxsize=4096)
def _name(text: str, separator: str) -> str:
    """With only a space before the number, as in `loss 2.3`, the word must be one that we know."""
    name = match[1] if (match := KEY.search(text)) else ""
    return name if separator in "=:" or role(name) != "other" else ""


def parse_record(record: dict[str, Any]) -> tuple[tuple[str, ...], Iterable[Any]]:
    if dict in map(type, record.values()):
        record = dict(_flatten(record, ""))
    return tuple(record), record.values()


def _flatten(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value
