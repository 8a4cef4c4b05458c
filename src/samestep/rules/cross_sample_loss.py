"""A loss that couples samples sees one shard, or a gather drops gradients."""

import math
from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import fit
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording.events import Backward, Collective, Op, Update
from samestep.recording.reader import Process
from samestep.rules.phrases import gap_note, outcome, proof, some, subjects

GATHER_HELP = "gather with torch.distributed.nn.functional.all_gather, which carries gradients back to every rank"
COUPLING = (
    "softmax",
    "cumsum",
    "sort",
    "topk",
    "flip",
    "roll",
    "index",
    "cdist",
    "mm",
    "matmul",
    "logsumexp",
    "gather",
)


def check(evidence: Evidence) -> Iterator[Finding]:
    what_if = evidence.what_ifs.get("gather_gradients")
    if what_if:
        remedy, advice = "letting the gather carry gradients", GATHER_HELP
        if what_if.factor != 1:
            remedy += f", and dividing by {what_if.factor:.4g},"
            advice += (
                f". Then divide the loss by {what_if.factor:.4g}, which no longer has lost gradients to make up for"
            )
        note = outcome(remedy, what_if, evidence.is_settled)
        finding = _dropped(evidence, what_if.step, what_if.names, note, what_if.closed or evidence.is_settled)
        yield replace(finding, help=advice)


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    if _gathers(evidence, gap.step) and len({_loss(rank, gap.step) for rank in evidence.ranks.ranks}) == 1:
        factor = fit.common_factor(gap)
        if factor and math.isclose(factor[0] * evidence.world_size, 1, rel_tol=1e-3):
            note = proof("adding the other ranks' share", gap.size, gap.size_after(factor[1]))
            return _dropped(evidence, gap.step, gap.names, note, True)
    parting = evidence.parting
    if parting is None or parting.step != gap.step:
        return None
    op = parting.pair.reference
    if op.backward and not parting.statistics:
        return _dropped(evidence, gap.step, gap.names, gap_note(gap), False) if _gathers(evidence, gap.step) else None
    couples = parting.pair.pairs_samples or any(word in op.name for word in COUPLING) or _gathers(evidence, gap.step)
    if parting.pair.per_sample and not op.backward and not (couples and op.inputs):
        return None
    if not parting.pair.per_sample and (
        not parting.statistics or parting.is_mean_of_means or parting.mixes_sum_and_mean
    ):
        return None
    what_if = evidence.what_ifs.get("graft")
    statistic = next((pair.reference for pair in parting.statistics), None)
    return Finding(
        "cross-sample-loss",
        f"{(statistic or op).name} combines the samples of one shard, "
        "where one device combines those of the whole batch",
        step=gap.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects([op.module, op.name, *gap.names]),
        locations=at(
            (op.site, "the runs part here"),
            (statistic.site if statistic else None, "is taken over one shard"),
            (evidence.backward_site(gap.step), ""),
        ),
        notes=(
            gap_note(gap),
            *([proof("using the global sums", what_if.before, what_if.after)] if what_if and what_if.closed else []),
        ),
        help=GATHER_HELP
        if not parting.statistics
        else "all_reduce the sums with torch.distributed.nn.functional.all_reduce, and combine them afterwards",
        confirmed=bool(what_if and what_if.closed),
    )


def _gathers(evidence: Evidence, step: int) -> list[Collective]:
    if any(value.sharded for update in evidence.first.of(Update, step) for value in update.gradients.values()):
        return [
            call for call in evidence.first.of(Collective, step) if call.drops_gradient and call.kind == "all_gather"
        ]
    calls = evidence.first.of(Collective, step)
    return [call for call in calls if call.kind == "all_gather" and "float" in call.dtype and call.size > 1]


def _loss(rank: Process, step: int) -> float | None:
    backward = rank.last(Backward, step)
    return float(f"{backward.loss:.5g}") if backward and backward.loss is not None else None


def _dropped(evidence: Evidence, step: int, names: list[str], note: str, confirmed: bool) -> Finding:
    gather = max(_gathers(evidence, step), key=lambda call: call.drops_gradient, default=None)
    loss = evidence.first.last(Op, step)
    return Finding(
        "cross-sample-loss",
        f"all_gather drops the gradient that other ranks' samples owe to {some(names)}",
        step=step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(names),
        locations=at(
            (gather.site if gather else None, "is not differentiable"),
            (loss.site if loss else None, "couples the samples of all ranks"),
        ),
        notes=(note,),
        help=GATHER_HELP,
        confirmed=confirmed,
    )
