"""Ranks read the same samples."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from samestep.analysis import (
    dataset_order,
    overlap,
    partners,
    samples,
)
from samestep.analysis.coverage import Coverage, coverage
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import (
    Draw,
    Input,
    OrderStart,
)
from samestep.rules.phrases import (
    rank_list,
)
from samestep.rules.rule import NO_STEP, Occasion, Rule

TOPIC = "sharding"
MIN_SHARED = 0.25  # of a stream's first samples. Fewer may be the data's own twins
ABOUT_AS_MANY = 0.5  # two draws with replacement differ this much in their few repeats
NO_NEW_DATA = "more ranks bring no more data: they repeat each other's work"
SAME_ORDER = (
    "build the dataset in the same order on every rank: "
    "give any shuffle or random split of it the same seed everywhere, and sort lists of files"
)


def check(evidence: Evidence) -> Iterator[Result]:
    split = evidence.split
    if split.has_slices_of_layers and len(split.groups) < len(split.pipelines):
        yield _between_partners(evidence)
    if len(evidence.readers) == 1 < evidence.world_size:
        yield Passed(TOPIC)  # all ranks work on the same samples
        return
    if len(evidence.first_epoch) < 2:
        result = _same_inputs(evidence)
        yield (_in_rows(evidence) or result) if isinstance(result, Passed) else result
        return
    others = [passes for passes in samples.read_alongside(evidence.readers) if not samples.is_one_batch(passes[0])]
    for passes in [evidence.first_epoch, *others]:
        result = _in_passes(evidence, passes)
        if isinstance(result, Finding) and others:
            loader = f"the loader of {passes[0].epoch.dataset_type}, one of {len(others) + 1} that feed each step"
            result = replace(result, notes=(f"this is {loader}", *result.notes))
        yield result
        if isinstance(result, Finding) and result.severity == "note":
            yield Passed(TOPIC)
    yield from _in_later_passes(evidence, {passes[0].epoch.dataset for passes in [evidence.first_epoch, *others]})


def _between_partners(evidence: Evidence) -> Result:
    gather = partners.gather_their_rows(evidence)
    if gather is None:
        return Skipped("whether ranks that hold different slices need the same samples", "no product showed it")
    if not gather:
        return Passed()
    group = evidence.split.groups[0]
    inputs = samples.first_inputs(evidence.first)
    return Finding(
        RULE.cause,
        f"{rank_list(group)} read the same samples, and their split layer gathers those of each",
        step=inputs[0].step,
        ranks=group,
        locations=at(*unlabelled(evidence.first_epoch[0].epoch.sites if evidence.first_epoch else [inputs[0].site])),
        notes=(NO_NEW_DATA,),
        help="give each rank its own share of the indices, from a shuffle that all agree on",
        variant="sampler",
    )


def _in_later_passes(evidence: Evidence, audited: set[int]) -> Iterator[Result]:
    for passes in samples.later_passes(evidence.readers):
        if samples.is_one_batch(passes[0]) or passes[0].epoch.step >= evidence.agreement.sound_until:
            continue
        if samples.is_sliced(evidence.readers, passes[0].epoch.key):
            continue  # the rows of all steps were looked at already
        result = _in_passes(evidence, passes)
        if isinstance(result, Finding) and result.severity == "error":
            yield replace(result, notes=(f"this pass began at step {passes[0].epoch.step}", *result.notes))
            return
        if passes[0].epoch.dataset not in audited:
            audited.add(passes[0].epoch.dataset)
            yield result


def _in_rows(evidence: Evidence) -> Finding | None:
    """For batches that the script cuts by hand."""
    found = overlap.find(evidence.side_by_side(Input))
    if found is None:
        return None
    shards = tuple(map(evidence.rank_of, found.shards)) if evidence.world_size > 1 else found.shards
    (one, other), word = shards, evidence.shards.word
    cut = found.first.cut_at or found.first.taken_at
    return Finding(
        RULE.cause,
        f"{found.num_shared} of the {found.num_read} samples that {word} {one} trains on go to {word} {other} too",
        step=found.first.step,
        ranks=shards if evidence.world_size > 1 else (),
        locations=at(
            (cut, "cuts out this shard's samples"),
            (evidence.code.index_set_at(cut), "says where"),
            (found.first.site, "gets them"),
        ),
        notes=("one device reads each of them once",),
        help="give each rank a part of its own: with n samples each, the offset is rank * n, and the stride n * ranks",
        variant="rows",
    )


def _in_passes(evidence: Evidence, passes: list[samples.Pass]) -> Result:
    if samples.is_sliced(evidence.readers, passes[0].epoch.key):
        return _in_rows(evidence) or Passed(TOPIC)
    cover = coverage(passes, evidence.readers, evidence.one)
    if cover and cover.is_as_varied_as_one_device:
        return Passed(TOPIC)
    if twins := tuple(map(evidence.rank_of, _twins(passes))):
        message = f"{rank_list(twins)} read the same samples in the same order"
        return replace(_error(evidence, passes, message), ranks=twins)
    if cover is None:
        return _in_streams(evidence, passes)
    if cover.one_device_never_repeats:
        return _in_whole_epochs(evidence, passes, cover) or _if_all_was_read(cover)
    if cover.on_all_ranks.num_repeats:
        return Skipped(TOPIC, "samples repeat, and one device is not known to read each once")
    return _if_all_was_read(cover)


def _if_all_was_read(cover: Coverage) -> Passed | Skipped:
    if cover.is_assumed_disjoint:
        return Skipped("whether the ranks' own datasets overlap", "they could not be read whole")
    return Passed(TOPIC)


def _twins(passes: list[samples.Pass]) -> tuple[int, ...]:
    """Two ranks that get the same batches, unless all samples are alike."""
    if len(set(passes[0].samples)) < 2:
        return ()
    for one, other in itertools.combinations(range(len(passes)), 2):
        if all(a.samples == b.samples for a, b in zip(passes[one].fetches, passes[other].fetches)):
            return one, other
    return ()


def _in_whole_epochs(evidence: Evidence, passes: list[samples.Pass], cover: Coverage) -> Finding | None:
    num_read, num_repeats = cover.on_all_ranks.num_read, cover.on_all_ranks.num_repeats
    is_padding = cover.is_a_remainder(num_repeats, of=num_read)
    if num_repeats and not is_padding:
        return _error(
            evidence, passes, f"the ranks read {num_read} samples an epoch, of which {num_repeats} are repeats"
        )
    if (finding := _in_other_orders(evidence, passes)) or not num_repeats:
        return finding
    message = f"the sampler pads each epoch with {num_repeats} repeated sample(s)"
    return replace(_error(evidence, passes, message), severity="note", notes=(), help="", variant="padding")


def _in_streams(evidence: Evidence, passes: list[samples.Pass]) -> Result:
    """With no epoch to count: samples that ranks share, though none repeats on a rank."""
    first = passes[0].samples
    num_shared = len(set(first) & {sample for entry in passes[1:] for sample in entry.samples})
    if num_shared < MIN_SHARED * len(first) or num_shared <= len(passes):
        return Passed(TOPIC)
    repeats_on_a_rank = any(len(set(entry.samples)) < len(entry.samples) for entry in passes)
    if repeats_on_a_rank or _one_device_repeats(evidence, passes, num_shared):
        return Skipped(TOPIC, "ranks share samples, but the data may repeat them on one device too")
    message = f"{num_shared} of the first {len(first)} samples on rank 0 are read by another rank too"
    return _error(evidence, passes, message)


def _one_device_repeats(evidence: Evidence, passes: list[samples.Pass], num_shared: int) -> bool:
    """Whether one device, in as many samples as the ranks read between them, repeats about as many."""
    if evidence.one is None:
        return not passes[0].is_stream  # an endless sampler may draw with replacement, and only its own run can tell
    key = passes[0].epoch.key
    alone = samples.find_pass(evidence.one, key)
    read: list[Hashable]
    if alone and alone.is_stream and alone.census:
        read = list(alone.census.samples)
    else:
        read = [index for start in evidence.one.of(OrderStart) if start.key == key for index in start.indices.tolist()]
    read = read[: sum(len(entry.samples) for entry in passes)]
    return len(read) - len(set(read)) >= ABOUT_AS_MANY * num_shared


def _error(evidence: Evidence, passes: list[samples.Pass], message: str) -> Finding:
    first = passes[0]
    if dataset_order.reshuffle(passes) or dataset_order.may_be_reshuffled(passes):
        variant, advice = "order", SAME_ORDER
    elif first.is_stream:
        variant, advice = "stream", "split the stream by rank as well as by worker"
    else:
        variant, advice = "sampler", "give each rank its own share of the indices, from a shuffle that all agree on"
    sites = first.epoch.sites
    source = first.census.site if first.is_stream and first.census else None
    return Finding(
        RULE.cause,
        message,
        step=first.epoch.step,
        ranks=evidence.all_ranks,
        locations=at(
            *unlabelled(sites[:2]),
            (source, "yields them"),
            (evidence.landmark("shuffle") if variant == "order" else None, "may give each rank another order"),
            *unlabelled(sites[-1:]),
        ),
        notes=(NO_NEW_DATA,),
        help=advice,
        variant=variant,
    )


def _in_other_orders(evidence: Evidence, passes: list[samples.Pass]) -> Finding | None:
    """Shards of different indices still overlap if each rank has put the dataset in an order of its own."""
    moved = dataset_order.reshuffle(passes)
    other = evidence.rank_of(moved.rank if moved else 1)
    if moved:
        message = f"ranks 0 and {other} hold the dataset in different orders, so their shards overlap"
        note = (
            f"among their first samples, {moved.num_moved} lie at other indices, "
            f"and both ranks read {moved.num_read_twice} of those in one epoch"
        )
    elif dataset_order.may_be_reshuffled(passes):
        message = (
            f"the sampler splits the dataset by index, but ranks 0 and {other} hold other samples at the same index"
        )
        note = "if those are the same samples in two orders, the shards overlap. The dataset is too large to tell"
    else:
        return None
    epoch = passes[0].epoch
    return Finding(
        RULE.cause,
        message,
        "error" if moved and moved.num_read_twice else "warning",
        step=epoch.step,
        ranks=(0, other),
        locations=at(*unlabelled(epoch.sites[:2]), (evidence.landmark("shuffle"), "may give each rank another order")),
        notes=(note,),
        help=SAME_ORDER,
        variant="order",
    )


def _same_inputs(evidence: Evidence) -> Result:
    # Before a crash, the only input may be that of a trial pass.
    finished = evidence.agreement.finished_steps
    inputs = [shards for shards, _ in evidence.side_by_side(Input) if shards[0].step in finished]
    first = next((shards[0] for shards in inputs if shards[0].to_model), None)
    if first is None:
        return Skipped(TOPIC, "no input of the model was seen on every shard" if finished else NO_STEP)
    if any(len({entry.blob.digest for entry in shards}) > 1 for shards in inputs):
        return Passed()
    draw = next(iter(evidence.first.of(Draw, first.step)), None)
    return Finding(
        RULE.cause,
        "every shard feeds the model the same inputs and targets, at every step",
        step=first.step,
        ranks=evidence.all_ranks,
        locations=at(
            (first.site, "gets equal tensors everywhere"),
            (draw.site if draw else None, "draws the same values everywhere"),
            (evidence.landmark("seed"), "seeds the generator"),
        ),
        help="give each rank its own slice of the batch, or its own seed for picking samples",
        variant="inputs",
    )


RULE: Rule = Rule(
    "data-duplicated",
    90,
    TOPIC,
    check,
    occasions=Occasion.CHECK | Occasion.WATCHED_WINDOW,
    symptoms=("data-lost", "rng-shared"),
)
