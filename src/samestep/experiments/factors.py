"""Dividing by a factor does not show whose it is. This tells the ranks' own from one that the replay brought in."""

import math

from samestep.analysis import fit, gradients, scales
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, one_step
from samestep.recording.events import Update
from samestep.recording.plan import Changes

# One shard's count of tokens is not exactly its share of all of them, so its factor is this far off, as a ratio.
FACTOR_SLACK = 1.2
NUM_STEPS_TRIED = 3  # a factor that follows the data is another one within these


def _was_handed_more_rows(evidence: Evidence, gap: Gap) -> bool:
    """Whether the reference was given more rows than the script may have counted."""
    same_size = evidence.batch_sizes is not None and not evidence.batch_sizes.differ
    return not same_size and bool(evidence.comparison.guesses(gap.step, ["input"]))


def _applies(evidence: Evidence) -> bool:
    return any(_was_handed_more_rows(evidence, gap) and fit.reweigh(gap) for gap in evidence.gaps[:1])


def _replay_first_shard(evidence: Evidence, lab: Lab) -> tuple[Evidence, Update | None]:
    step = evidence.gaps[0].step
    run = lab.run(evidence, Trial("replaying one shard alone", "reference", Changes(first_shard=True), one_step(step)))
    return evidence, run.recording.ranks[0].last(Update, step) if run.finished else None


FIRST_SHARD = Experiment(Stage.CONTROL_FACTOR, _applies, _replay_first_shard)


def belongs_to_the_ranks(evidence: Evidence, gap: Gap, factor: float) -> bool:
    one, sizes = evidence.comparison.one, evidence.batch_sizes
    divisors = scales.divisors(one, gap.step) if one else []
    is_a_shards_share = False
    if sizes and sizes.differ and fit.is_factor(factor * sizes.on_all_ranks, sizes.on_one_device):
        is_a_shards_share = scales.is_summed(evidence, gap.step)
        # `loss.sum() / 8` is right for 8 samples a rank. Only our reference, which was handed more, is wrong.
        if is_a_shards_share and any(math.isclose(divisor, sizes.on_one_device) for divisor in divisors):
            return False
    if not evidence.comparison.guesses(gap.step, ["input"]):
        return True
    if not _was_handed_more_rows(evidence, gap):
        return _is_steady(evidence, factor)
    found = _factor_on_first_shard(evidence, gap)
    expected = 1 if is_a_shards_share and not divisors else factor
    return found is not None and 1 / FACTOR_SLACK < found / expected < FACTOR_SLACK


def _is_steady(evidence: Evidence, factor: float) -> bool:
    """A count that the script took from its own data, before we replaced that, changes from step to step."""
    found = [fit.common_factor(gap) for gap in evidence.gaps[:NUM_STEPS_TRIED]]
    alike = [entry for entry in found if entry and fit.is_factor(entry.value, factor)]
    return len(evidence.compared) == 1 or len(alike) > 1


def _factor_on_first_shard(evidence: Evidence, gap: Gap) -> float | None:
    """How much larger the ranks make the first shard's gradient than one device does, which is given only that."""
    alone = FIRST_SHARD.result(evidence)
    parts = fit.parts_of(gap)
    used = fit.least_squares(gap.observed, [part.sketches for part in parts], gap.names)
    if alone is None or alone.step != gap.step or used is None:
        return None
    share = gradients.combine((weight, part.sketches) for weight, part in zip(used.weights, parts) if part.shard == 0)
    on_ranks = gradients.whole_norm(gradients.only(share, gap.names))
    on_one_device = gradients.whole_norm(gradients.only(gradients.before_clipping([alone]), gap.names))
    return len({part.shard for part in parts}) * on_ranks / on_one_device if on_one_device else None
