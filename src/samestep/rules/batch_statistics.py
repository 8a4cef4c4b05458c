"""BatchNorm or another statistic is taken per shard."""

import ast
import math
from collections.abc import Iterator

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, Fix, at
from samestep.recording.events import Input, Normalise, Op, Read, Site
from samestep.rules.phrases import gap_note, outcome, per_shard, proof, some, subjects

GLOBAL = (
    "all_reduce the sums and the count, and compute the statistic from those. "
    "If they carry gradients, use torch.distributed.nn.functional.all_reduce"
)
LABELS = ("is not synchronised", "uses the shard's mean and variance")


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _layers(evidence)
    yield from _before_the_model(evidence)


def _layers(evidence: Evidence) -> Iterator[Finding]:
    what_if, layers = evidence.what_ifs.get("shard_statistics"), evidence.first.of(Normalise)
    if what_if is None:
        return
    names, first = list(dict.fromkeys(layer.module for layer in layers)), layers[0]
    own = next((layer.rows for layer in evidence.one.of(Normalise) if layer.key == first.key), 0) if evidence.one else 0
    wrap = evidence.landmark("wrap")
    by_function = [layer for layer in layers if not layer.is_layer]
    convertible = evidence.world_size > 1 and len(by_function) < len(layers)
    default = "convert the model with nn.SyncBatchNorm.convert_sync_batchnorm before wrapping it, or use GroupNorm"
    in_one_process = (
        "use a norm that does not mix samples, such as GroupNorm, or one process a device with synchronised BatchNorm"
    )
    by_hand = (
        f"where batch_norm is called as a function there is no layer to convert, so {GLOBAL}" if by_function else ""
    )
    advice = "; ".join(filter(None, (default if convertible else "", by_hand)))
    yield Finding(
        "batch-statistics",
        f"{some(names)} normalise{'s' if len(names) == 1 else ''} over {first.rows} samples, "
        f"where one device has {own}",
        step=what_if.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(names),
        locations=at(*zip(first.sites, LABELS[-len(first.sites) :]), (wrap if convertible else None, "")),
        notes=(outcome("normalising each shard apart in the 1-rank run too", what_if, evidence.is_settled),),
        help=advice if evidence.world_size > 1 else in_one_process,
        fix=_convert_first(evidence, wrap) if convertible else None,
        confirmed=what_if.closed or evidence.is_settled,
    )


def _convert_first(evidence: Evidence, wrap: Site | None) -> Fix | None:
    statement = evidence.code.statement(wrap) if wrap and not wrap.library else None
    call = statement.value if isinstance(statement, ast.Assign) else None
    if (
        not statement
        or not isinstance(call, ast.Call)
        or not call.args
        or not ast.unparse(call.func).endswith(("DDP", "DistributedDataParallel"))
    ):
        return None
    converted = f"torch.nn.SyncBatchNorm.convert_sync_batchnorm({ast.unparse(call.args[0])})"
    call.args[0] = ast.parse(converted, mode="eval").body
    return evidence.code.replace(wrap, ast.unparse(statement))


def _before_the_model(evidence: Evidence) -> Iterator[Finding]:
    """A replaced input would hide the statistic that went into it, so the probes say where it came from."""
    for shards, own in samples.side_by_side(evidence.ranks.ranks, evidence.one, Input):
        if own and own.match == "substituted" and not evidence.dealt and all(entry.statistic for entry in shards):
            yield Finding(
                "batch-statistics",
                "each shard's data is scaled by a statistic of that shard alone",
                step=own.step,
                ranks=tuple(range(evidence.world_size)),
                locations=at((shards[0].statistic, "is taken over one shard"), (shards[0].site, "uses the result")),
                help=GLOBAL,
            )
            return


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    parting = evidence.parting
    if parting is None or parting.step != gap.step or parting.pair.reference.backward or not parting.feeds_samples:
        return None
    op, statistics = parting.pair.reference, [pair.reference for pair in parting.statistics]
    if not statistics and not _reads_a_statistic(evidence, op):
        return None
    first = parting.statistics[0] if parting.statistics else parting.pair
    scalar = math.prod(first.reference.output.shape) == 1
    values = f": {per_shard([shard.output.total for shard in first.shards], 'shard')}" if scalar else ""
    what_if = evidence.what_ifs.get("graft")
    return Finding(
        "batch-statistics",
        f"each shard's samples are scaled by that shard's own {first.reference.name if statistics else 'statistic'}",
        step=gap.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects([op.module, first.reference.name]),
        locations=at(
            (first.reference.site, f"is taken over one shard{values}"),
            (op.site, "the runs part here"),
            (evidence.backward_site(gap.step), ""),
        ),
        notes=(
            gap_note(gap),
            *(
                [proof("using the global statistics", what_if.before, what_if.after)]
                if what_if and what_if.closed
                else []
            ),
        ),
        help=GLOBAL,
        confirmed=bool(what_if and what_if.closed),
    )


def _reads_a_statistic(evidence: Evidence, op: Op) -> bool:
    """A statistic taken with .item() leaves the tensors, and comes back as a plain number."""
    reads = [
        tuple(read.values for read in rank.of(Read, op.step) if str(read.site) == str(op.site))
        for rank in evidence.ranks.ranks
    ]
    return len(set(reads)) > 1
