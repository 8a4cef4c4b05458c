"""Lining up what the shards saw with what one device sees, and joining their tensors."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Shape = tuple[int, ...]
MAX_TOWERS = 16
SAME_INPUT = 1e-5  # of the largest value: about a hundred float32 roundings


def batch_axis(parts: Sequence[Shape], whole: Shape) -> int | None:
    """The axis along which the parts' sizes add up to the whole's. Other axes may be padded."""
    if any(len(part) != len(whole) for part in parts):
        return None
    for axis, size in enumerate(whole):
        fits = all(part[other] <= whole[other] for part in parts for other in range(len(whole)) if other != axis)
        if fits and sum(part[axis] for part in parts) == size:
            return axis
    return None


def in_turn(stream: Sequence[T], num_own: int) -> list[list[T]]:
    """One process's items, cut into those of towers that ran in turn and each made as many as one device."""
    whole = num_own and len(stream) % num_own == 0
    return [list(stream[i : i + num_own]) for i in range(0, len(stream), num_own)] if whole else [list(stream)]


def line_up(streams: Sequence[Sequence[T]], index: int, whole: Shape, shape: Callable[[T], Shape]) -> list[T]:
    """The items that together stand for one device's `index`-th item. A stream is one rank's or tower's items.

    Hand-written towers run in turn in one process, so they share a stream, which is cut where the sizes add up.
    """
    if len(streams) == 1:
        for num_towers in range(1, MAX_TOWERS + 1):
            per_tower, rest = divmod(len(streams[0]), num_towers)
            if rest or index >= per_tower:
                continue
            parts = [tower[index] for tower in in_turn(streams[0], per_tower)]
            if batch_axis([shape(part) for part in parts], whole) is not None:
                return parts
    return [stream[index] for stream in streams if index < len(stream)]


def join(parts: Sequence[np.ndarray], onto: np.ndarray, right_aligned: bool = False) -> np.ndarray | None:
    """A copy of `onto` with the parts laid over it, or None if they do not fit. Padding keeps `onto`'s values."""
    axis = batch_axis([part.shape for part in parts], onto.shape)
    if axis is None:
        return None
    joined, start = onto.copy(), 0
    for part in parts:
        window = [
            slice(whole - size, whole) if right_aligned else slice(size) for size, whole in zip(part.shape, onto.shape)
        ]
        window[axis] = slice(start, start + part.shape[axis])
        joined[tuple(window)] = part
        start += part.shape[axis]
    return joined


def close(one: np.ndarray, other: np.ndarray) -> bool:
    """Equal, but for what rounding does to a float computed in a batch of another size."""
    if one.shape != other.shape:
        return False
    if one.dtype.kind != "f" or not one.size:
        return bool(np.array_equal(one, other))
    scale = float(np.abs(np.nan_to_num(other, posinf=0, neginf=0)).max())
    return bool(np.allclose(one, other, rtol=0, atol=SAME_INPUT * scale, equal_nan=True))


def row_keys(parts: Sequence[np.ndarray], whole: np.ndarray, right_aligned: bool) -> tuple[list[int], list[int]] | None:
    """A hash of each row of the parts, and of the whole, if the whole has the same rows in some order.

    Only the stretch that every part has is read, since the rest may be padding.
    """
    axis = batch_axis([part.shape for part in parts], whole.shape)
    if axis is None:
        return None
    widths = np.min([part.shape for part in parts], axis=0)

    def keys(array: np.ndarray) -> list[int]:
        window = [
            slice(size - width, size) if right_aligned else slice(width) for size, width in zip(array.shape, widths)
        ]
        window[axis] = slice(None)
        return [hash(row.tobytes()) for row in np.moveaxis(array[tuple(window)], axis, 0)]

    theirs, own = [key for part in parts for key in keys(part)], keys(whole)
    return (theirs, own) if sorted(theirs) == sorted(own) else None


def positions(items: Sequence[Hashable], wanted: Sequence[Hashable]) -> list[int] | None:
    """Where in `items` each wanted one is, if the two differ in their order only."""
    places: dict[Hashable, deque[int]] = defaultdict(deque)
    for index, item in enumerate(items):
        places[item].append(index)
    found = [places[item].popleft() for item in wanted if places[item]]
    return found if len(found) == len(items) == len(wanted) else None


def reorder(array: np.ndarray, axis: int, order: Sequence[int]) -> np.ndarray:
    """Takes rows in this order. An axis that has several entries for each row keeps them together."""
    per_row, rest = divmod(array.shape[axis], len(order))
    if rest or not per_row:
        return array
    return array.take((np.array(order)[:, None] * per_row + np.arange(per_row)).reshape(-1), axis)
