"""Names the counters that a line of text leaves unnamed, such as those in `Epoch: [3][ 50/500]` or on a bar."""

import re

from samestep.logs.names import COUNTER, TOTAL, role

# Not a date: that has three parts, or the time after it.
FRACTION = r"(?<![\w/.:-])(\d+) */ *(\d+)(?![\w/.]| +\d+:\d)"
DRAWN_BAR = r"\d+%\|[^|]*\|"
BAR = re.compile(rf"{DRAWN_BAR}|\[[=>. ]{{5,}}\]|[━╸╺]+")
BAR_BEFORE_TEXT = re.compile(rf"{DRAWN_BAR}[^\[\]]*\[[^\[\]]*\](?=\s*\S)")
BAR_TIMES = re.compile(r"\[[\d:]+<[\d:?]+,[^,\]]*")
ASIDE = re.compile(r"(?<=[a-zA-Z])\(([a-z]+)\)")  # as in `Epoch(train)`
EPOCH_OF_LOOP = re.compile(r"(?<![\w/.-])(\d+)(?: */ *\d+)?(?: *\] *\[|:? +\[|:) *(?=\d+ */ *\d)")
NAMED_FRACTION = re.compile(r"([^\W\d]\w*)[ :=\[(]+(\d+) */ *(\d+)(?![\w/.]| +\d+:\d)")
UNNAMED_FRACTION = re.compile(FRACTION)
LOOP_NAME = re.compile(r"(?i)\b(epoch|ep|iter|iteration|step) +(train|val|test)\b")


def name_counters(line: str) -> str:
    """The same line, with each counter as `name=number`."""
    if "/" not in line and "%|" not in line:
        return line
    line = BAR_TIMES.sub(" ", BAR.sub(" ", BAR_BEFORE_TEXT.sub(" ", line)))
    line = LOOP_NAME.sub(r"\2 \1", ASIDE.sub(r" \1", line))
    line = EPOCH_OF_LOOP.sub(_epoch, line, count=1)
    line = NAMED_FRACTION.sub(_named, line)
    return UNNAMED_FRACTION.sub(rf" {COUNTER}=\1 {TOTAL}=\2 ", line, count=1)


def _epoch(match: re.Match[str]) -> str:
    """A whole number just before a loop's counter is the epoch, unless it has another name or is part of a time."""
    before = re.search(r"([^\W\d]\w*|\d:)?[ :=\[(]*$", match.string[: match.start()][-40:])
    word = before[1] or "" if before else ""
    if word[:1].isdigit() or role(word) not in ("epoch", "other"):
        return match[0]
    if role(word) == "other" and not re.fullmatch(r"(?i)|train(ing)?|val(id(ation)?)?|test|eval|info", word):
        return match[0]
    return f"; epoch={match[1]} ;"


def _named(match: re.Match[str]) -> str:
    name, count, total = match.groups()
    if role(name) == "step":
        return f"{name}={count} {TOTAL}={total} "
    if role(name) in ("epoch", "samples", "rank", "loss", "score"):
        return f"{name}={count} of "
    return match[0]
