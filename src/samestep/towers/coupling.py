"""What lets a sample on one rank affect a sample on another: `sum`, `gather` and BatchNorm."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import ClassVar

import torch
import torch.distributed as dist

from samestep.towers import collectives
from samestep.towers.batchnorm import global_batch_norm, replacing_batch_norm


class Coupling:
    """One rank's part in the collectives of one forward and backward pass."""

    current: ClassVar["Coupling | None"] = None

    def __init__(self, device: torch.device, refusal: str = "", idle_ranks: bool = False, idle: bool = False) -> None:
        self._device = device
        self._refusal = refusal
        self._must_announce = idle_ranks
        self._idle = idle
        self.sent: list[torch.Tensor] = []  # kept to tell which rank sent a NaN first

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as stack:
            if collectives.world_size() > 1 or self._refusal:
                total = partial(self.sum, what="BatchNorm in training mode")
                stack.enter_context(replacing_batch_norm(partial(global_batch_norm, total)))
            Coupling.current = self
            try:
                yield
            finally:
                Coupling.current = None

    def announce(self, needed: bool = False) -> bool:
        """Rank 0, which always has samples, tells the ranks without any whether this pass has collectives."""
        if not self._must_announce:
            return needed
        self._must_announce = False
        flag = torch.tensor([int(needed)], device=self._device)
        dist.broadcast(flag, src=0)
        return bool(flag)

    def _send(self, local: torch.Tensor, what: str) -> None:
        if self._refusal:
            raise ValueError(f"{what} needs the whole batch at once, but {self._refusal}")
        self.announce(True)
        self.sent.append(local.detach())

    def sum(self, local: torch.Tensor, what: str = "towers.sum") -> torch.Tensor:
        # A stand-in sample adds nothing, but stays in the graph, so that this rank joins the backward collective.
        own = local.where(local.new_zeros((), dtype=torch.bool), 0) if self._idle else local
        self._send(own, what)
        return collectives.total(own)

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        own = local[:0] if self._idle else local
        self._send(own, "towers.gather")
        return collectives.gather(own)

    def offset(self, local: torch.Tensor) -> int:
        own = local[:0] if self._idle else local
        self._send(own, "towers.offset")
        if collectives.world_size() == 1:
            return 0
        counts = collectives.row_counts(own)  # a collective, so an idle rank takes part too
        return 0 if self._idle else sum(counts[: collectives.rank()])

    def first_non_finite(self) -> int:
        """The number of the first collective that this rank sent a NaN or Inf into."""
        return next((index for index, tensor in enumerate(self.sent) if not tensor.isfinite().all()), len(self.sent))
