"""Clipping uses a local norm."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from samestep.analysis import fit, gradients, piece_factors
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.analysis.layout import Layout
from samestep.experiments import clipping
from samestep.findings import Finding, at
from samestep.recording.events import Collective, Sketches
from samestep.rules.phrases import factor_text, gap_note, per_shard, proof, subjects
from samestep.rules.rule import GRADIENTS, Rule

ONE_LENGTH = 0.9  # clipped gradients have one length, but sketches only estimate it
# By variant: what the line does, what was tried, and the advice.
WORDING = {
    "": ("clips what one shard holds", "clipping after the reduction", "reduce the gradients first, then clip"),
    "pieces": ("clips what one shard holds", "clipping all pieces alike", "all_reduce the squared norm first"),
    "norm": (
        "clips by that norm",
        "clipping by one device's norm",
        "count each value once: add up the squares of sharded gradients over the ranks, and those of a weight that "
        "several ranks hold on one of them only",
    ),
}


@dataclass(frozen=True)
class LocalClip:
    message: str
    gap_without_it: float | None  # None if the gap does not close
    by_one_norm: bool = False  # all ranks use the same


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    clip = _of_whole_gradients(gap) if gradients.clipped_apart(gap.ranks) else _of_pieces(gap) or _of_shards(gap)
    clip = clip or _by_another_norm(evidence, gap)
    if clip is None:
        return None
    reduction = next((call.site for call in reversed(evidence.first.of(Collective, gap.step)) if call.subject), None)
    in_pieces = Layout.of_gradients(gap.ranks).has_pieces
    edits = [edit for update in gap.ranks for edit in update.edits[-1 if in_pieces else 0 :]]
    notes = [gap_note(gap)]
    variant = "norm" if clip.by_one_norm else "pieces" if in_pieces else ""
    label, remedy, advice = WORDING[variant]
    if clip.gap_without_it is not None:
        notes.append(proof(remedy, gap.size, clip.gap_without_it))
    return Finding(
        RULE.cause,
        clip.message,
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects(gap.names),
        locations=at(
            (gap.ranks[0].clip_site or next(iter(edits), None), label),
            (None if in_pieces else reduction, "the gradients are combined only here"),
            (gap.ranks[0].site, "steps with the result"),
        ),
        notes=tuple(notes),
        help=advice,
        confirmed=clip.gap_without_it is not None,
        variant=variant,
    )


def _of_whole_gradients(gap: Gap) -> LocalClip | None:
    before = gradients.mean([update.unclipped for update in gap.ranks])
    if _up_to_scale(gap, before, gap.observed) is not None:
        return None  # clipping that never took effect cannot be the cause
    norms = [gradients.whole_norm(update.unclipped) for update in gap.ranks]
    return LocalClip(
        f"each rank clips by the norm of its own gradient: {per_shard(norms)}",
        _up_to_scale(gap, before, gradients.unclipped([gap.reference])),
    )


def _of_pieces(gap: Gap) -> LocalClip | None:
    """From what each rank multiplied its piece of the gradient by, between the backward pass and the step."""
    factors = piece_factors.find(gap.ranks)
    if not factors:
        return None
    return LocalClip(
        f"each rank scales its slice of the gradient by a factor of its own: {per_shard(factors)}",
        _up_to_scale(gap, piece_factors.undone(gap.ranks, factors), gap.expected),
    )


def _by_another_norm(evidence: Evidence, gap: Gap) -> LocalClip | None:
    """All ranks agree on a factor, and it is not one device's."""
    if not Layout.of_gradients(gap.ranks).has_pieces or (factor := fit.common_factor(gap)) is None:
        return None
    if fit.is_factor(factor.value, 1):
        return None  # a norm of many float32 values is rounded this much
    before = gradients.unclipped(gap.ranks), gradients.unclipped([gap.reference])
    agreed_before = bool(before[0]) and not gap.tolerance.exceeded(*before)
    is_a_clip = gradients.seen_unclipped(gap.ranks, gap.reference) and agreed_before
    if not is_a_clip and not clipping.SEE_PAST_CLIPPING.result(evidence):
        return None
    return LocalClip(
        f"the ranks clip by another norm than one device, which leaves a gradient {factor_text(factor.value)} times "
        "as large",
        gap.size_after(factor.corrected),
        by_one_norm=True,
    )


def _of_shards(gap: Gap) -> LocalClip | None:
    weighting = fit.reweigh(gap)
    if weighting is None or weighting.used is None or not _shrinks_the_largest(weighting, weighting.used):
        return None
    shown = per_shard((weighting.used / weighting.used.max()).tolist(), "shard")
    return LocalClip(
        f"each shard's gradient is scaled by a factor of its own before they are combined: {shown}",
        gap.size_after(weighting.corrected),
    )


def _up_to_scale(gap: Gap, one: Sketches, other: Sketches) -> float | None:
    """What is left of the difference if `one` is a multiple of `other`, to within rounding."""
    found = fit.least_squares(other, [one], list(other))
    if found is None or gap.tolerance.exceeded(found.total, other):
        return None
    return gradients.relative(found.total, other)


def _shrinks_the_largest(weighting: fit.Weighting, used: np.ndarray) -> bool:
    """Clipping leaves the small gradients alone and cuts the large ones to one length."""
    if fit.is_uneven(weighting.right) or not fit.is_uneven(used):
        return False
    by_shard: dict[int, list[int]] = defaultdict(list)
    for index, part in enumerate(weighting.parts):
        by_shard[part.shard].append(index)
    wholes = [gradients.combine((1, weighting.parts[i].sketches) for i in group) for group in by_shard.values()]
    weights = np.array([used[group[0]] for group in by_shard.values()])
    lengths = weights * [gradients.whole_norm(whole) for whole in wholes]
    cut = lengths[weights < weights.max() * (1 - fit.UNEVEN)]
    return bool(cut.size) and cut.min() > ONE_LENGTH * lengths.max()


RULE: Rule = Rule("clip-before-sync", 150, GRADIENTS, explain=explain, symptoms=("unexplained",))
