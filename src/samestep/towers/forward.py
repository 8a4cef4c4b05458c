"""Runs the user's function on this rank's part of a batch: tower by tower, and micro-batch by micro-batch."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samestep.towers import batches, collectives
from samestep.towers.batches import Shares
from samestep.towers.coupling import Coupling
from samestep.towers.loader import Placement, shares_of
from samestep.towers.losses import LossesByRow
from samestep.towers.seeding import derive, seeded

Function = Callable[[nn.Module, Any], Any]


@dataclass(frozen=True)
class MicroBatchResult:
    """What the function returned for one micro-batch."""

    result: Any
    last: bool
    counts: bool  # false for a stand-in sample
    is_coupled: bool  # its backward pass may have collectives


@dataclass
class Forward:
    model: nn.Module
    placement: Placement
    device: torch.device
    micro_batch: int | None
    autocast: torch.dtype | None
    coupling: Coupling | None = None

    def tower(
        self, function: Function, batch: Any, tower: int, key: tuple[Any, ...]
    ) -> Generator[MicroBatchResult, None, None]:
        """The caller runs each piece's backward pass while this is suspended, so BatchNorm and seeds still apply."""
        shares = shares_of(batch)
        if shares is None and self.placement.fixed:
            raise TypeError(
                f"with towers={self.placement.num_towers}, "
                "pass the batch just as towers.loader() or towers.split() gave it"
            )
        idle = shares is not None and tower not in shares.by_tower
        idle_ranks = shares is not None and not self.placement.fixed and shares.global_size < collectives.world_size()
        self.coupling = Coupling(self.device, self._refusal(), idle_ranks, idle)
        if idle and not self.coupling.announce():
            return
        pieces = self._micro_batches(_rows_of_tower(batch, shares, tower))
        with seeded(derive(*key, tower), self.device), self.coupling.active():
            for index, piece in enumerate(pieces, start=1):
                with self._precision(), self._determinism():
                    result = function(self.model, batches.to_device(piece, self.device))
                self.coupling.announce()
                yield MicroBatchResult(result, index == len(pieces), not idle, is_coupled=bool(self.coupling.sent))

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.autocast) if self.autocast else nullcontext()

    def _determinism(self) -> AbstractContextManager[Any]:
        return LossesByRow() if self.placement.fixed and self.device.type == "cuda" else nullcontext()

    def _micro_batches(self, batch: Any) -> list[Any]:
        limit = self.micro_batch
        if not limit or (size := batches.num_rows(batch)) <= limit:
            return [batch]
        return [batches.rows(batch, range(start, start + limit)) for start in range(0, size, limit)]

    def _refusal(self) -> str:
        if self.placement.fixed:
            return (
                f"towers={self.placement.num_towers} runs each tower by itself. "
                "Leave `towers` out, or use GroupNorm or a frozen BatchNorm"
            )
        if self.micro_batch:
            return "micro_batch cuts it up, which would change the result. Leave micro_batch out"
        return ""


def _rows_of_tower(batch: Any, shares: Shares | None, tower: int) -> Any:
    if shares is None:
        return batch
    if tower not in shares.by_tower:
        return shares.stand_in
    # Unless the towers are fixed, the script got this rank's rows, and may have changed or repacked them.
    return shares.by_tower[tower] if shares is batch else batch


def add_pair(figures: torch.Tensor, total: Any, count: Any) -> None:
    """Adds a sum and its count to a tensor of two, without waiting for the device."""
    for column, value in enumerate((total, count)):
        figures[column] += value.detach().reshape(()) if torch.is_tensor(value) else value


def sum_and_count(result: Any, what: str) -> tuple[Any, Any]:
    """Checks what a loss or metric returned."""
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(
            f"the {what} must return a sum and its count, as in "
            f'`F.cross_entropy(logits, y, reduction="sum"), len(y)`; it returned a {type(result).__name__}. '
            "A mean cannot be combined exactly across shards of different sizes"
        )
    for name, value in zip(("sum", "count"), result):
        if isinstance(value, bool) or torch.as_tensor(value).numel() != 1:
            raise TypeError(f"the {what}'s {name} must be one number, not {getattr(value, 'shape', value)}")
    if getattr(result[1], "requires_grad", False):
        raise TypeError(f"the {what}'s count must not depend on the weights; is it the sum that comes first?")
    return result[0], result[1]
