"""How an epoch on all ranks together compares with one device's."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from samestep.analysis import samples
from samestep.analysis.samples import Pass
from samestep.recording.events import Census
from samestep.recording.reader import Process

SAMPLING_LUCK = 0.9  # how far two draws with replacement may differ in their share of distinct samples


@dataclass(frozen=True)
class Reading:
    """An epoch's samples, counted."""

    num_read: int
    num_distinct: int

    @staticmethod
    def of(read: Sequence[Hashable]) -> "Reading":
        return Reading(len(read), len(set(read)))

    @property
    def num_repeats(self) -> int:
        return self.num_read - self.num_distinct


@dataclass(frozen=True)
class Coverage:
    on_all_ranks: Reading
    on_one_device: Reading | None
    global_batch: int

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

    read: list[Hashable]
    by_content: bool = False  # the names are a census's rows, and not indices


def coverage(passes: Sequence[Pass], ranks: Sequence[Process], reference: Process | None) -> Coverage | None:
    key = passes[0].epoch.key
    if len(passes) < 2 or not passes[0].epoch.batched or samples.is_sliced(ranks, key):
        return None
    epoch = _whole_epoch(passes)
    if epoch is None:
        return None
    one_devices_pass = samples.find_pass(reference, key) if reference else None
    alone = _on_one_device(one_devices_pass, epoch.by_content) if one_devices_pass else []
    global_batch = sum(len(entry.fetches[0].samples) for entry in passes)
    return Coverage(Reading.of(epoch.read), Reading.of(alone) if alone else None, global_batch)


def _whole_epoch(passes: Sequence[Pass]) -> _Epoch | None:
    orders = [entry.order.indices.tolist() for entry in passes if entry.order]
    censuses = [entry.census for entry in passes if entry.census and entry.census.samples]
    if len(censuses) < len(passes):
        censuses = []
    if len(orders) == len(passes):
        return _from_indices(orders, censuses, one_size=len({entry.epoch.dataset_size for entry in passes}) == 1)
    return _from_streams(passes, censuses)


def _from_streams(passes: Sequence[Pass], censuses: list[Census]) -> _Epoch | None:
    if all(entry.ended for entry in passes):
        return _Epoch([sample for entry in passes for sample in entry.samples])
    # A stream's census is what that rank reads. A dataset behind an endless sampler is the same on all of them.
    if censuses and all(entry.is_stream for entry in passes) and all(census.complete for census in censuses):
        return _Epoch([row for census in censuses for row in census.samples], by_content=True)
    return None


def _from_indices(orders: list[list[int]], censuses: list[Census], one_size: bool) -> _Epoch:
    # A dataset that ignores its index and samples at random gives one sample for every index.
    if censuses and all(len(set(census.samples)) > 1 for census in censuses):
        if one_size and _begin_alike(censuses):
            return _Epoch([index for order in orders for index in order])
        pairs = list(zip(orders, censuses))
        if all(_holds(census, order) and all(census.samples[0]) for order, census in pairs):
            return _Epoch([census.samples[index] for order, census in pairs for index in order], by_content=True)
    return _Epoch([(rank, index) for rank, order in enumerate(orders) for index in order])


def _begin_alike(censuses: list[Census]) -> bool:
    common = min(len(census.samples) for census in censuses)
    return len({census.samples[:common] for census in censuses}) == 1


def _holds(census: Census, order: list[int]) -> bool:
    return all(0 <= index < len(census.samples) for index in order)


def _on_one_device(alone: Pass, by_content: bool) -> Sequence[Hashable]:
    """What one device would read in an epoch, left to itself. Empty if that is not known."""
    census = alone.census if alone.census and alone.census.complete else None
    if alone.order is None:
        return census.samples if census and alone.is_stream else []
    order = alone.order.indices.tolist()
    if census and by_content and _holds(census, order):
        return [census.samples[index] for index in order]
    return order
