"""Follows which of the ranks' rows each row of the reference is, where it holds them in another order.

A collate_fn that sorts by length does that, and so does a batch that the ranks cut by stride.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samestep.analysis.joining import batch_axis, join, positions, reorder, row_keys
from samestep.recording.events import Match

MAX_ROWS = 1 << 16  # each is hashed in Python
RowKeys = tuple[list[Any], list[Any]]  # on the ranks, and here


class RowOrder:
    def __init__(self) -> None:
        self.right_aligned = False
        self._order: list[int] | None = None
        # By the number of rows: what the tensors of this forward pass held in each row, on the ranks and here.
        self._seen: dict[int, RowKeys] = {}

    def next_batch(self) -> None:
        """The order itself stays, since activation checkpointing draws again in the backward pass."""
        self._seen.clear()

    def next_step(self) -> None:
        self._seen.clear()
        self._order = None

    def expect(self, order: list[int]) -> None:
        """The replay itself put the rows in this order, so even draws before the model can follow them."""
        self._order = order

    def join(self, parts: Sequence[np.ndarray], onto: np.ndarray) -> np.ndarray | None:
        axis = batch_axis([part.shape for part in parts], onto.shape)
        if axis is None or self._order is None or len(parts) == 1:
            return join(parts, onto, self.right_aligned)
        joined = join(parts, reorder(onto, axis, np.argsort(self._order).tolist()), self.right_aligned)
        return None if joined is None else reorder(joined, axis, self._order)

    def learn(self, parts: Sequence[np.ndarray], own: np.ndarray, to_model: bool) -> Match:
        """Whether `own` has the parts' rows, and in an order that this forward pass's other tensors have too."""
        axis = batch_axis([part.shape for part in parts], own.shape)
        if len(parts) == 1 or axis is None or own.shape[axis] > MAX_ROWS:
            return "differs"
        found = self._same_rows(parts, own, axis)
        if found is None:
            return "differs"
        keys, right_aligned = found
        earlier = self._seen.get(own.shape[axis])
        rows = (list(zip(earlier[0], keys[0])), list(zip(earlier[1], keys[1]))) if earlier else keys
        order = positions(*rows)
        if order is None:
            return "misaligned"
        is_reordered = order != sorted(order)
        if to_model and (not self._seen or len(order) == len(self._order or order)):
            self._order = order if is_reordered else None
        self._seen[len(order)] = rows
        if is_reordered:
            self.right_aligned = right_aligned
        return "reordered"

    def _same_rows(self, parts: Sequence[np.ndarray], own: np.ndarray, axis: int) -> tuple[RowKeys, bool] | None:
        """If `own` has the parts' rows in some order: a key for each row of both, and whether they align right."""
        for right_aligned in (self.right_aligned, not self.right_aligned):
            if keys := row_keys(parts, own, right_aligned):
                return (keys, right_aligned) if _end_alike(parts, own, axis, keys, right_aligned) else None
        return None


def _end_alike(parts: Sequence[np.ndarray], own: np.ndarray, axis: int, keys: RowKeys, right_aligned: bool) -> bool:
    """The keys cover only the stretch that all parts have. Rows with equal keys cannot be told apart, and pass."""
    order = positions(*keys)
    joined = join(parts, reorder(own, axis, np.argsort(order).tolist()), right_aligned) if order else None
    if not order or joined is None:
        return False
    return len(set(keys[0])) < len(order) or np.array_equal(reorder(joined, axis, order), own)
