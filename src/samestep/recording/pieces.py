"""Arithmetic on a Piece: where its values lie in the whole tensor, and what they add to that tensor's sketch."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.recording.events import Piece
from samestep.recording.sketch import sketch

VALUES_AT_ONCE = 1 << 21  # a piece is spread out in blocks of about this size, and never over the whole tensor

Shape = tuple[int, ...]
Stretches = tuple[tuple[int, int], ...]


def all_of(whole: Shape) -> Piece:
    """For a tensor that some ranks hold whole, and the others not at all."""
    return Piece(whole, (0,) * len(whole))


def at_positions(whole: Shape, by_axis: Sequence[np.ndarray]) -> Piece:
    """The piece that has these positions along each axis."""
    stretches = tuple(map(_stretches, by_axis))
    start = tuple(along[0][0] if along else 0 for along in stretches)
    return Piece(whole, start, stretches if any(len(along) > 1 for along in stretches) else ())


def _stretches(positions: np.ndarray) -> Stretches:
    runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
    return tuple((int(run[0]), len(run)) for run in runs if len(run))


def _by_axis(piece: Piece, shape: Shape) -> tuple[Stretches, ...]:
    return piece.stretches or tuple(((start, length),) for start, length in zip(piece.start, shape))


def _positions(stretches: Stretches) -> np.ndarray:
    return np.concatenate([np.arange(start, start + length) for start, length in stretches or ((0, 0),)])


def _index(by_axis: Sequence[Stretches]) -> tuple[Any, ...]:
    if all(len(along) == 1 for along in by_axis):
        return tuple(slice(start, start + length) for ((start, length),) in by_axis)
    return np.ix_(*map(_positions, by_axis))


def index(piece: Piece, shape: Shape) -> tuple[Any, ...]:
    """Picks a piece of this shape out of the whole tensor, which must be flattened for a flat piece."""
    if piece.within:
        places = np.unravel_index(np.arange(piece.offset, piece.offset + shape[0]), piece.within)
        return tuple(_positions(along)[own] for along, own in zip(_by_axis(piece, piece.within), places))
    return _index(_by_axis(piece, shape))


def take(piece: Piece, shape: Shape, whole: np.ndarray) -> np.ndarray:
    return (whole.reshape(-1) if piece.flat else whole)[index(piece, shape)]


def sketch_of(piece: Piece, array: np.ndarray, dtype: str) -> np.ndarray:
    """The sketch of the whole tensor, were it zero outside the piece."""
    if piece.within:
        padded = np.zeros(math.prod(piece.within), array.dtype)
        padded[piece.offset : piece.offset + len(array)] = array
        array = padded.reshape(piece.within)
    size = math.prod(piece.whole)
    if piece.flat or not array.ndim or not array.size:
        return sketch(array, dtype, piece.start[0] if piece.flat else 0, size) * np.float32(piece.share)
    rows, *others = _by_axis(piece, array.shape)
    row_size = math.prod(piece.whole[1:])
    has_whole_rows = all(along == ((0, length),) for along, length in zip(others, piece.whole[1:]))
    at_once = len(array) if has_whole_rows else max(1, VALUES_AT_ONCE // row_size)
    total, done = sketch(array[:0], dtype, 0, size), 0
    for start, length in rows:
        for first in range(0, length, at_once):
            block = array[done + first : done + min(length, first + at_once)]
            if not has_whole_rows:
                block = _spread(block, others, piece.whole[1:])
            with np.errstate(all="ignore"):
                total = total + sketch(block, dtype, (start + first) * row_size, size)
        done += length
    return total * np.float32(piece.share)


def _spread(rows: np.ndarray, others: Sequence[Stretches], row_shape: Shape) -> np.ndarray:
    whole_rows = np.zeros((len(rows), *row_shape), rows.dtype)
    whole_rows[_index([((0, len(rows)),), *others])] = rows
    return whole_rows
