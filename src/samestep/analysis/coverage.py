"""How an epoch on all ranks together compares with one device's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samestep.analysis import samples
from samestep.analysis.samples import Pass
from samestep.recording.events import Census
from samestep.recording.reader import Process

FEW_TWINS = 0.02  # real data holds some samples twice, and those are no repeats
SAMPLING_LUCK = 0.9  # how far two draws with replacement may differ in their share of distinct samples


@dataclass(frozen=True)
class Reading:
    """An epoch's samples, counted."""

    num_read: int
    num_distinct: int

    @staticmethod
    def of(read: np.ndarray) -> "Reading":
        in_order = np.sort(read)
        return Reading(read.size, read.size - int(np.count_nonzero(in_order[1:] == in_order[:-1])))

    def but_for(self, num_twins: int) -> "Reading":
        return Reading(self.num_read, min(self.num_read, self.num_distinct + num_twins))

    @property
    def num_repeats(self) -> int:
        return self.num_read - self.num_distinct


@dataclass(frozen=True)
class Coverage:
    on_all_ranks: Reading
    on_one_device: Reading | None
    global_batch: int
    is_assumed_disjoint: bool = False  # each rank has a dataset of its own, and not all of it could be read

    def is_a_remainder(self, count: int, of: int) -> bool:
        """Whether so few samples are what padding or dropping the last batch comes to. Half a tiny dataset is not."""
        return count < self.global_batch and count < of / 2

    @property
    def one_device_never_repeats(self) -> bool:
        return self.on_one_device is not None and not self.on_one_device.num_repeats

    @property
    def is_as_varied_as_one_device(self) -> bool:
        """A sampler may repeat each sample on purpose, and deal the copies to several ranks."""
        together, alone = self.on_all_ranks, self.on_one_device
        if alone is None or not alone.num_repeats:
            return False
        return together.num_distinct / together.num_read > SAMPLING_LUCK * alone.num_distinct / alone.num_read


@dataclass(frozen=True)
class _Epoch:
    """What all ranks read, named so that one sample has one name on all of them."""

    read: np.ndarray
    by_content: bool = False  # the names are digests, and not indices
    is_assumed_disjoint: bool = False


def coverage(passes: Sequence[Pass], ranks: Sequence[Process], reference: Process | None) -> Coverage | None:
    key = passes[0].epoch.key
    if len(passes) < 2 or not passes[0].epoch.batched or samples.is_sliced(ranks, key):
        return None
    epoch = _from_indices(passes) if all(entry.order for entry in passes) else _from_streams(passes)
    if epoch is None:
        return None
    one_devices_pass = samples.find_pass(reference, key) if reference else None
    own = _on_one_device(one_devices_pass, epoch.by_content) if one_devices_pass else None
    together, alone = Reading.of(epoch.read), Reading.of(own) if own is not None and own.size else None
    if alone and epoch.by_content and alone.num_repeats <= FEW_TWINS * alone.num_read:
        together, alone = together.but_for(alone.num_repeats), alone.but_for(alone.num_repeats)
    global_batch = sum(len(entry.fetches[0].samples) for entry in passes)
    return Coverage(together, alone, global_batch, epoch.is_assumed_disjoint)


def distinct_indices(passes: Sequence[Pass], alone: Pass) -> tuple[int, int] | None:
    """How many samples some ranks' passes have between them, and one device's own. None if that is not known."""
    orders = [entry.order.indices for entry in passes if entry.order]
    if not orders or len(orders) < len(passes) or alone.order is None or not alone.epoch.batched:
        return None
    own, together = Reading.of(alone.order.indices), Reading.of(np.concatenate(orders))
    if own.num_repeats:
        return None
    is_one_dataset = all(entry.epoch.dataset_size == alone.epoch.dataset_size for entry in passes)
    return together.num_distinct if is_one_dataset else together.num_read, own.num_distinct


def _from_streams(passes: Sequence[Pass]) -> _Epoch | None:
    if all(entry.ended for entry in passes):
        read = [Census.name_of((sample,)) for entry in passes for sample in entry.samples]
        return _Epoch(np.array(read, np.uint64))
    # A stream's census is what that rank reads. A dataset behind an endless sampler is the same on all of them.
    by_rank = [names for entry in passes if entry.is_stream and (names := _names(entry)) is not None]
    return _Epoch(np.concatenate(by_rank), by_content=True) if len(by_rank) == len(passes) else None


def _from_indices(passes: Sequence[Pass]) -> _Epoch:
    orders = [entry.order.indices for entry in passes if entry.order]
    censuses = [entry.census for entry in passes if entry.census]
    disjoint = np.concatenate([order * len(orders) + rank for rank, order in enumerate(orders)])
    if len(censuses) < len(passes) or not all(census.samples for census in censuses):
        return _Epoch(disjoint, is_assumed_disjoint=True)
    # A dataset that ignores its index and samples at random gives one sample for every index.
    if any(len(set(census.samples)) == 1 for census in censuses):
        return _Epoch(disjoint, is_assumed_disjoint=True)
    if len({entry.epoch.dataset_size for entry in passes}) == 1 and _begin_alike(censuses):
        return _Epoch(np.concatenate(orders))
    return _from_names(passes) or _Epoch(disjoint, is_assumed_disjoint=True)


def _from_names(passes: Sequence[Pass]) -> _Epoch | None:
    by_rank = [read for entry in passes if (read := _read_by_name(entry)) is not None]
    bases = {entry.contents.base if entry.contents else "" for entry in passes}
    if len(by_rank) < len(passes) or len(bases) > 1 or len({bool(entry.contents) for entry in passes}) > 1:
        return None
    return _Epoch(np.concatenate(by_rank), by_content=bases == {""})


def _begin_alike(censuses: list[Census]) -> bool:
    common = min(len(census.samples) for census in censuses)
    return len({census.samples[:common] for census in censuses}) == 1


def _names(entry: Pass) -> np.ndarray | None:
    """Of all the samples of its dataset. A random field would leave samples alike that are not."""
    census = entry.census
    if entry.contents and (entry.contents.base or (census and all(census.samples[0]))):
        return entry.contents.names
    if census and census.complete and census.samples and all(census.samples[0]):
        return np.array(list(map(Census.name_of, census.samples)), np.uint64)
    return None


def _read_by_name(entry: Pass) -> np.ndarray | None:
    names = _names(entry)
    if names is None or entry.order is None:
        return None
    indices = entry.order.indices
    return names[indices] if ((indices >= 0) & (indices < len(names))).all() else None


def _on_one_device(alone: Pass, by_content: bool) -> np.ndarray | None:
    """What one device would read in an epoch, left to itself."""
    if alone.order is None:
        return _names(alone) if alone.is_stream else None
    read = _read_by_name(alone) if by_content else None
    return alone.order.indices if read is None else read
