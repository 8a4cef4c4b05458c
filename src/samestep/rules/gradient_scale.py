"""A gradient is summed where it should be averaged, or divided twice."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from samestep.analysis import (
    fit,
    scales,
    updates,
)
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments import clipping, factors
from samestep.findings import Candidate, Finding, at
from samestep.outcomes import Result, Skipped
from samestep.recording.events import (
    Backward,
    Collective,
    Op,
    Setting,
    Site,
    Update,
)
from samestep.recording.reader import Process
from samestep.rules.phrases import (
    factor_text,
    gap_note,
    proof,
    some,
    subjects,
)
from samestep.rules.rule import GRADIENTS, Rule

MOST_OF_IT = 0.9  # tensors that make up this much of a factor's effect stand for the whole gradient
CLIPPED = "clipping hides this while it binds, so it was measured on a gradient too small to be clipped"


def check(evidence: Evidence) -> Iterator[Result]:
    findings = (_beside_a_weighting(evidence), _inside_the_optimizer(evidence), _of_one_term(evidence))
    yield from filter(None, findings)
    if any(update.reduces for update in evidence.first.of(Update)):
        yield Skipped("a wrong scale that leaves the update as it is", "the optimizer reduces the gradients itself")


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    found = evidence.divergence_at(gap.step)
    if found and found.mixes_sum_and_mean:
        summed = next(pair.reference for pair in found.inputs if pair.relation == "sum")
        return _unbalanced_terms(evidence, gap, found.pair.reference, summed.site)
    factor = fit.common_factor(gap) or fit.factor_beside_a_term(gap)
    if factor is None or not factors.belongs_to_the_ranks(evidence, gap, factor.value):
        return None
    remedy = proof(f"dividing by {factor_text(factor.value)}", gap.size, gap.size_after(factor.corrected))
    return _finding(evidence, gap, factor.value, remedy)


def _of_one_term(evidence: Evidence) -> Finding | None:
    """A term that has another fault, and is then scaled along with a sum."""
    for gap in evidence.gaps:
        found = evidence.divergence_at(gap.step)
        if found and found.added_to_a_sum and scales.line_that_scales(evidence, gap.step, len(evidence.readers)):
            return _unbalanced_terms(evidence, gap, found.added_to_a_sum.reference, None)
    return None


def _unbalanced_terms(evidence: Evidence, gap: Gap, added: Op, summed_at: Site | None) -> Finding:
    count = len(evidence.readers)
    if scaled_at := scales.line_that_scales(evidence, gap.step, count):
        message = f"a term of the loss counts {count} times as much as on one device"
        places = [(added.site, "adds a mean to one rank's share of a sum"), (scaled_at, f"scales both by {count}")]
        advice = f"only the summed term needs that factor: divide the other term, or its coefficient, by {count}"
    else:
        message = "the loss adds a sum over samples to a term that is not one, so their balance changes with the ranks"
        places = [(summed_at, "shrinks with the shard"), (added.site, "adds the terms")]
        advice = "make every term a mean over samples, or multiply the summed term by the world size"
    return Finding(
        RULE.cause,
        message,
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects(gap.names),
        locations=at(*places),
        notes=(gap_note(gap),),
        help=advice,
    )


def _beside_a_weighting(evidence: Evidence) -> Finding | None:
    """Weights on the shards that are uneven, and that also add up to a multiple of what they should."""
    if not evidence.gaps or any(what_if.factor != 1 for what_if in evidence.what_ifs):
        return None
    gap = evidence.gaps[0]
    weighting = None if fit.common_factor(gap) else fit.reweigh(gap)
    factor = _factor_of_all_shards(weighting) if weighting else None
    if weighting is None or factor is None or not factors.belongs_to_the_ranks(evidence, gap, factor):
        return None
    remedy = f"dividing by {factor:.4g}, with the weighting mended,"
    return _finding(evidence, gap, factor, proof(remedy, gap.size, gap.size_after(weighting.corrected)))


def _factor_of_all_shards(weighting: fit.Weighting) -> float | None:
    """If the ranks weigh all parts alike, and too much or too little by the number of shards."""
    num_shards = len(weighting.shards)
    if weighting.used is None or weighting.has_empty_part or weighting.right.min() <= 0 or num_shards < 2:
        return None
    factor = float(weighting.used.sum() / weighting.right.sum())
    is_the_count = fit.is_factor(factor, num_shards) or fit.is_factor(factor, 1 / num_shards)
    return factor if is_the_count and not fit.is_uneven(weighting.used) else None


def _inside_the_optimizer(evidence: Evidence) -> Finding | None:
    """An optimizer that reduces the gradients for itself shows their scale in its update only."""
    if not any(update.reduces for update in evidence.first.of(Update)):
        return None
    scaled = evidence.updates.scaled
    if len(scaled) < updates.MIN_STEPS:
        return None
    gap, factor = scaled[0]
    calls = [call for call in evidence.first.of(Collective, gap.step) if call.is_reduction and call.size > 1]
    return Finding(
        RULE.cause,
        f"the optimizer reduces the gradients itself, and its update is {factor:.4g} times one device's",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects(gap.expected),
        locations=at(*((call.site, "combines the ranks' gradients") for call in calls[-1:]), (gap.ranks[0].site, "")),
        help="divide the sum by the number of ranks, once",
    )


@dataclass(frozen=True)
class Suspects:
    """The lines of a step that can bring in a factor."""

    forward_only: list[Site | None]  # all-reduces on the way to the loss, which have no backward pass
    sums: list[Site | None]  # sums over a shard's samples
    scaling: Site | None  # the line that scales the loss by this very factor
    by_hand: list[Site | None]  # all-reduces of a gradient

    @staticmethod
    def of(evidence: Evidence, step: int, factor: float) -> "Suspects":
        scaling = scales.line_that_scales(evidence, step, factor)
        by_hand = [c.site for c in evidence.first.of(Collective, step) if c.kind == "all_reduce" and c.subject]
        if factor > 1:
            return Suspects([], [], scaling, by_hand)
        sums = [pair.reference.site for pair in evidence.op_pairs(step) if pair.relation == "sum"]
        return Suspects(_reduced_without_gradient(evidence.first, step), sums, scaling, by_hand)


def _reduced_without_gradient(rank: Process, step: int) -> list[Site | None]:
    """An all-reduce that comes after the backward pass is only logging."""
    events = (event for event in rank.events if event.step == step)
    before = itertools.takewhile(lambda event: not isinstance(event, Backward), events)
    return [e.site for e in before if isinstance(e, Collective) and e.kind == "all_reduce" and e.drops_gradient]


def _finding(evidence: Evidence, gap: Gap, factor: float, remedy: str) -> Finding:
    suspects = Suspects.of(evidence, gap.step, factor)
    is_whole = len(gap.names) == len(gap.expected) or gap.size > MOST_OF_IT * abs(factor - 1)
    subject = "the gradient" if is_whole else f"the gradient of {some(gap.names)}"
    notes = (gap_note(gap), remedy)
    finding = Finding(
        RULE.cause,
        f"{subject} is {factor_text(factor)} times what one device gets from the same samples",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects(gap.names),
        locations=at(*_places(evidence, gap, factor, suspects)),
        notes=(*notes, CLIPPED) if _was_shrunk(evidence) else notes,
        help=_advice(factor, suspects),
        confirmed=True,
        variant="forward-only" if suspects.forward_only else "",
    )
    return _in_a_split_model(evidence, gap, factor, finding) if not suspects.scaling else finding


def _in_a_split_model(evidence: Evidence, gap: Gap, factor: float, finding: Finding) -> Finding:
    """Its factors have other sources than the average over shards of the data."""
    split = evidence.split
    if split.has_stages and len(gap.names) == len(gap.expected):
        last_stage = evidence.ranks[split.loss_rank]
        places = [
            *((entry.site, "makes the schedule") for entry in last_stage.of(Setting) if entry.name == "scale_grads"),
            *((op.site, "makes the pipeline's loss") for op in last_stage.of(Op, gap.step)[:1]),
            (
                scales.line_that_a_pipeline_lacks(evidence, gap.step, factor),
                f"divides by {factor:.4g} on one device only",
            ),
            (evidence.backward_site(gap.step), ""),
        ]
        if factor < 1:
            once = "divide by the number of micro-batches once only: either their losses or their summed gradients"
            num_micro_batches = len(last_stage.of(Backward, gap.step))
            advice = once if fit.is_factor(1 / factor, num_micro_batches) else finding.help
            return replace(finding, locations=at(*places), help=advice, variant="pipeline-divides")
        advice = (
            "a pipeline adds up its micro-batches' gradients, so divide their losses as one device's loop does, once"
        )
        return replace(finding, locations=at(*places), help=advice, variant="pipeline")
    if split.routes_tokens and all(name in {n for slices in split.slices for n in slices} for name in gap.names):
        advice = (
            "an expert is sent the tokens of all ranks, so its gradient is already their sum. "
            "Divide it by the number of ranks that the other gradients are averaged over, once"
        )
        return replace(finding, help=advice, variant="experts")
    if len(split.groups) == 1 < evidence.world_size and not split.cuts_sequences:
        advice = (
            "all ranks work on the same samples. Sum a gradient that each has a part of, "
            "and leave alone one that each has whole"
        )
        return replace(finding, help=advice, variant="slices")
    return finding


def _was_shrunk(evidence: Evidence) -> bool:
    return evidence.comparison.baseline_changes.gradient_factor != 1


def _places(evidence: Evidence, gap: Gap, factor: float, suspects: Suspects) -> Iterator[Candidate]:
    if suspects.forward_only:
        yield suspects.forward_only[0], "sums over the ranks, in the forward pass only"
    elif suspects.sums:
        yield suspects.sums[0], "sums over the shard"
    yield suspects.scaling, f"multiplies by {factor:.4g}" if factor > 1 else f"divides by {1 / factor:.4g}"
    if suspects.by_hand:
        yield suspects.by_hand[-1], "sums over the ranks"
    edits = [site for site in gap.ranks[0].edits if site != gap.ranks[0].clip_site]
    if edits and not _was_shrunk(evidence):
        yield edits[-1], "scales the gradient"
    yield (
        evidence.backward_site(gap.step),
        "" if suspects.scaling else "its gradient is combined with the other shards'",
    )
    for pair in reversed(evidence.op_pairs(gap.step)):
        yield pair.reference.site, "" if suspects.scaling or suspects.forward_only else "makes the loss"


def _advice(factor: float, suspects: Suspects) -> str:
    if suspects.forward_only:
        return "sum over the ranks in a way that carries gradients, or each rank gets only its own share of them"
    if suspects.scaling:
        mistake = f"multiply by {factor:.4g}" if factor > 1 else f"divide by {1 / factor:.4g}"
        return f"the gradients are already averaged, so do not {mistake} here"
    if suspects.sums and not suspects.by_hand:
        return "average the loss over the samples, or multiply it by the world size to undo the averaging of gradients"
    if factor > 1:
        return "divide once by the number of shards: the gradients are summed, and each is already a mean"
    return f"multiply the loss by {1 / factor:.4g}, or find where the gradient is averaged a second time"


RULE: Rule = Rule(
    "gradient-scale",
    200,
    GRADIENTS,
    check,
    explain,
    experiments=(clipping.SEE_PAST_CLIPPING, factors.FIRST_SHARD),
    symptoms=("unexplained",),
)
