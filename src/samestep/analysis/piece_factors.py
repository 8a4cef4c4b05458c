"""Finds that each rank multiplied its pieces of a reduced gradient by a number of its own, as a local clip does."""

import statistics
from collections.abc import Sequence

from samestep.analysis.gradients import TENSOR_FLOOR, combine, norm, only, own_gradient, ranks_disagree, whole_norm
from samestep.analysis.layout import Layout
from samestep.recording.events import Sketches, Update

MIN_VALUES = 3  # fewer can be multiples of each other by chance


def find(found: Sequence[Update]) -> list[float]:
    """Each rank's number, as a share of the largest. Empty if they are equal, or do not account for unequal copies."""
    layout = Layout.of_gradients(found)
    if not layout.has_pieces or not any(update.clip_site or update.edits for update in found):
        return []
    factors = [_against_unclipped(update) for update in found]
    if not all(factors):
        factors = _of_common_copies(found, layout)
    if not all(factors) or max(factors) <= min(factors) * (1 + TENSOR_FLOOR):
        return []
    return [] if ranks_disagree(layout, _divided(found, factors)) else [factor / max(factors) for factor in factors]


def undone(found: Sequence[Update], factors: list[float]) -> Sketches:
    return Layout.of_gradients(found).whole(_divided(found, factors))


def _divided(found: Sequence[Update], factors: list[float]) -> list[Sketches]:
    return [combine([(1 / factor, own_gradient(update))]) for update, factor in zip(found, factors)]


def _of_common_copies(found: Sequence[Update], layout: Layout) -> list[float]:
    """The norm, on each rank, of the gradients that all of them hold."""
    everywhere = [name for name in found[0].gradients if len(layout.copies(name)[0]) == len(found)]
    if sum(found[0].gradients[name].sketch.size for name in everywhere) < MIN_VALUES:
        return [0.0]
    return [whole_norm(only(own_gradient(update), everywhere)) for update in found]


def _against_unclipped(update: Update) -> float:
    """Zero unless most tensors are one multiple of what they were. The script may have reduced a few by hand."""
    after = own_gradient(update)
    before = {name: sketch for name, sketch in only(update.unclipped, after).items() if sketch.any()}
    if not before:
        return 0.0
    factor = statistics.median_low(norm(after[name]) / norm(sketch) for name, sketch in before.items())
    fits = [norm(after[name] - factor * before[name]) <= TENSOR_FLOOR * norm(after[name]) for name in before]
    return factor if 2 * sum(fits) > len(fits) else 0.0
