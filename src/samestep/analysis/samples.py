"""Which samples each rank read."""

import statistics
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from samestep.recording.events import (
    Backward,
    Census,
    Contents,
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
    contents: Contents | None = None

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
        next((found for found in process.of(Contents) if found.dataset == epoch.dataset), None),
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
    if not main:
        return []
    by_dataset: dict[int, list[Pass]] = {}
    for key in ranks[0].training_passes():
        found = passes(ranks, key)
        if len(found) == len(ranks) and found[0].epoch.step == main[0].epoch.step and all(e.fetches for e in found):
            by_dataset.setdefault(found[0].epoch.dataset, found)
    return [found for dataset, found in by_dataset.items() if dataset != main[0].epoch.dataset]


def later_passes(ranks: Sequence[Process]) -> list[list[Pass]]:
    """Each rank's pass, for those that begin after the first: later epochs, and loaders that join or take over."""
    main = first_epoch(ranks)
    by_key = (passes(ranks, key) for key in ranks[0].training_passes()) if main else ()
    on_all = (found for found in by_key if len(found) == len(ranks) and all(entry.fetches for entry in found))
    return [found for found in on_all if found[0].epoch.step > main[0].epoch.step]


def is_one_batch(entry: Pass) -> bool:
    """A dataset that a step takes whole, such as a set of prototypes, is the same on one device too."""
    return len(entry.fetches[0].samples) == entry.epoch.dataset_size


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
    by_rank = [first_step_rows(rank) for rank in ranks]
    in_first_passes = sum(sum(rows[:1]) for rows in by_rank)
    in_all_passes = sum(map(sum, by_rank))  # a rank may cut its rows again, into micro-batches
    return len(batch.samples) in (in_first_passes, in_all_passes)


def keeps_stretches(ranks: Sequence[Process], key: str) -> bool:
    """Whether the ranks load the same rows and each uses a part of its own, as in context parallelism.

    A random crop is no such part, since it moves from step to step.
    """
    if _shared_batch(ranks, key) is None or _keeps_rows(ranks, key):
        return False
    by_rank = [rank.of(Windows) for rank in ranks]
    distinct = [len({windows.parts for windows in step}) == len(ranks) for step in zip(*by_rank)]
    steady = all(_parts_follow_from_shapes(windows[1:]) for windows in by_rank)
    recurs = len({windows.parts for windows in by_rank[0]}) <= max(1, len(by_rank[0]) // 2)
    return bool(distinct) and all(distinct) and steady and recurs


def _parts_follow_from_shapes(windows: list[Windows]) -> bool:
    return len({(entry.shapes, entry.parts) for entry in windows}) == len({entry.shapes for entry in windows})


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


def draws_on_merged_axis(reference: Process, step: int) -> list[Draw]:
    """Draws for, say, two crops of each sample stacked together, whose rows we may have joined in another order."""
    sizes = {size for entry in model_inputs(reference, step)[:1] for size in entry.blob.shape[:1]}
    return [draw for draw in reference.of(Draw, step) if draw.module and not sizes.intersection(draw.blob.shape[:2])]


def has_gpu_generators(ranks: Sequence[Process]) -> bool:
    """Whether the script seeds its virtual GPUs apart from the CPU, whose generator they draw from all the same."""
    latest = ({entry.name: entry.value for entry in rank.of(Setting)} for rank in ranks)
    return any(settings.get("GPU seed") != settings.get("seed") for settings in latest)


def gpu_seeds_differ(ranks: Sequence[Process]) -> bool:
    """Whether real GPUs would draw differently on each rank, where virtual ones follow the CPU's generator."""

    def latest(name: str) -> set[str | None]:
        values = ([entry.value for entry in rank.of(Setting) if entry.name == name] for rank in ranks)
        return {found[-1] if found else None for found in values}

    return len(latest("GPU seed")) > 1 and len(latest("seed")) == 1
