"""Ranks apply identical noise where one device would draw it afresh for each sample."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from samestep.analysis import replicas, samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.recording.events import Draw, Fetch, Input
from samestep.rules.phrases import subjects


def check(evidence: Evidence) -> Iterator[Finding]:
    if samples.gpu_seeds_differ(evidence.ranks.ranks):
        return
    rows = next(iter(samples.first_step_rows(evidence.first)), None)
    by_line: dict[str, list[tuple[Draw, bool]]] = defaultdict(list)
    for shards, own in samples.side_by_side(evidence.ranks.ranks, evidence.one, Draw):
        draw = shards[0]
        grows = own is not None and own.blob.shape != draw.blob.shape
        batch_shaped = draw.blob.shape[:1] == (rows,) and (
            draw.kind == "dropout" or not _is_weight_shaped(evidence, draw)
        )
        if own is not None and not grows and _serves_the_whole_batch(evidence, own):
            continue
        # With no loader, integers pick the samples, and data-duplicated judges what they picked.
        picks = draw.kind == "order" or ("int" in draw.blob.dtype and not draw.module and not evidence.first.of(Fetch))
        if not picks and not draw.constant and (grows or batch_shaped):
            by_line[draw.key].append((draw, len({entry.blob.digest for entry in shards}) == 1))
    # Building data happens once, and small masks can be equal by chance.
    shared = [found[0][0] for found in by_line.values() if all(same for _, same in found) and _recurs(evidence, found)]
    if not shared:
        return
    noise = [draw for draw in shared if draw.kind == "noise"]
    draws, seed = noise or shared, evidence.landmark("seed")
    yield Finding(
        "rng-shared",
        f"every shard draws the same {'random values' if noise else 'dropout masks'}, at every step",
        "error" if noise else "warning",
        step=draws[0].step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(draw.module or draw.key.rpartition("|")[2] for draw in draws),
        locations=at(
            *((draw.site, "is the same on all shards") for draw in draws[:2]), (seed, "gives every rank the same seed")
        ),
        notes=("one device would draw afresh for each sample, so more ranks bring less variety",),
        help="seed each rank differently once the model is built: torch.manual_seed(seed + rank)",
    )


def _serves_the_whole_batch(evidence: Evidence, draw: Draw) -> bool:
    """Whether one device made do with a draw of this size for all the ranks' rows."""
    if evidence.one is None or evidence.dealt:
        return False
    events = [event for event in evidence.one.events if event.step == draw.step]
    later = itertools.dropwhile(lambda event: event is not draw, events)
    # A draw that fed a tensor which we then replaced never had to fit.
    return not any(isinstance(event, Input) and event.match in ("substituted", "differs") for event in later)


def _is_weight_shaped(evidence: Evidence, draw: Draw) -> bool:
    return any(value.blob.shape == draw.blob.shape for value in replicas.in_use(evidence.first, draw.step).values())


def _recurs(evidence: Evidence, found: list[tuple[Draw, bool]]) -> bool:
    steps = {draw.step for draw, _ in found}
    enough = sum(math.prod(draw.blob.shape) for draw, _ in found) >= 24
    varies = len({draw.blob.digest for draw, _ in found}) > 1
    return enough and ((len(steps) > 1 and varies) or len(replicas.steps(evidence.ranks)) == 1)
