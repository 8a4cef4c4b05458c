"""Why a difference from the reference may be our own doing. While a doubt stands, the difference is no error."""

import math

from samestep.analysis import fit, op_kinds, samples
from samestep.analysis.batch_sizes import BatchSizes
from samestep.analysis.comparison import JOINS, REWRITES
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.recording import names
from samestep.recording.events import FLOAT32_EPSILON, Backward, Chance, Draw, Epoch, Fetch, Input

COARSE_LIMIT = 0.3  # half-precision reductions leave this much room for rounding
NO_SHARE = 1e-5  # a shard with this share of the largest weight went into the reference's gradient only as rounding
SAME_LOSS = 2e-6
SAME_CONSTANT = 1e-5  # a float32 constant keeps about seven digits


def doubt(evidence: Evidence, gap: Gap) -> str:
    """The first reason that applies, or nothing."""
    if evidence.unfinished:
        return "the check ended before its cause was found"
    if not evidence.controls.rewrites_hold:
        names = ", ".join(dict.fromkeys(guess.subject for guess in evidence.comparison.guesses(gap.step, REWRITES)))
        return f"samestep rewrote {names} for the 1-rank run, and cannot tell whether that is right"
    reasons = (_about_inputs, _about_draws_and_joins, _about_the_order, _about_arithmetic)
    return next(filter(None, (reason(evidence, gap) for reason in reasons)), "")


def _about_the_order(evidence: Evidence, gap: Gap) -> str:
    """A wrong order of shards changes the forward pass, from the layer that has it on."""
    assumed = [name for update in gap.ranks for name, piece in update.slices.items() if piece.assumed]
    if not assumed or _has_the_same_loss(evidence, gap):
        return ""
    if found := evidence.divergence_at(gap.step):
        assumed = [name for name in assumed if names.module_of(name) in found.nearest_layers]
    return f"nothing shows in which order the ranks hold the parts of {names.dotted(assumed[0])}" if assumed else ""


def _has_the_same_loss(evidence: Evidence, gap: Gap) -> bool:
    """But for the number of ranks and micro-batches that it is repeated on, or divided by."""
    one = evidence.comparison.one
    sides = evidence.comparison.candidate.ranks, [one] if one else []
    theirs, own = (sum(event.loss or 0 for rank in side for event in rank.of(Backward, gap.step)) for side in sides)
    ratio = max(theirs / own, own / theirs) if theirs * own > 0 else math.nan
    return math.isfinite(ratio) and math.isclose(ratio, round(ratio), rel_tol=SAME_LOSS)


def _about_inputs(evidence: Evidence, gap: Gap) -> str:
    if unmatched := unmatched_input(evidence, gap.step):
        return f"the model's input at {unmatched.site} could not be made the same in the 1-rank run"
    if _saw_no_input(evidence, gap):
        return "no input of the model could be seen, so the 1-rank run may have had other data"
    if _missed_a_shard(evidence, gap):
        return "one shard's samples did not reach the loss of the 1-rank run"
    return ""


def _about_draws_and_joins(evidence: Evidence, gap: Gap) -> str:
    one = evidence.comparison.one
    if one is None:
        return ""
    for draw in one.of(Draw, gap.step):
        if draw.match == "differs" and draw.module:
            return f"the random draw at {draw.site} could not be replayed on one rank"
    if joins_failed(evidence, gap):
        line = evidence.comparison.guesses(gap.step, JOINS)[0].subject
        return (
            f"samestep had to join the shards' tensors at {line}, "
            "and joining them in another order gives another gradient"
        )
    merged = [draw for draw in samples.draws_on_merged_axis(one, gap.step) if not draw.constant]
    if merged and not evidence.controls.joins_hold:
        return f"the rows of the random draw at {merged[0].site} could not be matched to samples"
    if _left_to_chance(evidence, gap):
        return "the step uses randomness that cannot be replayed"
    return ""


def _about_arithmetic(evidence: Evidence, gap: Gap) -> str:
    if gap.tolerance.epsilon > FLOAT32_EPSILON and gap.size < COARSE_LIMIT:
        return "half-precision rounding might explain that"
    if fit.common_factor(gap) or fit.factor_beside_a_term(gap) or _keeps_a_small_divisor(evidence, gap):
        return "the script divides by a batch size or a count that we could not raise for the 1-rank run"
    return ""


def spoils_any_cause(evidence: Evidence, gap: Gap) -> bool:
    """Whether a fit that closes the gap would prove nothing about the script."""
    return (
        _keeps_a_small_divisor(evidence, gap)
        or _saw_no_input(evidence, gap)
        or _missed_a_shard(evidence, gap)
        or is_untested(evidence, gap)
    )


def spoils_a_trace(evidence: Evidence, gap: Gap) -> bool:
    """A trace of two different draws or batches proves nothing."""
    return _left_to_chance(evidence, gap) or _had_other_data(evidence, gap) or joins_failed(evidence, gap)


def is_untested(evidence: Evidence, gap: Gap) -> bool:
    """Whether a guess went into the reference that its control did not get to, or left in doubt."""
    cut_short = evidence.unfinished and bool(evidence.comparison.guesses(gap.step, REWRITES))
    return cut_short or not evidence.controls.rewrites_hold


def joins_failed(evidence: Evidence, gap: Gap) -> bool:
    return evidence.controls.joins_hold is False and bool(evidence.comparison.guesses(gap.step, JOINS))


def unmatched_input(evidence: Evidence, step: int) -> Input | None:
    one = evidence.comparison.one
    inputs = samples.model_inputs(one, step) if one else []
    return next((entry for entry in inputs if entry.match == "differs"), None)


def _left_to_chance(evidence: Evidence, gap: Gap) -> bool:
    """Generators can be seeded alike only after a loader's batch. Before one, they may be picking the data."""
    one = evidence.comparison.one
    if one is None or not one.of(Chance, gap.step):
        return False
    if any(epoch.batched for epoch in evidence.first.of(Epoch)):
        return not evidence.comparison.fixed_randomness
    # With no loader the inputs were replaced, so only randomness that reached the loss as a plain number is left.
    return evidence.divergence is None or evidence.divergence.takes_other_constants


def _saw_no_input(evidence: Evidence, gap: Gap) -> bool:
    one = evidence.comparison.one
    return one is None or not (one.of(Fetch) or samples.model_inputs(one, gap.step))


def _missed_a_shard(evidence: Evidence, gap: Gap) -> bool:
    """Weighting a shard by zero closes the gap to any reference that was never given it."""
    one = evidence.comparison.one
    if one is None or not any(entry.match in ("differs", "substituted") for entry in one.of(Input, gap.step)):
        return False
    weighting = fit.reweigh(gap)
    if weighting is None or len(weighting.shards) < 2:
        return False
    floor = NO_SHARE * abs(weighting.right).max()
    return weighting.shards != {part.shard for part, w in zip(weighting.parts, weighting.right) if abs(w) > floor}


def _had_other_data(evidence: Evidence, gap: Gap) -> bool:
    """With no loader to replay, the reference has the ranks' data only where its inputs were matched."""
    one = evidence.comparison.one
    return one is not None and not one.of(Fetch) and unmatched_input(evidence, gap.step) is not None


def _keeps_a_small_divisor(evidence: Evidence, gap: Gap) -> bool:
    """Whether the ranks divide by the global batch, and the reference, given all of it, still by one rank's."""
    sizes = evidence.batch_sizes
    if sizes is None or not 1 < sizes.on_one_device < sizes.on_all_ranks:
        return False
    for pair in (pair for pair in evidence.op_pairs(gap.step) if pair.shards):
        power = -1 if op_kinds.is_a(pair.reference, op_kinds.MULTIPLIES) else 1
        for alone, on_ranks in zip(pair.reference.constants, pair.shards[0].constants):
            usable = alone and on_ranks and math.isfinite(alone * on_ranks)
            if usable and _follow_the_batch(alone**power, on_ranks**power, sizes):
                return True
    return False


def _follow_the_batch(alone: float, on_ranks: float, sizes: BatchSizes) -> bool:
    """Whether two divisors are one multiple of one device's batch and of all ranks'."""
    is_multiple = round(alone) != 0 and round(alone) % sizes.on_one_device == 0
    in_proportion = math.isclose(on_ranks * sizes.on_one_device, alone * sizes.on_all_ranks, rel_tol=SAME_CONSTANT)
    return is_multiple and in_proportion
