"""A loss that couples samples sees one shard, or a gather drops gradients."""

from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import fit, op_kinds, scales
from samestep.analysis.divergence import Divergence
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.analysis.layout import Layout
from samestep.experiments import tracing, what_ifs
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, compared_steps
from samestep.findings import Finding, at
from samestep.outcomes import Result
from samestep.recording.events import Backward, Collective, Op, Update
from samestep.recording.plan import Changes
from samestep.recording.reader import Process
from samestep.rules.phrases import effect, gap_note, proof, proofs, some, subjects
from samestep.rules.rule import GRADIENTS, Rule

GATHER = "gather the other shards' values in a way that carries gradients back to every rank"
LOSS_DIGITS = 5  # ranks that compute one loss from gathered values agree this far


def _drops_gradients(evidence: Evidence) -> bool:
    calls = evidence.first.of(Collective)
    return bool(evidence.gaps) and any(call.drops_gradient and call.kind == "all_gather" for call in calls)


def _carry_gradients(evidence: Evidence, lab: Lab) -> tuple[Evidence, WhatIf | None]:
    title = "trying a gather that carries gradients"
    run = lab.run(evidence, Trial(title, "ranks", Changes(gather_gradients=True), compared_steps(evidence)))
    carried, what_if = what_ifs.adopt(evidence, run)
    if what_if is None or _was_made_up_for(evidence.at_step(what_if.step), carried.at_step(what_if.step)):
        return evidence, None
    return carried, _with_leftover_factor(carried, what_if)


def _was_made_up_for(old: Gap | None, new: Gap | None) -> bool:
    """Whether carrying the gradients only makes the script's own correction too large."""
    if old is None or new is None or not new.names or new.size <= old.size:
        return False
    return fit.common_factor(replace(new, expected=old.observed)) is not None


def _with_leftover_factor(carried: Evidence, what_if: WhatIf) -> WhatIf:
    """Scripts make up for the lost gradients with a factor, which has to go along with the old gather."""
    for gap in carried.gaps:
        if factor := fit.common_factor(gap):
            if gap.step == what_if.step:
                what_if = replace(what_if, after=gap.size_after(factor.corrected), closed=True)
            return replace(what_if, factor=factor.value)
    if carried.gaps and scales.line_that_scales(carried, what_if.step, carried.world_size):
        return replace(what_if, factor=carried.world_size)
    return what_if


CARRY_GRADIENTS = Experiment(Stage.REMOVE_CAUSES, _drops_gradients, _carry_gradients)


def check(evidence: Evidence) -> Iterator[Result]:
    what_if = CARRY_GRADIENTS.result(evidence)
    if what_if is None:
        return
    remedy = "letting the gather carry gradients"
    if what_if.factor != 1:
        remedy += f", and dividing by {what_if.factor:.4g},"
    confirmed = evidence.confirms(what_if)
    yield _dropped(evidence, what_if.step, what_if.names, effect(remedy, what_if, confirmed), confirmed)


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    gathers = bool(_gathers(evidence, gap.step))
    if gathers and (finding := _keeps_only_its_share(evidence, gap)):
        return finding
    found = evidence.divergence_at(gap.step)
    if found is None:
        return None
    if found.pair.reference.backward and not found.statistics:
        return _dropped(evidence, gap.step, gap.names, gap_note(gap), confirmed=False) if gathers else None
    return _sees_one_shard(evidence, gap, found) if _couples_samples(found, gathers) else None


def _keeps_only_its_share(evidence: Evidence, gap: Gap) -> Finding | None:
    """Every rank computes the whole loss, and differentiates it through its own samples alone."""
    if len({_loss(rank, gap.step) for rank in evidence.readers}) > 1:
        return None
    factor = fit.common_factor(gap)
    if factor is None or not fit.is_factor(factor.value * len(evidence.readers), 1):
        return None
    note = proof("adding the other ranks' share", gap.size, gap.size_after(factor.corrected))
    return _dropped(evidence, gap.step, gap.names, note, confirmed=True)


def _couples_samples(found: Divergence, gathers: bool) -> bool:
    op = found.pair.reference
    if not found.pair.per_sample:
        return bool(found.statistics) and not found.is_mean_of_means and not found.mixes_sum_and_mean
    mixes_rows = found.pair.pairs_samples or op_kinds.is_a(op, op_kinds.MIXES_ROWS) or gathers
    return op.backward or (mixes_rows and bool(op.inputs))


def _sees_one_shard(evidence: Evidence, gap: Gap, found: Divergence) -> Finding:
    op = found.pair.reference
    statistic = next((pair.reference for pair in found.statistics), None)
    what_if = tracing.closed_by_global_statistics(evidence)
    return Finding(
        RULE.cause,
        f"{(statistic or op).name} combines the samples of one shard, "
        "where one device combines those of the whole batch",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects([op.module, op.name, *gap.names]),
        locations=at(
            (op.site, "the runs part here"),
            (statistic.site if statistic else None, "is taken over one shard"),
            (evidence.backward_site(gap.step), ""),
        ),
        notes=(gap_note(gap), *proofs("using the global sums", what_if)),
        help="all_reduce the sums in a way that carries gradients, and combine them afterwards"
        if statistic
        else GATHER,
        confirmed=what_if is not None,
        variant="statistic" if statistic else "rows",
    )


def _gathers(evidence: Evidence, step: int) -> list[Collective]:
    calls = [call for call in evidence.first.of(Collective, step) if call.kind == "all_gather"]
    if Layout.of_gradients(evidence.first.of(Update, step)).has_pieces:
        return [call for call in calls if call.drops_gradient]  # the others gather weights
    return [call for call in calls if "float" in call.dtype and call.size > 1]


def _loss(rank: Process, step: int) -> str:
    backward = rank.last(Backward, step)
    return f"{backward.loss:.{LOSS_DIGITS}g}" if backward and backward.loss is not None else ""


def _dropped(evidence: Evidence, step: int, tensors: list[str], note: str, confirmed: bool) -> Finding:
    gather = max(_gathers(evidence, step), key=lambda call: call.drops_gradient, default=None)
    loss = evidence.first.last(Op, step)
    return Finding(
        RULE.cause,
        f"all_gather drops the gradient that other ranks' samples owe to {some(tensors)}",
        step=step,
        ranks=evidence.all_ranks,
        subjects=subjects(tensors),
        locations=at(
            (gather.site if gather else None, "is not differentiable"),
            (loss.site if loss else None, "couples the samples of all ranks"),
        ),
        notes=(note,),
        help=GATHER,
        confirmed=confirmed,
        variant="gather",
    )


RULE: Rule = Rule(
    "cross-sample-loss", 170, GRADIENTS, check, explain, experiments=(CARRY_GRADIENTS, tracing.GLOBAL_STATISTICS)
)
