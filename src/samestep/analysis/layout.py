"""Where each rank's values lie in the tensors of one device. Values in the same place are copies, and must be equal."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from samestep.recording import pieces
from samestep.recording.events import Blob, Piece, Sketches, Update, Value
from samestep.recording.sketch import as_float32

Region = tuple[Piece, tuple[int, ...]] | None  # a piece and its shape, or None for the whole tensor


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
        held = [value for value in self._distinct(name) if not (value.piece and value.piece.term)]
        return bool(held) and sum(math.prod(value.blob.shape) for value in held) == math.prod(held[0].whole_shape)

    def any_value(self, name: str) -> Value | None:
        """That of the first rank which has one."""
        return next((values[name] for values in self._by_rank if name in values), None)

    def is_held(self, name: str) -> bool:
        """Whether every rank that should have a value has one."""
        if self.is_split(name):
            return self.covers(name)
        return all(name in values for values in self._by_rank)

    def whole(self, sketches_by_rank: Sequence[Sketches] | None = None) -> Sketches:
        """Each tensor's sketch as one device would have it, with each place taken from the first rank that has it.

        The sketches are the values' own, unless others of the same tensors are given.
        """
        if sketches_by_rank is None:
            sketches_by_rank = [{name: value.sketch for name, value in values.items()} for values in self._by_rank]
        found: Sketches = {}
        for name in dict.fromkeys(name for sketches in sketches_by_rank for name in sketches):
            holders = [[rank for rank in ranks if name in sketches_by_rank[rank]] for ranks in self.copies(name)]
            terms = [sketches_by_rank[ranks[0]][name] for ranks in holders if ranks]
            with np.errstate(all="ignore"):
                found[name] = terms[0] if len(terms) == 1 else np.array(terms, np.float64).sum(0)
        return found

    def assemble(self, name: str, load: Callable[[Blob], np.ndarray]) -> np.ndarray:
        """The whole tensor itself."""
        held = [(value.piece, load(value.blob)) for value in self._distinct(name)]
        placed = [(piece, array) for piece, array in held if piece]
        if len(placed) < len(held):
            return next(array for piece, array in held if piece is None)
        is_sum = any(piece.term for piece, _ in placed)
        are_bits = is_sum and self._distinct(name)[0].blob.dtype == "bfloat16"
        whole = np.zeros(placed[0][0].whole, np.float32 if are_bits else placed[0][1].dtype)
        for piece, array in placed:
            target, place = whole.reshape(-1) if piece.flat else whole, pieces.index(piece, array.shape)
            if is_sum:
                target[place] += piece.share * (as_float32(array, "bfloat16") if are_bits else array)
            else:
                target[place] = array
        return whole

    def _distinct(self, name: str) -> list[Value]:
        held = (values[name] for values in reversed(self._by_rank) if name in values)
        return list({_region(value): value for value in held}.values())


def _region(value: Value) -> Region:
    return (value.piece, value.blob.shape) if value.piece else None
