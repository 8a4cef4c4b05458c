"""Finds which positions of a weight's axis each rank holds, where its shard is a plain tensor.

A wrong order looks exactly like a fault, so an order that nothing has shown is marked as assumed.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from samestep.recording.events import Usage
from samestep.recording.store import row_digests

Section = tuple[int, int]  # its length on a rank, and on one device


class Order(NamedTuple):
    positions: list[np.ndarray]  # for each rank of the group
    is_assumed: bool
    num_sections: int = 1


def split_axis(shapes: Sequence[tuple[int, ...]], whole: tuple[int, ...]) -> int | None:
    """The one axis along which the shards are not as long as the whole."""
    axes = {axis for shape in shapes for axis, (own, length) in enumerate(zip(shape, whole)) if own != length}
    return axes.pop() if len(axes) == 1 and all(len(shape) == len(whole) for shape in shapes) else None


def by_values(shards: Sequence[np.ndarray], whole: np.ndarray, axis: int) -> Order | None:
    """If the ranks were dealt the rows that one device starts from, and no two of those are alike."""
    places = {row: place for place, row in enumerate(_rows(whole, axis))}
    found = [[places.get(row, -1) for row in _rows(shard, axis)] for shard in shards]
    if {place for own in found for place in own} != set(range(whole.shape[axis])):
        return None
    return Order([np.array(own, np.int64) for own in found], is_assumed=False)


def _rows(array: np.ndarray, axis: int) -> list[int]:
    return row_digests(np.moveaxis(array, axis, 0)).tolist()


def by_usage(
    lengths: Sequence[int], whole: int, axis: int, theirs: Sequence[list[Usage]], alone: list[Usage]
) -> Order | None:
    """Each section that the script cuts is dealt out to the ranks by itself. None if the lengths do not add up."""
    by_rank = [_sections(length, whole, axis, own, alone) for length, own in zip(lengths, theirs)]
    known = [sections for sections in by_rank if sections]
    if len(known) == len(by_rank) and len(set(map(len, known))) == 1 and (positions := _dealt(known)):
        return Order(positions, is_assumed=False, num_sections=len(known[0]))
    positions = _dealt([[(length, whole)] for length in lengths])
    return Order(positions, is_assumed=True) if positions else None


def _sections(length: int, whole: int, axis: int, own: list[Usage], alone: list[Usage]) -> list[Section]:
    """Empty if the use does not show them."""
    if not own or not alone:
        return []
    ways = {usage.how for usage in own}
    if own[0].axis != axis:
        return [] if "picked" in ways else _of_the_input(length, whole, own, alone)
    if ways & {"reordered", "gathered"} or not ways & {"stretch", "view", "whole"}:
        return []
    bounds, bounds_alone = _bounds(own, length), _bounds(alone, whole)
    if len(bounds) != len(bounds_alone):
        return []
    found = []
    for stretch, stretch_alone in zip(bounds, bounds_alone):
        count = _num_in_view(_view(own, stretch), _view(alone, stretch_alone), stretch_alone[1])
        found += [(stretch[1] // count, stretch_alone[1] // count)] * count
    return found


def _of_the_input(length: int, whole: int, own: list[Usage], alone: list[Usage]) -> list[Section]:
    joined = [next((usage.shape for usage in side if usage.how == "joined"), ()) for side in (own, alone)]
    if not any(joined):
        return [(length, whole)]
    return list(zip(*joined)) if len(joined[0]) == len(joined[1]) else []


def _bounds(usages: list[Usage], length: int) -> list[tuple[int, int]]:
    """The start and length of each stretch between two cuts."""
    stretches = [usage for usage in usages if usage.how == "stretch"]
    cuts = sorted({0, length, *(end for usage in stretches for end in (usage.start, usage.start + usage.length))})
    return [(start, end - start) for start, end in itertools.pairwise(cuts)]


def _view(usages: list[Usage], stretch: tuple[int, int]) -> tuple[int, ...]:
    return next((u.shape for u in usages if u.how == "view" and (u.start, u.length) == stretch), ())


def _num_in_view(shape: tuple[int, ...], shape_alone: tuple[int, ...], length_alone: int) -> int:
    """The axes before the one that is shorter on a rank count the sections."""
    inner = 1
    for size, size_alone in zip(reversed(shape), reversed(shape_alone)):
        inner *= size_alone
        if size != size_alone:
            return 1 if length_alone % inner else length_alone // inner
    return 1


def _dealt(by_rank: list[list[Section]]) -> list[np.ndarray] | None:
    """Neighbours share their part of a section that is too short for all ranks, as key heads may be."""
    found: list[list[np.ndarray]] = [[] for _ in by_rank]
    start = 0
    for section in zip(*by_rank):
        lengths, whole = [length for length, _ in section], section[0][1]
        num_sharing, rest = divmod(sum(lengths), whole) if whole else (0, 0)
        if rest or not num_sharing or (num_sharing > 1 and (len(set(lengths)) > 1 or len(lengths) % num_sharing)):
            return None
        for rank, length in enumerate(lengths):
            first = start + sum(lengths[: rank // num_sharing])
            found[rank].append(np.arange(first, first + length))
        start += whole
    return [np.concatenate(parts) for parts in found]
