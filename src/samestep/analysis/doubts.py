"""Why a difference from the reference may be our own doing. While a doubt stands, the difference is no error."""

import math

from samestep.analysis import divergence, fit, gradients, samples
from samestep.analysis.evidence import JOINS, REWRITES, Evidence
from samestep.analysis.gradients import Gap
from samestep.recording.events import FLOAT32_EPSILON, Chance, Draw, Epoch, Fetch, Input, Op, Scaling, Update
from samestep.recording.reader import Process

COARSE_LIMIT = 0.3  # half-precision reductions leave this much room for rounding
# One shard's count of tokens is not exactly its share of all of them, so its factor is this far off, as a ratio.
FACTOR_SLACK = 1.2
NO_SHARE = 1e-5  # a shard with this share of the largest weight went into the reference's gradient only as rounding


def doubt(evidence: Evidence, gap: Gap) -> str:
    _, reference = evidence.pair
    inputs = samples.model_inputs(reference, gap.step) if reference else []
    draws = reference.of(Draw, gap.step) if reference else []
    if evidence.interrupted:
        return "the check was interrupted before its cause was found"
    if not evidence.rewrites_hold:
        names = ", ".join(guess.subject for guess in evidence.guesses(gap.step, *REWRITES))
        return f"samestep rewrote {names} for the 1-rank run, and cannot tell whether that is right"
    if unmatched := next((entry for entry in inputs if entry.match == "differs"), None):
        return f"the model's input at {unmatched.site} could not be made the same in the 1-rank run"
    if saw_no_input(evidence, gap):
        return "no input of the model could be seen, so the 1-rank run may have had other data"
    if missed_a_shard(evidence, gap):
        return "one shard's samples did not reach the loss of the 1-rank run"
    if draw := next((draw for draw in draws if draw.match == "differs" and draw.module), None):
        return f"the random draw at {draw.site} could not be replayed on one rank"
    if joins_failed(evidence, gap):
        return (
            f"samestep had to join the shards' tensors at {evidence.guesses(gap.step, *JOINS)[0].subject}, "
            "and joining them in another order gives another gradient"
        )
    merged = samples.draws_on_merged_axis(reference, gap.step) if reference and not evidence.joins_hold else []
    if draw := next((draw for draw in merged if not draw.constant), None):
        return f"the rows of the random draw at {draw.site} could not be matched to samples"
    if left_to_chance(evidence, gap):
        return "the step uses randomness that cannot be replayed"
    if gap.tolerance.epsilon > FLOAT32_EPSILON and gap.size < COARSE_LIMIT:
        return "half-precision rounding might explain that"
    if fit.common_factor(gap) or fit.factor_beside_a_term(gap) or keeps_a_small_divisor(evidence, gap):
        return "the script divides by a batch size or a count that we could not raise for the 1-rank run"
    return ""


def is_untested(evidence: Evidence, gap: Gap) -> bool:
    """Whether a guess went into the reference that its control did not get to, or left in doubt."""
    return not evidence.rewrites_hold or (evidence.interrupted and bool(evidence.guesses(gap.step, *REWRITES)))


def joins_failed(evidence: Evidence, gap: Gap) -> bool:
    return evidence.joins_hold is False and bool(evidence.guesses(gap.step, *JOINS))


def spoils_a_trace(evidence: Evidence, gap: Gap) -> bool:
    """A trace of two different draws or batches proves nothing."""
    return left_to_chance(evidence, gap) or had_other_data(evidence, gap) or joins_failed(evidence, gap)


def left_to_chance(evidence: Evidence, gap: Gap) -> bool:
    """Generators can be seeded alike only after a loader's batch. Before one, they may be picking the data."""
    _, reference = evidence.pair
    if reference is None or not reference.of(Chance, gap.step):
        return False
    if any(epoch.batched for epoch in evidence.first.of(Epoch)):
        return not evidence.tamed
    # With no loader the inputs were replaced, so only chance that reached the loss as a plain number is left.
    return evidence.parting is None or evidence.parting.takes_other_constants


def saw_no_input(evidence: Evidence, gap: Gap) -> bool:
    _, reference = evidence.pair
    return reference is None or not (reference.of(Fetch) or samples.model_inputs(reference, gap.step))


def missed_a_shard(evidence: Evidence, gap: Gap) -> bool:
    """Weighting a shard by zero closes the gap to any reference that was never given it."""
    _, reference = evidence.pair
    inputs = reference.of(Input, gap.step) if reference else []
    weighting = fit.reweigh(gap) if any(entry.match in ("differs", "substituted") for entry in inputs) else None
    if weighting is None or len({part.shard for part in weighting.parts}) < 2:
        return False
    floor = NO_SHARE * abs(weighting.right).max()
    reached = {part.shard for part, weight in zip(weighting.parts, weighting.right) if abs(weight) > floor}
    return reached != {part.shard for part in weighting.parts}


def had_other_data(evidence: Evidence, gap: Gap) -> bool:
    """With no loader to replay, the reference has the ranks' data only where its inputs were matched."""
    _, reference = evidence.pair
    inputs = samples.model_inputs(reference, gap.step) if reference and not reference.of(Fetch) else []
    return any(entry.match == "differs" for entry in inputs)


def keeps_a_small_divisor(evidence: Evidence, gap: Gap) -> bool:
    """Whether the ranks divide by the global batch, and the reference, given all of it, still by one rank's."""
    ranks, reference = evidence.pair
    together, own = evidence.batch_sizes or (1, 1)
    for pair in divergence.pair_up(ranks, reference, gap.step).values() if reference and 1 < own < together else ():
        for ours, theirs in zip(pair.reference.constants, pair.shards[0].constants if pair.shards else ()):
            if ours and theirs and math.isfinite(ours * theirs):
                small, large = (1 / ours, 1 / theirs) if pair.reference.name == "mul" else (ours, theirs)
                if (
                    round(small)
                    and round(small) % own == 0
                    and math.isclose(large * own, small * together, rel_tol=1e-5)
                ):
                    return True
    return False


def needs_first_shard(evidence: Evidence, gap: Gap) -> bool:
    """Whether a factor may come from handing the reference more rows than the script had counted."""
    together, own = evidence.batch_sizes or (0, 1)
    return together != own and bool(evidence.guesses(gap.step, "input"))


def is_the_ranks_factor(evidence: Evidence, gap: Gap, factor: float) -> bool:
    """Dividing by a factor does not show whose it is."""
    _, reference = evidence.pair
    together, own = evidence.batch_sizes or (1, 1)
    divisors = _divisors(reference, gap.step) if reference else []
    by_growth = together != own and math.isclose(factor * together, own, rel_tol=1e-3)
    # `loss.sum() / 8` is right for 8 samples a rank. Only our reference, which was handed more, is wrong.
    if by_growth and any(math.isclose(divisor, own) for divisor in divisors) and is_summed(evidence, gap.step):
        return False
    if not evidence.guesses(gap.step, "input"):
        return True
    if not needs_first_shard(evidence, gap):
        # A count that the script took from its own data, before we replaced that, changes from step to step.
        factors = [fit.common_factor(other) for other in evidence.gaps[:3]]
        return (
            len(evidence.comparisons) == 1
            or sum(bool(f and math.isclose(f[0], factor, rel_tol=1e-3)) for f in factors) > 1
        )
    alone = _factor_on_first_shard(evidence, gap)
    if alone is None:
        return False
    plain_sum = by_growth and not divisors and is_summed(evidence, gap.step)
    expected = 1 if plain_sum else factor
    return 1 / FACTOR_SLACK < alone / expected < FACTOR_SLACK


def is_summed(evidence: Evidence, step: int) -> bool:
    """Whether a term of the reference's loss is the sum of the shards' terms, and not their mean."""
    ranks, reference = evidence.pair
    return reference is not None and any(
        p.relation == "sum" for p in divergence.pair_up(ranks, reference, step).values()
    )


def _divisors(process: Process, step: int) -> list[float]:
    found = [1 / scaling.factor for scaling in process.of(Scaling, step) if scaling.factor]
    found += [value for op in process.of(Op, step) if op.name.startswith("div") for value in op.constants]
    return [divisor for divisor in found if divisor > 1]


def _factor_on_first_shard(evidence: Evidence, gap: Gap) -> float | None:
    """How much larger the ranks make the first shard's gradient than one device does, which is given only that."""
    alone = evidence.first_shard.ranks[0].last(Update, gap.step) if evidence.first_shard else None
    parts = fit.parts_of(gap.ranks)
    used = fit.least_squares(gap.observed, [part.sketches for part in parts], gap.names)
    if alone is None or used is None:
        return None
    share = gradients.combine((weight, part.sketches) for weight, part in zip(used[0], parts) if part.shard == 0)
    own = gradients.before_clipping([alone])
    sizes = [gradients.whole_norm({n: s for n, s in entry.items() if n in gap.names}) for entry in (share, own)]
    return len({part.shard for part in parts}) * sizes[0] / sizes[1] if sizes[1] else None
