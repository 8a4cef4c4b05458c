"""BatchNorm or another statistic is taken per shard."""

import math
from collections.abc import Iterator

from samestep.analysis.evidence import Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.experiments import tracing, what_ifs
from samestep.findings import Finding, at
from samestep.outcomes import Result
from samestep.recording import names
from samestep.recording.events import (
    Input,
    Match,
    Normalise,
    Op,
    Read,
)
from samestep.recording.plan import Changes
from samestep.rules.phrases import (
    effect,
    gap_note,
    per_shard,
    proofs,
    some,
    subjects,
)
from samestep.rules.rule import Rule

GLOBAL = "all_reduce the sums and the count, and compute the statistic from those"
SYNCHRONISE = "synchronise the layer over the devices, or use a norm that does not mix samples"
IN_ONE_PROCESS = (
    "use a norm that does not mix samples, such as GroupNorm, or one process a device with synchronised BatchNorm"
)
LABELS = ("is not synchronised", "uses the shard's mean and variance")  # of the layer's making, and of its call

SHARD_STATISTICS = what_ifs.removing(
    "accounting for BatchNorm",
    "reference",
    Changes(shard_statistics=True),
    applies=lambda evidence: bool(evidence.first.of(Normalise)),
)


def check(evidence: Evidence) -> Iterator[Result]:
    if what_if := SHARD_STATISTICS.result(evidence):
        yield _in_layers(evidence, what_if)
    # A replaced input would hide the statistic that went into it.
    if finding := _before_the_model(evidence, "substituted"):
        yield finding


def _in_layers(evidence: Evidence, what_if: WhatIf) -> Finding:
    layers = evidence.first.of(Normalise)
    first, modules = layers[0], list(dict.fromkeys(layer.module for layer in layers))
    alone = evidence.one.of(Normalise) if evidence.one else []
    rows_alone = next((layer.rows for layer in alone if layer.key == first.key), 0)
    can_be_converted = evidence.world_size > 1 and any(layer.is_layer for layer in layers)
    confirmed = evidence.confirms(what_if)
    verb = "normalises" if len(modules) == 1 else "normalise"
    noun = "layer " if names.path_of(modules[0]).isdecimal() else ""  # a Sequential's layers have only numbers
    return Finding(
        RULE.cause,
        f"{noun}{some(modules)} {verb} over {first.rows} samples, where one device has {rows_alone}",
        step=what_if.step,
        ranks=evidence.all_ranks,
        subjects=subjects(modules),
        locations=at(
            *zip(first.sites, LABELS[-len(first.sites) :]),
            (evidence.landmark("wrap") if can_be_converted else None, ""),
        ),
        notes=(effect("normalising each shard apart in the 1-rank run too", what_if, confirmed),),
        help=SYNCHRONISE if evidence.world_size > 1 else IN_ONE_PROCESS,
        confirmed=confirmed,
        variant="layer",
    )


def _before_the_model(evidence: Evidence, match: Match, step: int | None = None) -> Finding | None:
    """For an input that is not one device's, and that the probes have followed from a statistic."""
    if evidence.one_by_one:
        return None
    for shards, alone in evidence.side_by_side(Input):
        if alone and alone.match == match and step in (None, alone.step) and all(entry.statistic for entry in shards):
            return Finding(
                RULE.cause,
                "each shard's data is scaled by a statistic of that shard alone",
                step=alone.step,
                ranks=evidence.all_ranks,
                locations=at((shards[0].statistic, "is taken over one shard"), (shards[0].site, "uses the result")),
                help=GLOBAL,
            )
    return None


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    found = evidence.divergence_at(gap.step)
    if found is None:
        return None
    op = found.pair.reference
    if op.backward or not found.feeds_samples or not (found.statistics or _reads_a_statistic(evidence, op)):
        # The statistics of large shards are so near each other that a trace's totals still agree after them.
        return _before_the_model(evidence, "differs", gap.step)
    first = found.statistics[0] if found.statistics else found.pair
    statistic = first.reference.name if found.statistics else "statistic"
    label = "is taken over one shard"
    if math.prod(first.reference.output.shape) == 1:
        label += f": {per_shard([shard.output.total for shard in first.shards], 'shard')}"
    what_if = tracing.closed_by_global_statistics(evidence)
    return Finding(
        RULE.cause,
        f"each shard's samples are scaled by that shard's own {statistic}",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects([op.module, first.reference.name]),
        locations=at(
            (first.reference.site, label), (op.site, "the runs part here"), (evidence.backward_site(gap.step), "")
        ),
        notes=(gap_note(gap), *proofs("using the global statistics", what_if)),
        help=GLOBAL,
        confirmed=what_if is not None,
    )


def _reads_a_statistic(evidence: Evidence, op: Op) -> bool:
    """A statistic that is read out of its tensor comes back as a plain number."""
    by_rank = {
        tuple(read.values for read in rank.of(Read, op.step) if str(read.site) == str(op.site))
        for rank in evidence.readers
    }
    return len(by_rank) > 1


RULE: Rule = Rule(
    "batch-statistics", 160, "buffers", check, explain, experiments=(SHARD_STATISTICS, tracing.GLOBAL_STATISTICS)
)
