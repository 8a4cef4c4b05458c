"""Holds the ops of a split model against one device's.

A rank's output may be a part of one device's, a copy of it or one term of it, and the ranks may repeat an op for each
micro-batch. Totals over all ranks survive all of that.
"""

import math
from typing import Literal

from samestep.recording.events import Summary

SAME_OUTPUT = 1e-4  # far above what another order of summing does to an op's totals
SAME_TOTAL = SAME_OUTPUT / 10  # where one total is all that can be compared


def relate(theirs: list[Summary], own: list[Summary]) -> Literal["same", "sum", "broken"]:
    """`same`: they hold one device's values, once or several times over. `sum`: they add up to those."""
    total, squares, magnitudes = _totals(theirs)
    own_total, own_squares, own_magnitudes = _totals(own)
    scale = sum(math.sqrt(summary.squares) for summary in theirs)
    counts = range(1, len(theirs) + 1)
    for count in counts:
        if (
            abs(squares / count - own_squares) <= SAME_OUTPUT * own_squares
            and abs(magnitudes / count - own_magnitudes) <= SAME_OUTPUT * own_magnitudes
            and abs(total / count - own_total) <= SAME_OUTPUT * own_magnitudes
        ):
            return "same"
    return "sum" if any(abs(total - count * own_total) <= SAME_TOTAL * scale for count in counts) else "broken"


def _totals(summaries: list[Summary]) -> tuple[float, float, float]:
    return (
        sum(summary.total for summary in summaries),
        sum(summary.squares for summary in summaries),
        sum(summary.magnitudes for summary in summaries),
    )
