"""How many samples the ranks train on between them, and how many one device would, left to itself."""

from collections.abc import Sequence
from typing import NamedTuple

from samestep.analysis import samples
from samestep.recording.reader import Process, Recording


class BatchSizes(NamedTuple):
    on_all_ranks: int
    on_one_device: int

    @property
    def differ(self) -> bool:
        return self.on_all_ranks != self.on_one_device


def of_a_batch(ranks: Sequence[Process], reference: Recording, one_by_one: bool) -> BatchSizes | None:
    if not reference.ranks:
        return None
    passes = samples.first_epoch(ranks)
    if passes and passes[0].epoch.batched:
        return _from_loaders(ranks, passes, reference.ranks[0], len(ranks) if one_by_one else 1)
    rows = sum(samples.first_step_rows(reference.ranks[0]))
    if not rows or len(ranks) == 1:
        return None
    if reference.notes("widened"):
        rows //= len(ranks)
    return BatchSizes(sum(sum(samples.first_step_rows(rank)) for rank in ranks), rows)


def of_an_update(ranks: Sequence[Process], sizes: BatchSizes) -> BatchSizes:
    """With all its micro-batches."""
    passes = samples.first_epoch(ranks)
    if not passes or not passes[0].epoch.batched:
        return sizes
    count = samples.batches_per_step(ranks[0], passes[0].epoch.key)
    return BatchSizes(sizes.on_all_ranks * count, sizes.on_one_device * count)


def _from_loaders(
    ranks: Sequence[Process], passes: list[samples.Pass], one: Process, num_micro_batches: int
) -> BatchSizes | None:
    key = passes[0].epoch.key
    alone = samples.find_pass(one, key)
    if alone is None:
        return None
    size = alone.epoch.batch_size
    if not size and alone.order:
        size = alone.order.indices.size // alone.order.num_batches
    if not size:
        return None
    local_sizes = [len(entry.fetches[0].samples) for entry in passes]
    return BatchSizes(local_sizes[0] if samples.is_sliced(ranks, key) else sum(local_sizes), size * num_micro_batches)
