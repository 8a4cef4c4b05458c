"""Which samples each rank read."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from samestep.analysis.joining import in_turn
from samestep.recording.events import (
    Backward,
    Census,
    Draw,
    Epoch,
    EpochEnd,
    Fetch,
    Input,
    Landmark,
    Order,
    Setting,
    Skip,
    Windows,
)
from samestep.recording.reader import Process

Keyed = TypeVar("Keyed", Input, Draw)
SAMPLING_LUCK = 0.9  # how far two draws with replacement may differ in their share of distinct samples
STREAM_SAMPLER = "_InfiniteConstantSampler"  # what a loader gives an iterable dataset


@dataclass(frozen=True)
class Pass:
    """One process's pass over a loader."""

    epoch: Epoch
    fetches: list[Fetch]
    order: Order | None
    census: Census | None
    ended: bool
    skipped: bool

    @property
    def samples(self) -> list[str]:
        return [sample for fetch in self.fetches for sample in fetch.samples]

    @property
    def is_stream(self) -> bool:
        return self.order is None and (not self.epoch.samplers or STREAM_SAMPLER in self.epoch.samplers)


def find_pass(process: Process, key: str) -> Pass | None:
    epoch = next((epoch for epoch in process.of(Epoch) if epoch.key == key), None)
    if epoch is None:
        return None
    return Pass(
        epoch,
        [fetch for fetch in process.of(Fetch) if fetch.key == key],
        next((order for order in process.of(Order) if order.key == key), None),
        next((census for census in process.of(Census) if census.dataset == epoch.dataset), None),
        any(end.key == key for end in process.of(EpochEnd)),
        any(skip.key == key for skip in process.of(Skip)),
    )


def passes(ranks: Sequence[Process], key: str) -> list[Pass]:
    return [found for rank in ranks if (found := find_pass(rank, key))]


def first_epoch(ranks: Sequence[Process]) -> list[Pass]:
    """Each rank's first training pass, or nothing unless all have one."""
    found = [find_pass(rank, keys[0]) for rank in ranks if (keys := rank.training_passes())]
    return [entry for entry in found if entry] if len(found) == len(ranks) else []


def read_alongside(ranks: Sequence[Process]) -> list[list[Pass]]:
    """Each rank's first pass over every other dataset that feeds the first training step."""
    main = first_epoch(ranks)
    by_dataset: dict[int, list[Pass]] = {}
    for key in ranks[0].training_passes() if main else ():
        found = passes(ranks, key)
        if len(found) == len(ranks) and found[0].epoch.step == main[0].epoch.step and all(e.fetches for e in found):
            by_dataset.setdefault(found[0].epoch.dataset, found)
    return [found for dataset, found in by_dataset.items() if dataset != main[0].epoch.dataset]


def two_epochs(process: Process) -> tuple[Pass, Pass] | None:
    """The first training pass, and the next one over the same loader."""
    found = [entry for key in process.training_passes() if (entry := find_pass(process, key))]
    if not found:
        return None
    first = found[0].epoch
    others = {entry.epoch.dataset for entry in found if entry.epoch.step == first.step} - {first.dataset}
    for entry in found[1:]:
        if (
            entry.epoch.step > first.step
            and entry.epoch.sites[:1] == first.sites[:1]
            and entry.epoch.dataset not in others
        ):
            return found[0], entry
    return None


def model_inputs(process: Process, step: int) -> list[Input]:
    return [entry for entry in process.of(Input, step) if entry.to_model]


def is_sliced(ranks: Sequence[Process], key: str) -> bool:
    """Whether every rank loads the whole global batch, and takes its own part of it."""
    return _keeps_rows(ranks, key) or keeps_stretches(ranks, key)


def _shared_batch(ranks: Sequence[Process], key: str) -> Fetch | None:
    firsts = [entry.fetches[0] for entry in passes(ranks, key) if entry.fetches]
    shared = len(firsts) >= max(2, len(ranks)) and len({fetch.samples for fetch in firsts}) == 1
    return firsts[0] if shared else None


def _keeps_rows(ranks: Sequence[Process], key: str) -> bool:
    if (batch := _shared_batch(ranks, key)) is None:
        return False
    rows = [first_step_rows(rank) for rank in ranks]
    # A rank may cut its rows again, into micro-batches.
    return len(batch.samples) in (sum(sum(own[:1]) for own in rows), sum(map(sum, rows)))


def keeps_stretches(ranks: Sequence[Process], key: str) -> bool:
    """Whether the ranks load the same rows and each uses a part of its own, as in context parallelism.

    A random crop is no such part, since it moves from step to step.
    """
    if _shared_batch(ranks, key) is None or _keeps_rows(ranks, key):
        return False
    by_rank = [rank.of(Windows) for rank in ranks]
    distinct = [len({windows.parts for windows in step}) == len(ranks) for step in zip(*by_rank)]
    steady = all(len({(w.shapes, w.parts) for w in own[1:]}) == len({w.shapes for w in own[1:]}) for own in by_rank)
    recurs = len({windows.parts for windows in by_rank[0]}) <= max(1, len(by_rank[0]) // 2)
    return bool(distinct) and all(distinct) and steady and recurs


def first_inputs(process: Process) -> list[Input]:
    """What entered a model in the first step, less the trial passes that were made while setting up."""
    found: list[Input] = []
    step = next((entry.step for entry in process.of(Input) if entry.to_model), None)
    trained = fetched = False
    for event in process.events:
        if step is None or event.step > step:
            break
        setting_up = isinstance(event, Landmark) and event.kind in ("wrap", "optimizer")
        if not trained and (setting_up or (isinstance(event, Fetch) and not fetched)):
            found = []
        trained |= isinstance(event, Backward)
        fetched |= isinstance(event, Fetch)
        if isinstance(event, Input) and event.to_model:
            found.append(event)
    return found or (model_inputs(process, step) if step else [])


def first_step_rows(process: Process) -> list[int]:
    """How many rows the model's first input had in each forward pass of the first step."""
    inputs = first_inputs(process)
    return [entry.blob.shape[0] for entry in inputs if entry.key == inputs[0].key]


def batches_per_step(process: Process, key: str) -> int:
    """The usual number of a pass's batches that go into one update."""
    counts = Counter(fetch.step for fetch in process.of(Fetch) if fetch.key == key)
    most = max((len(process.of(Backward, step)) for step in counts), default=1)
    # A loader may fetch ahead, and the last step of an epoch may be short.
    return max(1, min(most, statistics.median_high(counts.values()) if counts else 1))


def repeated_samples(ranks: Sequence[Process], key: str) -> Counter[str]:
    """How many times too often the ranks together read each sample in a pass."""
    seen: Counter[tuple[Hashable, str]] = Counter()
    found = passes(ranks, key)
    alike = len({tuple(entry.samples) for entry in found}) == 1
    for entry in found:
        if alike:
            seen.update(enumerate(entry.samples))
        elif entry.order is not None and not entry.skipped:
            seen.update(zip(entry.order.indices.tolist(), entry.samples))
    surplus: Counter[str] = Counter()
    for (_, sample), count in seen.items():
        surplus[sample] += count - 1
    return +surplus


def identities(found: Sequence[Pass]) -> list[list[Hashable]] | None:
    """For each rank, what it reads in a whole epoch, named so that one sample has one name on all ranks."""
    censuses = [entry.census for entry in found if entry.census and entry.census.samples]
    orders = [entry.order.indices.tolist() for entry in found if entry.order is not None]
    counted = len(censuses) == len(found)
    if len(orders) == len(found):
        common = min((len(census.samples) for census in censuses), default=0)
        one_size = len({entry.epoch.dataset_size for entry in found}) == 1
        # A dataset that ignores its index and samples at random gives one sample for every index.
        counted = counted and all(len(set(census.samples)) > 1 for census in censuses)
        if counted and one_size and len({census.samples[:common] for census in censuses}) == 1:
            return orders
        in_range = all(0 <= index < len(c.samples) for order, c in zip(orders, censuses) for index in order)
        if counted and in_range and all(all(sample) for census in censuses for sample in census.samples[:1]):
            return [[census.samples[index] for index in order] for order, census in zip(orders, censuses)]
        return [[(rank, index) for index in order] for rank, order in enumerate(orders)]
    if all(entry.ended for entry in found):
        return [list(entry.samples) for entry in found]
    # A stream's census is what that rank reads. A dataset behind an endless sampler is the same on all of them.
    if counted and all(entry.is_stream for entry in found) and all(census.complete for census in censuses):
        return [list(census.samples) for census in censuses]
    return None


def own_epoch(reference: Pass, by_content: bool) -> list[Hashable] | None:
    """What one device would read in an epoch, left to itself."""
    census = reference.census if reference.census and reference.census.complete else None
    if reference.order is None:
        return list(census.samples) if census and reference.is_stream else None
    order = reference.order.indices.tolist()
    known = census and by_content and all(0 <= index < len(census.samples) for index in order)
    return [census.samples[index] for index in order] if census and known else order


@dataclass(frozen=True)
class Coverage:
    """How an epoch on all ranks compares with one device's."""

    num_read: int
    num_distinct: int
    own_read: int | None
    own_distinct: int | None
    global_batch: int

    @property
    def is_as_varied_as_one_device(self) -> bool:
        """A sampler may repeat each sample on purpose, and deal the copies to several ranks."""
        if not self.own_read or not self.own_distinct or self.own_distinct == self.own_read:
            return False
        return self.num_distinct / self.num_read > SAMPLING_LUCK * self.own_distinct / self.own_read


def coverage(found: Sequence[Pass], ranks: Sequence[Process], reference: Process | None) -> Coverage | None:
    if (
        len(found) < 2
        or not found[0].epoch.batched
        or is_sliced(ranks, found[0].epoch.key)
        or (by_rank := identities(found)) is None
    ):
        return None
    read = [sample for samples in by_rank for sample in samples]
    by_content = bool(read) and isinstance(read[0], tuple) and isinstance(read[0][0], str)
    own_pass = find_pass(reference, found[0].epoch.key) if reference else None
    own = own_epoch(own_pass, by_content) if own_pass else None
    global_batch = sum(len(entry.fetches[0].samples) for entry in found)
    return Coverage(len(read), len(set(read)), len(own) if own else None, len(set(own)) if own else None, global_batch)


def side_by_side(
    ranks: Sequence[Process], reference: Process | None, kind: type[Keyed]
) -> Iterator[tuple[list[Keyed], Keyed | None]]:
    """Each input or draw that all shards have: their events, and the reference's."""
    streams: dict[tuple[int, str], dict[tuple[int, int], list[Keyed]]] = defaultdict(lambda: defaultdict(list))
    for rank, process in enumerate(ranks):
        for event in process.of(kind):
            streams[event.step, event.key][rank, event.tower].append(event)
    own: dict[tuple[int, str], list[Keyed]] = defaultdict(list)
    for event in reference.of(kind) if reference else ():
        own[event.step, event.key].append(event)
    first_step = min((event.step for event in ranks[0].of(Input)), default=1) if ranks else 1
    for key, by_shard in streams.items():
        lists, ours = list(by_shard.values()), own[key]
        if key[0] == first_step and len(lists) > 1:  # one rank alone may have made a trial forward pass
            common = min(map(len, lists))
            lists, ours = [events[-common:] for events in lists], ours[len(lists[0]) - common :]
        if len(lists) == len(ranks) == 1:
            lists = in_turn(lists[0], len(ours))
        if len(lists) >= max(2, len(ranks)):
            for index, shards in enumerate(zip(*lists)):
                yield list(shards), ours[index] if index < len(ours) else None


def draws_on_merged_axis(reference: Process, step: int) -> list[Draw]:
    """Draws for, say, two crops of each sample stacked together, whose rows we may have joined in another order."""
    sizes = {size for entry in model_inputs(reference, step)[:1] for size in entry.blob.shape[:1]}
    return [draw for draw in reference.of(Draw, step) if draw.module and not sizes.intersection(draw.blob.shape[:2])]


def gpu_seeds_differ(ranks: Sequence[Process]) -> bool:
    """Whether real GPUs would draw differently on each rank, where virtual ones follow the CPU's generator."""
    seeds = [[entry.value for entry in rank.of(Setting) if entry.name == "GPU seed"] for rank in ranks]
    by_cpu = [[entry.value for entry in rank.of(Setting) if entry.name == "seed"] for rank in ranks]
    return len({tuple(own[-1:]) for own in seeds}) > 1 and len({tuple(own[-1:]) for own in by_cpu}) == 1
