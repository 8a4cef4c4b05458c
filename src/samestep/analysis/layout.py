"""Where each rank's values lie in the tensors of one device. Values in the same place are copies, and must be equal."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from samestep.recording.events import Blob, Sketches, Update, Value

Region = tuple[tuple[int, ...], tuple[int, ...]] | None  # a piece's start and shape, or None for the whole tensor


class Layout:
    def __init__(self, by_rank: Sequence[Mapping[str, Value]]) -> None:
        self._by_rank = by_rank

    @staticmethod
    def of_gradients(updates: Sequence[Update]) -> "Layout":
        return Layout([update.gradients for update in updates])

    @property
    def has_pieces(self) -> bool:
        return any(value.piece for values in self._by_rank for value in values.values())

    def is_split(self, name: str) -> bool:
        return any(name in values and values[name].piece for values in self._by_rank)

    def copies(self, name: str) -> list[list[int]]:
        """For each distinct place in a tensor, the ranks that hold it, or should."""
        by_place: dict[Region, list[int]] = defaultdict(list)
        is_split = self.is_split(name)
        for rank, values in enumerate(self._by_rank):
            if name in values:
                by_place[_region(values[name])].append(rank)
            elif not is_split:
                by_place[None].append(rank)
        return list(by_place.values())

    def covers(self, name: str) -> bool:
        """Whether the pieces hold as many values as the whole tensor has."""
        pieces = self._distinct(name)
        return sum(math.prod(value.blob.shape) for value in pieces) == math.prod(pieces[0].whole_shape)

    def whole(self, sketches_by_rank: Sequence[Sketches] | None = None) -> Sketches:
        """Each tensor's sketch as one device would have it, with each place taken from the first rank that has it.

        The sketches are the values' own, unless others of the same tensors are given.
        """
        if sketches_by_rank is None:
            sketches_by_rank = [{name: value.sketch for name, value in values.items()} for values in self._by_rank]
        found: Sketches = {}
        for name in dict.fromkeys(name for sketches in sketches_by_rank for name in sketches):
            holders = [[rank for rank in ranks if name in sketches_by_rank[rank]] for ranks in self.copies(name)]
            pieces = [sketches_by_rank[ranks[0]][name] for ranks in holders if ranks]
            with np.errstate(all="ignore"):
                found[name] = pieces[0] if len(pieces) == 1 else np.array(pieces, np.float64).sum(0)
        return found

    def assemble(self, name: str, load: Callable[[Blob], np.ndarray]) -> np.ndarray:
        """The whole tensor itself."""
        pieces = self._distinct(name)
        arrays = [load(value.blob) for value in pieces]
        if pieces[0].piece is None:
            return arrays[0]
        whole = np.zeros(pieces[0].whole_shape, arrays[0].dtype)
        for value, array in zip(pieces, arrays):
            start = value.piece.start if value.piece else ()
            whole[tuple(slice(first, first + size) for first, size in zip(start, array.shape))] = array
        return whole

    def _distinct(self, name: str) -> list[Value]:
        held = (values[name] for values in reversed(self._by_rank) if name in values)
        return list({_region(value): value for value in held}.values())


def _region(value: Value) -> Region:
    return (value.piece.start, value.blob.shape) if value.piece else None
