"""Global batches whose samples and order do not depend on the number of ranks."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from samestep.towers import batches
from samestep.towers.batches import Shares
from samestep.towers.seeding import derive, seeded

# The last few batches, since loaders may be read side by side.
_handed_out: deque[tuple[list[Any], Shares]] = deque(maxlen=3)


@dataclass(frozen=True)
class Placement:
    """Which towers this rank runs. Unless their number is fixed, each rank is one tower."""

    num_towers: int
    own: range
    fixed: bool

    def cut(self, size: int, load: Callable[[range, int], Any]) -> Shares:
        """`load` makes a batch of some rows of the global one, for a tower."""
        wanted = {tower: batches.share(size, self.num_towers, tower) for tower in self.own}
        by_tower = {tower: load(rows, tower) for tower, rows in wanted.items() if rows}
        if by_tower or self.fixed:
            return Shares(size, by_tower)
        return Shares(size, by_tower, stand_in=load(range(1), 0))


@dataclass
class _Batches:
    """A map-style dataset's batches, numbered on through the epochs, so that workers need no state."""

    dataset: Any
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    placement: Placement
    _orders: dict[int, Sequence[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        num_full, rest = divmod(len(self.dataset), self.batch_size)
        return num_full + 1 if rest and not self.drop_last else num_full

    def _order(self, epoch: int) -> Sequence[int]:
        if epoch not in self._orders:
            size = len(self.dataset)
            generator = torch.Generator().manual_seed(self.seed + epoch)
            self._orders = {epoch: torch.randperm(size, generator=generator).numpy() if self.shuffle else range(size)}
        return self._orders[epoch]

    def __getitem__(self, number: int) -> dict[str, Any]:
        epoch, position = divmod(number, len(self))
        indices = self._order(epoch)[position * self.batch_size : (position + 1) * self.batch_size]

        def load(rows: range, tower: int) -> Any:
            with seeded(derive(self.seed, epoch, position, tower)):
                return self.collate([self.dataset[int(indices[row])] for row in rows])

        return vars(self.placement.cut(len(indices), load))  # a dict, which pin_memory can look into


def _unchanged(value: Any) -> Any:
    return value


class Loader:
    """Made by `Towers.loader`. `epoch` and `position` say where the next batch comes from."""

    def __init__(
        self,
        dataset: Any,
        placement: Placement,
        batch_size: int,
        shuffle: bool,
        seed: int,
        drop_last: bool,
        collate_fn: Callable[[list[Any]], Any] | None,
        worker_options: dict[str, Any],
        steps_taken: Callable[[], int],
    ) -> None:
        self._streaming = isinstance(dataset, IterableDataset)
        if batch_size < 1:
            raise ValueError(f"batch_size is the global batch, and must be at least 1, not {batch_size}")
        if self._streaming and shuffle:
            raise ValueError("an IterableDataset has no indices to shuffle: shuffle inside it, and pass shuffle=False")
        if taken := {"sampler", "batch_sampler", "generator", "in_order"}.intersection(worker_options):
            raise ValueError(f"Towers decides the order itself, so it takes no {taken.pop()}: pass shuffle and seed")
        self.dataset = dataset
        self.batch_size = batch_size
        self.epoch = self.position = 0
        self._interrupted = False
        self._steps_taken = steps_taken
        self._batches = _Batches(
            dataset, batch_size, shuffle, seed, drop_last, collate_fn or default_collate, placement
        )
        self._numbers: list[int] = []
        self._generator = torch.Generator()
        if self._streaming:
            options = {"dataset": dataset, "batch_size": batch_size, "drop_last": drop_last}
        else:
            options = {"dataset": self._batches, "batch_size": None, "sampler": self._numbers}
        self._loader = DataLoader(**options, collate_fn=_unchanged, generator=self._generator, **worker_options)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        if self._interrupted:  # the script left the last epoch early
            self._next_epoch()
        self._interrupted = True
        self._generator.manual_seed(derive(self._batches.seed, self.epoch))
        start = self.position
        steps_before = self._steps_taken()
        source = self._stream if self._streaming else self._indexed
        try:
            for shares in source():
                self.position += 1
                yield hand_out(shares, self._batches.placement)
        except GeneratorExit:
            if self._steps_taken() == steps_before:  # only a peek
                self.position = start
                self._interrupted = False
            raise
        self._next_epoch()
        self._interrupted = False

    def _next_epoch(self) -> None:
        self.epoch += 1
        self.position = 0

    def _indexed(self) -> Iterator[Shares]:
        self._numbers[:] = range(self.epoch * len(self) + self.position, (self.epoch + 1) * len(self))
        return (Shares(**fields) for fields in self._loader)

    def _stream(self) -> Iterator[Shares]:
        """Every rank reads the whole stream, and collates its own rows of each batch."""
        seed = self._batches.seed
        start = self.position
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        with seeded(derive(seed, self.epoch)):
            stream = iter(self._loader)
        for position in itertools.count():
            with seeded(derive(seed, self.epoch, position)):
                samples = next(stream, None)
            if samples is None:
                return

            def load(rows: range, tower: int, samples: list[Any] = samples, position: int = position) -> Any:
                with seeded(derive(seed, self.epoch, position, tower)):
                    return self._batches.collate(samples[rows.start : rows.stop])

            if position >= start:
                yield self._batches.placement.cut(len(samples), load)

    def _settings(self) -> dict[str, Any]:
        size = None if self._streaming else len(self.dataset)
        return {"samples": size, **{key: getattr(self._batches, key) for key in ("batch_size", "shuffle", "seed")}}

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self.position, "settings": self._settings()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["settings"] != self._settings():
            raise ValueError(f"the checkpoint's loader had {state['settings']}, and this one has {self._settings()}")
        self.epoch = state["epoch"]
        self.position = state["position"]
        self._interrupted = False


def hand_out(shares: Shares, placement: Placement) -> Any:
    """This rank's rows as an ordinary batch. With fixed towers, each was collated apart, so they stay apart."""
    if placement.fixed:
        return shares
    batch = next(iter(shares.by_tower.values())) if shares.by_tower else batches.rows(shares.stand_in, range(0))
    _handed_out.append((batches.columns(batch), shares))
    return batch


def shares_of(batch: Any) -> Shares | None:
    """What is known of a batch that holds a tensor from a loader or from `Towers.split`, however it is packed."""
    if isinstance(batch, Shares):
        return batch
    own = set(map(id, batches.columns(batch)))
    return next((shares for columns, shares in reversed(_handed_out) if own.intersection(map(id, columns))), None)
