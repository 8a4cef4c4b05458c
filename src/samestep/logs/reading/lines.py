"""Logs of one record a line: JSON, or `key=value` and `key: value` among other text."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from samestep.logs.names import role
from samestep.logs.reading.bulk import Parsed
from samestep.logs.reading.counters import name_counters

NUMBER = r"[-+]?(?:\d+(?:[.,]\d+)*\.?(?:[eE][-+]?\d+)?|\.\d+|(?i:nan|inf(?:inity)?)\b)"
# Splitting on this leaves: text, separator, number, text, and so on.
VALUE = re.compile(rf"""([=: \t\[])[ \t"'\[(]*(?:tensor\(|np\.float\d+\()?({NUMBER})""")
QUALIFIER = r"(?i:train(?:ing)?|val(?:id(?:ation)?)?|test|eval|learning|grad(?:ient)?|global|consumed|total|lm) "
KEY = re.compile(rf"""((?:\b{QUALIFIER})*[^\W\d][\w./@-]*)(?:\(\))?["']?\s*$""")
# A word that stands alone, and so is no part of a path or a name.
PHASE = re.compile(r"(?i)(?<![\w/.\\-])(train(?:ing)?|val(?:id(?:ation)?)?|test|eval(?:uation)?)(?![\w/.-])")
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
    pieces = VALUE.split(name_counters(line))
    texts = tuple(pieces[0:-1:3])
    names = _names(texts, tuple(pieces[1::3]))
    if not names:
        return None
    if phase := _phase(texts, names):
        return (*names, "phase"), [*pieces[2::3], phase]
    return names, pieces[2::3]


@lru_cache(maxsize=4096)
def _phase(texts: tuple[str, ...], names: tuple[str, ...]) -> str:
    """The last word such as `Test` before the line's first loss or score."""
    first = next((index for index, name in enumerate(names) if role(name) in ("loss", "score")), -1)
    words = PHASE.findall(" ".join(texts[: first + 1]))
    return words[-1] if words else ""


@lru_cache(maxsize=4096)
def _names(texts: tuple[str, ...], separators: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(_name(text[-KEY_CHARACTERS:], separator) for text, separator in zip(texts, separators))
    return names if any(names) else ()


@lru_cache(maxsize=4096)
def _name(text: str, separator: str) -> str:
    """With only a space before the number, as in `loss 2.3`, the word must be one that we know."""
    name = match[1] if (match := KEY.search(text)) else ""
    if separator == "[":  # `Epoch[3]` counts, and `losses[3]` indexes
        return name if role(name) in ("epoch", "step") else ""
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
