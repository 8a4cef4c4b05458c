"""The order in which one device would hold the samples that the ranks read between them."""

import itertools
from collections.abc import Hashable, Sequence

from samestep.analysis import samples
from samestep.analysis.joining import positions
from samestep.recording.reader import Process
from samestep.recording.store import sample_digest

# These draw every sample's place afresh, so the ranks' order is as much one device's as any other.
FREE_SHUFFLES = {"RandomSampler", "SeedableRandomSampler", "DistributedSampler"}


def one_devices_order(ranks: Sequence[Process], reference: Process, last_step: int) -> dict[str, list[list[int]]]:
    """For the first pass, and each batch up to a step: which of the ranks' rows comes where. Empty if it is theirs."""
    found = samples.first_epoch(ranks)
    alone = samples.find_pass(reference, found[0].epoch.key) if len(found) > 1 else None
    if alone is None or not _has_an_order(alone) or samples.is_sliced(ranks, alone.epoch.key):
        return {}
    by_rank, wanted = _named_alike(found, alone)
    streams, remaining = [iter(names) for names in by_rank], iter(wanted)
    orders = []
    for turn in zip(*(entry.fetches for entry in found)):
        joined = [name for fetch, names in zip(turn, streams) for name in itertools.islice(names, len(fetch.samples))]
        order = positions(joined, list(itertools.islice(remaining, len(joined))))
        if order is None or turn[0].step > last_step:
            break
        orders.append(order)
    return {alone.epoch.key: orders} if any(order != sorted(order) for order in orders) else {}


def _has_an_order(alone: samples.Pass) -> bool:
    shuffles_freely = alone.epoch.shuffled and FREE_SHUFFLES.intersection(alone.epoch.samplers[-1:])
    return alone.epoch.batched and not shuffles_freely


def _named_alike(found: list[samples.Pass], alone: samples.Pass) -> tuple[list[Sequence[Hashable]], Sequence[Hashable]]:
    """What each rank read and what one device would read, by index if they share a dataset, and else by content."""
    orders: list[Sequence[Hashable]] = [entry.order.indices.tolist() for entry in found if entry.order]
    one_dataset = all(entry.epoch.dataset_size == alone.epoch.dataset_size for entry in found)
    if alone.order and len(orders) == len(found) and one_dataset:
        return orders, alone.order.indices.tolist()
    known = [sample_digest(fields) for fields in alone.census.samples] if alone.census else []
    if alone.order is None:
        return [entry.samples for entry in found], known if alone.is_stream else []
    indices = alone.order.indices.tolist()
    wanted = [known[index] for index in itertools.takewhile(lambda index: 0 <= index < len(known), indices)]
    return [entry.samples for entry in found], wanted
