"""Ranks read the same samples."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from samestep.analysis import dataset_order, replicas, samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, Severity, at
from samestep.recording.events import Draw, Input, OrderStart, Pulse
from samestep.rules.phrases import rank_list

REORDERS = r"\b(shuffle|random_split|train_test_split|randperm|permutation|listdir|glob)\("
SAME_ORDER = (
    "build the dataset in the same order on every rank: "
    "give any shuffle or random split of it the same seed everywhere, and sort lists of files"
)


def check(evidence: Evidence) -> Iterator[Finding]:
    ranks = evidence.ranks.ranks
    found = samples.first_epoch(ranks)
    if len(found) < 2:
        yield from _same_inputs(evidence)
        return
    others = samples.read_alongside(ranks)
    # A dataset that every step takes whole, such as a set of prototypes, is the same on one device too.
    others = [other for other in others if len(other[0].fetches[0].samples) != other[0].epoch.dataset_size]
    for passes in [found, *others]:
        which = f"the loader of {passes[0].epoch.dataset_type}, one of {len(others) + 1} that feed each step"
        for finding in _in_passes(evidence, passes):
            yield replace(finding, notes=(f"this is {which}", *finding.notes)) if others else finding


def _in_passes(evidence: Evidence, found: list[samples.Pass]) -> Iterator[Finding]:
    ranks, epoch = evidence.ranks.ranks, found[0].epoch
    if samples.is_sliced(ranks, epoch.key):
        return
    cover = samples.coverage(found, ranks, evidence.one)
    twins = next((pair for pair in itertools.combinations(range(len(found)), 2) if _alike(found, *pair)), None)
    surplus = cover.num_read - cover.num_distinct if cover else 0
    severity: Severity = "error"
    if twins and len(set(found[0].samples)) > 1 and not (cover and cover.is_as_varied_as_one_device):
        message = f"{rank_list(twins)} read the same samples in the same order"
    elif cover and surplus and cover.own_read and cover.own_read == cover.own_distinct:
        message = f"the ranks read {cover.num_read} samples an epoch, of which {surplus} are repeats"
        if surplus < max(cover.global_batch, len(ranks)) and 2 * surplus < cover.num_read:
            severity, message = "note", f"the sampler pads each epoch with {surplus} repeated sample(s)"
    elif cover is None and (shared := _overlap(found)) and not _one_device_repeats(evidence, found, shared):
        message = f"{shared} of the first {len(found[0].samples)} samples on rank 0 are read by another rank too"
    else:
        yield from _in_other_orders(evidence, found, cover)
        return
    if severity == "note" and (worse := list(_in_other_orders(evidence, found, cover))):
        yield from worse
        return
    stream = found[0].is_stream
    if dataset_order.reshuffle(found):
        default = SAME_ORDER
    elif stream:
        default = "split the stream by rank as well as by worker"
    elif any("Distributed" in name for name in epoch.samplers):
        default = "give the sampler the same seed on every rank, and each rank's own number as its rank"
    else:
        default = "give the loader a DistributedSampler, with the same seed on every rank"
    source = found[0].census.site if stream and found[0].census else None
    yield Finding(
        "data-duplicated",
        message,
        severity,
        step=epoch.step,
        ranks=twins or tuple(range(len(ranks))),
        locations=at(
            *((site, "") for site in epoch.sites[:2]),
            (source, "yields them"),
            (epoch.sites[-1] if epoch.sites else None, ""),
        ),
        notes=("more ranks bring no more data: they repeat each other's work",) if severity == "error" else (),
        help=default if severity == "error" else "",
    )


def _in_other_orders(
    evidence: Evidence, found: list[samples.Pass], cover: samples.Coverage | None
) -> Iterator[Finding]:
    """Shards of different indices still overlap if each rank has put the dataset in an order of its own."""
    if cover is None or not cover.own_read or cover.own_read != cover.own_distinct:
        return
    moved = dataset_order.reshuffle(found)
    if moved:
        message = f"ranks 0 and {moved.rank} hold the dataset in different orders, so their shards overlap"
        note = (
            f"among their first samples, {moved.num_moved} lie at other indices, "
            f"and both ranks read {moved.num_read_twice} of those in one epoch"
        )
    elif dataset_order.may_be_reshuffled(found):
        message = "the sampler splits the dataset by index, but ranks 0 and 1 hold other samples at the same index"
        note = "if those are the same samples in two orders, the shards overlap. The dataset is too large to tell"
    else:
        return
    epoch = found[0].epoch
    yield Finding(
        "data-duplicated",
        message,
        "error" if moved and moved.num_read_twice else "warning",
        step=epoch.step,
        ranks=(0, moved.rank if moved else 1),
        locations=at(
            *((site, "") for site in epoch.sites[:2]),
            (evidence.code.find(REORDERS, epoch.sites), "may give each rank another order"),
        ),
        notes=(note,),
        help=SAME_ORDER,
    )


def _alike(found: list[samples.Pass], one: int, other: int) -> bool:
    return all(a.samples == b.samples for a, b in zip(found[one].fetches, found[other].fetches))


def _overlap(found: list[samples.Pass]) -> int:
    """For a stream of unknown length: samples that ranks share, though none repeats on a rank."""
    if any(len(set(entry.samples)) < len(entry.samples) for entry in found):
        return 0
    shared = len(set(found[0].samples) & {sample for entry in found[1:] for sample in entry.samples})
    return shared if 4 * shared >= len(found[0].samples) and shared > len(found) else 0


def _one_device_repeats(evidence: Evidence, found: list[samples.Pass], shared: int) -> bool:
    """Whether one device, in as many samples as the ranks read between them, repeats about as many."""
    if evidence.one is None:
        return not found[0].is_stream  # an endless sampler may draw with replacement, and only its own run can tell
    key, count = found[0].epoch.key, sum(len(entry.samples) for entry in found)
    own = samples.find_pass(evidence.one, key)
    read: list[Hashable] = [
        i for start in evidence.one.of(OrderStart) if start.key == key for i in start.indices.tolist()
    ]
    if own and own.is_stream and own.census:
        read = list(own.census.samples)
    return 2 * (len(read[:count]) - len(set(read[:count]))) >= shared


def _same_inputs(evidence: Evidence) -> Iterator[Finding]:
    # Before a crash, the only input may be that of a trial pass. A watched step ends in a pulse, not in an update.
    finished = {*replicas.steps(evidence.ranks), *(pulse.step for pulse in evidence.first.of(Pulse))}
    pairs = samples.side_by_side(evidence.ranks.ranks, evidence.one, Input)
    inputs = [shards for shards, _ in pairs if shards[0].step in finished]
    first = next((shards[0] for shards in inputs if shards[0].to_model), None)
    if first and all(len({entry.blob.digest for entry in shards}) == 1 for shards in inputs):
        draw = next(iter(evidence.first.of(Draw, first.step)), None)
        yield Finding(
            "data-duplicated",
            "every shard feeds the model the same inputs and targets, at every step",
            step=first.step,
            ranks=tuple(range(evidence.world_size)),
            locations=at(
                (first.site, "gets equal tensors everywhere"),
                (draw.site if draw else None, "draws the same values everywhere"),
                (evidence.landmark("seed"), "seeds the generator"),
            ),
            help="give each rank its own slice of the batch, or its own seed for picking samples",
        )
