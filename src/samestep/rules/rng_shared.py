"""Ranks apply identical noise where one device would draw it afresh for each sample."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from samestep.analysis import (
    replicas,
    samples,
)
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording import names
from samestep.recording.events import (
    TORCH_GENERATOR,
    Draw,
    Epoch,
    Fetch,
    Input,
    Noisy,
)
from samestep.rules.phrases import (
    subjects,
)
from samestep.rules.rule import NO_STEP, Rule

TOPIC = "random draws"
MIN_VALUES = 24  # a smaller mask can be equal on two ranks by chance
MAX_LINES_SHOWN = 2
LESS_VARIETY = "one device would draw afresh for each sample, so more ranks bring less variety"


def check(evidence: Evidence) -> Iterator[Result]:
    yield from _in_loaders(evidence)
    if not evidence.recording.everywhere(Draw):
        yield Passed()
    elif samples.gpu_seeds_differ(evidence.readers):
        yield Skipped(
            "noise that ranks share", "their GPU seeds differ, and virtual GPUs draw from the CPU's generator"
        )
    elif not evidence.agreement.steps:
        yield Skipped(TOPIC, NO_STEP)
    elif shared := _shared_draws(evidence):
        yield _finding(evidence, shared)
    else:
        yield Passed(TOPIC)


def _in_loaders(evidence: Evidence) -> Iterator[Finding]:
    by_pass = [evidence.first_epoch, *samples.read_alongside(evidence.readers), *samples.later_passes(evidence.readers)]
    for noisy in evidence.first.of(Noisy) if len(evidence.readers) > 1 else []:
        over_it = [passes for passes in by_pass if passes and passes[0].epoch.dataset == noisy.dataset]
        # Ranks that each keep a part of one batch must build it alike.
        if not over_it or samples.is_sliced(evidence.readers, over_it[0][0].epoch.key):
            continue
        if generators := _shared_generators(over_it[0], noisy):
            yield _loader_finding(evidence, over_it[0][0].epoch, noisy, generators)


def _shared_generators(passes: list[samples.Pass], noisy: Noisy) -> list[str]:
    """Those that a stage drew from, if each batch began in one state on all ranks, and in another than the last."""
    turns = [[fetch.drawn_from.get(noisy.stage, {}) for fetch in turn] for turn in zip(*(p.fetches for p in passes))]
    if any(states != turn[0] for turn in turns for states in turn):
        return []
    distinct = {tuple(turn[0].items()) for turn in turns if turn[0]}
    return sorted({name.partition(".")[0] for states in distinct for name, _ in states}) if len(distinct) > 1 else []


def _loader_finding(evidence: Evidence, epoch: Epoch, noisy: Noisy, generators: list[str]) -> Finding:
    who = "the dataset" if noisy.stage == "dataset" else "the collate function"
    # Image transforms draw a few numbers for each sample from that one, and do about as little harm as shared dropout.
    only_augments = noisy.stage == "dataset" and TORCH_GENERATOR in generators
    return Finding(
        RULE.cause,
        f"{who} draws the same random values on every rank, for every batch",
        "warning" if only_augments else "error",
        step=epoch.step,
        ranks=evidence.all_ranks,
        subjects=subjects(f"{name} generator" for name in generators),
        locations=at((noisy.site, "draws them"), *unlabelled(reversed(epoch.sites))),
        notes=(LESS_VARIETY,),
        help="add the rank to this generator's seed. A loader's workers take their seeds from the rank's own generator",
        variant="loader",
    )


def _shared_draws(evidence: Evidence) -> list[Draw]:
    """The first draw of each line whose noise is the same on all shards, every time."""
    rows = next(iter(samples.first_step_rows(evidence.first)), None)
    by_line: dict[str, list[list[Draw]]] = defaultdict(list)
    for shards, alone in evidence.side_by_side(Draw):
        if _is_noise(evidence, shards[0]) and _is_for_each_sample(evidence, shards[0], alone, rows):
            by_line[shards[0].key].append(shards)
    found = []
    for times in by_line.values():
        always_equal = all(len({draw.blob.digest for draw in shards}) == 1 for shards in times)
        if always_equal and _recurs(evidence, [shards[0] for shards in times]):
            found.append(times[0][0])
    return found


def _is_noise(evidence: Evidence, draw: Draw) -> bool:
    # With no loader, integers pick the samples, and data-duplicated judges what they picked.
    picks_samples = "int" in draw.blob.dtype and not draw.module and not evidence.first.of(Fetch)
    return draw.kind != "order" and not picks_samples and not draw.constant


def _is_for_each_sample(evidence: Evidence, draw: Draw, alone: Draw | None, rows: int | None) -> bool:
    if alone and alone.blob.shape != draw.blob.shape:
        return True  # it grows with the batch
    if alone and _serves_the_whole_batch(evidence, alone):
        return False
    return draw.blob.shape[:1] == (rows,) and (draw.kind == "dropout" or not _is_weight_shaped(evidence, draw))


def _serves_the_whole_batch(evidence: Evidence, draw: Draw) -> bool:
    """Whether one device made do with a draw of this size for all the ranks' rows."""
    if evidence.one is None or evidence.one_by_one:
        return False
    events = [event for event in evidence.one.events if event.step == draw.step]
    later = itertools.dropwhile(lambda event: event is not draw, events)
    # A draw that fed a tensor which we then replaced never had to fit.
    return not any(isinstance(event, Input) and event.match in ("substituted", "differs") for event in later)


def _is_weight_shaped(evidence: Evidence, draw: Draw) -> bool:
    return any(value.blob.shape == draw.blob.shape for value in replicas.in_use(evidence.first, draw.step).values())


def _recurs(evidence: Evidence, draws: list[Draw]) -> bool:
    """Building the data happens once."""
    if sum(math.prod(draw.blob.shape) for draw in draws) < MIN_VALUES:
        return False
    varies = len({draw.step for draw in draws}) > 1 and len({draw.blob.digest for draw in draws}) > 1
    return varies or len(evidence.agreement.steps) == 1


def _finding(evidence: Evidence, shared: list[Draw]) -> Finding:
    noise = [draw for draw in shared if draw.kind == "noise"]
    draws = noise or shared
    return Finding(
        RULE.cause,
        f"every shard draws the same {'random values' if noise else 'dropout masks'}, at every step",
        "error" if noise else "warning",
        step=draws[0].step,
        ranks=evidence.all_ranks,
        subjects=subjects(draw.module or names.op_of(draw.key) for draw in draws),
        locations=at(
            *((draw.site, "is the same on all shards") for draw in draws[:MAX_LINES_SHOWN]),
            (evidence.landmark("seed"), "gives every rank the same seed"),
        ),
        notes=(LESS_VARIETY,),
        help="seed each rank differently once the model is built",
    )


RULE: Rule = Rule("rng-shared", 230, TOPIC, check)
