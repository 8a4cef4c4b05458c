"""A gradient is summed where it should be averaged, or divided twice."""

import itertools
import math
from collections.abc import Iterator

from samestep.analysis import divergence, doubts, fit, gradients, scales
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording.events import Backward, Collective, Op, Site
from samestep.rules.phrases import gap_note, proof, some, subjects

SAME_DIRECTION = 0.02  # two updates that are this close once one is scaled differ by that scale alone
CLIPPED = "clipping hides this while it binds, so it was measured on a gradient too small to be clipped"


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _beside_a_weighting(evidence)
    yield from _inside_the_optimizer(evidence)
    parting = evidence.parting
    if parting and parting.added_to_a_sum and scales.line_that_scales(evidence, parting.step, evidence.world_size):
        added = parting.added_to_a_sum.reference
        yield from (_unbalanced_terms(evidence, gap, added, None) for gap in evidence.gaps if gap.step == parting.step)


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    parting = evidence.parting
    if parting and parting.step == gap.step and parting.mixes_sum_and_mean:
        summed = next(pair.reference for pair in parting.inputs if pair.relation == "sum")
        return _unbalanced_terms(evidence, gap, parting.pair.reference, summed.site)
    found = fit.common_factor(gap) or fit.factor_beside_a_term(gap)
    if found is None or not doubts.is_the_ranks_factor(evidence, gap, found[0]):
        return None
    factor, corrected = found
    return _finding(evidence, gap, factor, proof(f"dividing by {factor:.4g}", gap.size, gap.size_after(corrected)))


def _unbalanced_terms(evidence: Evidence, gap: Gap, added: Op, summed_at: Site | None) -> Finding:
    count = evidence.world_size
    message = "the loss adds a sum over samples to a term that is not one, so their balance changes with the ranks"
    places = [(summed_at, "shrinks with the shard"), (added.site, "adds the terms")]
    advice = "make every term a mean over samples, or multiply the summed term by the world size"
    if both := scales.line_that_scales(evidence, gap.step, count):
        message = f"a term of the loss counts {count} times as much as on one device"
        places = [(added.site, "adds a mean to one rank's share of a sum"), (both, f"scales both by {count}")]
        advice = f"only the summed term needs that factor: divide the other term, or its coefficient, by {count}"
    return Finding(
        "gradient-scale",
        message,
        step=gap.step,
        ranks=tuple(range(count)),
        subjects=subjects(gap.names),
        locations=at(*places),
        notes=(gap_note(gap),),
        help=advice,
    )


def _beside_a_weighting(evidence: Evidence) -> Iterator[Finding]:
    """Weights on the shards that are uneven, and that also add up to a multiple of what they should."""
    if any(what_if.factor != 1 for what_if in evidence.what_ifs.values()):
        return
    for gap in evidence.gaps[:1]:
        weighting = None if fit.common_factor(gap) else fit.reweigh(gap)
        if weighting is None or weighting.used is None or weighting.has_empty_part or weighting.right.min() <= 0:
            return
        factor, num_shards = weighting.used.sum() / weighting.right.sum(), len({p.shard for p in weighting.parts})
        whole = any(math.isclose(factor, entry, rel_tol=1e-3) for entry in (num_shards, 1 / num_shards))
        even = not fit.is_uneven(weighting.used)
        if whole and even and num_shards > 1 and doubts.is_the_ranks_factor(evidence, gap, factor):
            remedy = f"dividing by {factor:.4g}, with the weighting mended,"
            yield _finding(evidence, gap, factor, proof(remedy, gap.size, gap.size_after(weighting.corrected)))


def _inside_the_optimizer(evidence: Evidence) -> Iterator[Finding]:
    """An optimizer that reduces the gradients for itself shows their scale in its update only."""
    scaled = []
    for gap, theirs, own in evidence.update_pairs:
        fitted = fit.least_squares(theirs, [own], list(own)) if gap.ranks[0].reduces else None
        if fitted and gradients.relative(fitted[1], theirs) < SAME_DIRECTION and abs(fitted[0][0] - 1) > 0.1:
            scaled.append((gap, float(fitted[0][0])))
    if len(scaled) > 1:
        gap, factor = scaled[0]
        calls = [call for call in evidence.first.of(Collective, gap.step) if "reduce" in call.kind and call.size > 1]
        yield Finding(
            "gradient-scale",
            f"the optimizer reduces the gradients itself, and its update is {factor:.4g} times one device's",
            step=gap.step,
            ranks=tuple(range(evidence.world_size)),
            subjects=subjects(gap.expected),
            locations=at((calls[-1].site if calls else None, "combines the ranks' gradients"), (gap.ranks[0].site, "")),
            help="divide the sum by the number of ranks, once",
        )


def _finding(evidence: Evidence, gap: Gap, factor: float, remedy: str) -> Finding:
    ranks, reference = evidence.pair
    pairs = divergence.pair_up(ranks, reference, gap.step).values() if reference else []
    sums = [pair.reference.site for pair in pairs if pair.relation == "sum"] if factor < 1 else []
    reductions = [call for call in evidence.first.of(Collective, gap.step) if call.kind == "all_reduce"]
    by_hand = [call.site for call in reductions if call.subject]
    one_way = _reduced_without_gradient(evidence, gap.step) if factor < 1 else []
    culprit = scales.line_that_scales(evidence, gap.step, factor)
    if one_way:
        advice = (
            "all_reduce has no backward pass, so each rank gets only its own share of the gradient, which is then "
            "averaged. Use the result of torch.distributed.nn.functional.all_reduce"
        )
    elif culprit:
        advice = f"the gradients are already averaged, so do not {_does(factor)} here"
    elif sums and not by_hand:
        advice = (
            "average the loss over the samples, or multiply it by the world size to undo the averaging of gradients"
        )
    elif factor > 1:
        advice = "divide once by the number of shards: the gradients are summed, and each is already a mean"
    else:
        advice = f"multiply the loss by {1 / factor:.4g}, or find where the gradient is averaged a second time"
    whole = len(gap.names) == len(gap.expected) or gap.size > 0.9 * abs(factor - 1)
    edits = [site for site in gap.ranks[0].edits if site != gap.ranks[0].clip_site]
    return Finding(
        "gradient-scale",
        f"the gradient{'' if whole else f' of {some(gap.names)}'} is {factor:.4g} "
        "times what one device gets from the same samples",
        step=gap.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(gap.names),
        locations=at(
            *((site, "sums over the ranks, in the forward pass only") for site in one_way[:1]),
            *((site, "sums over the shard") for site in sums[:1] if not one_way),
            (culprit, f"multiplies by {factor:.4g}" if factor > 1 else f"divides by {1 / factor:.4g}"),
            *((site, "sums over the ranks") for site in by_hand[-1:]),
            *((site, "scales the gradient") for site in edits[-1:] if not evidence.shrunk),
            (evidence.backward_site(gap.step), "" if culprit else "its gradient is combined with the other shards'"),
            *((pair.reference.site, "" if culprit or one_way else "makes the loss") for pair in reversed(list(pairs))),
        ),
        notes=(gap_note(gap), remedy, *([CLIPPED] if evidence.shrunk else [])),
        help=advice,
        confirmed=True,
    )


def _does(factor: float) -> str:
    return f"multiply by {factor:.4g}" if factor > 1 else f"divide by {1 / factor:.4g}"


def _reduced_without_gradient(evidence: Evidence, step: int) -> list[Site | None]:
    """Lines that all_reduce a value on its way to the loss. One that comes after the backward pass is only logging."""
    events = [event for event in evidence.first.events if event.step == step]
    before = itertools.takewhile(lambda event: not isinstance(event, Backward), events)
    return [e.site for e in before if isinstance(e, Collective) and e.kind == "all_reduce" and e.drops_gradient]
