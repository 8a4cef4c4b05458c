"""Looks for a wrong scale behind a clip. Whoever clips, and however, no limit binds on a small enough gradient."""

import math

from samestep.analysis import fit, gradients, replicas
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, compared_steps, in_doubt
from samestep.recording.events import FLOAT32_EPSILON
from samestep.recording.plan import Changes

SHRINK = 2.0**-20  # a power of two changes no rounding, and this one takes any usual gradient below any usual limit
MILDEST_SHRINK = 2.0**-8  # this much keeps float16 from underflowing
# A script may add a term to its gradient, such as weight decay, which does not shrink. The gradient is made this
# share of the result: far above rounding, and still far below a limit.
VISIBLE_SHARE = 2.0**-7
HIDDEN_SHARE = 2.0**-11  # below this share, a factor of 2 comes within ten tolerances
NEWS = 2  # a shrunk gap this many times the plain one shows something that the clip hid


def _applies(evidence: Evidence) -> bool:
    return not evidence.made_good and any(_may_hide_a_scale(gap) for gap in evidence.compared)


def _see_past_clipping(evidence: Evidence, lab: Lab) -> tuple[Evidence, bool | None]:
    """Its result says that the gaps are gone once no limit binds."""
    if "clip-before-sync" in lab.explanations(evidence).causes:
        return evidence, None  # shrinking would hide that
    shrunk = _shrink_enough(evidence, lab)
    if shrunk is None:
        return in_doubt(evidence, _hidden("the run with a gradient too small to be clipped failed")), None
    if any(_is_news(gap, evidence.at_step(gap.step)) for gap in shrunk.gaps):
        return shrunk, None
    if _share_of_gradient(shrunk) < HIDDEN_SHARE:
        return in_doubt(evidence, _hidden("what it adds outweighs a gradient that is too small to be clipped")), None
    return evidence, bool(evidence.gaps) and not shrunk.gaps


def _shrink_enough(evidence: Evidence, lab: Lab) -> Evidence | None:
    if any(gap.tolerance.epsilon > FLOAT32_EPSILON for gap in evidence.compared):
        return _shrink(evidence, lab, MILDEST_SHRINK)
    shrunk = _shrink(evidence, lab, SHRINK)
    share = _share_of_gradient(shrunk) if shrunk else 0
    if not 0 < share < HIDDEN_SHARE:
        return shrunk
    return _shrink(evidence, lab, min(MILDEST_SHRINK, SHRINK * 2.0 ** round(math.log2(VISIBLE_SHARE / share))))


def _hidden(why: str) -> str:
    return (
        f"the script changes its gradient before the update, which may hide a wrong scale, and {why}. "
        "Switch off clipping for the check"
    )


def _shrink(evidence: Evidence, lab: Lab, factor: float) -> Evidence | None:
    changes, steps = Changes(gradient_factor=factor), compared_steps(evidence)
    on_one = Trial("looking behind the clipping on 1 rank", "reference", changes, steps)
    ranks = lab.run(evidence, Trial("looking behind the clipping", "ranks", changes, steps), then=[on_one])
    if not ranks.finished:
        return None
    reference = lab.run(evidence, on_one)
    shrunk = reference.compared_in(ranks.compared_in(evidence))
    return shrunk if reference.finished and shrunk.compared else None


def _share_of_gradient(evidence: Evidence) -> float:
    """How large the backward passes' gradient is beside what the script makes of it, at the step where it is most."""
    return max(
        gradients.whole_norm(gradients.computed(gap.reference)) / (gradients.whole_norm(gap.expected) or math.inf)
        for gap in evidence.compared
    )


def _is_news(shrunk: Gap, plain: Gap | None) -> bool:
    if plain is None or not plain.names or shrunk.size > NEWS * plain.size:
        return True
    return bool(fit.common_factor(shrunk) or fit.reweigh(shrunk) or fit.factor_beside_a_term(shrunk))


def _may_hide_a_scale(gap: Gap) -> bool:
    if replicas.unsynced(gap.ranks) and not gap.ranks[0].reduces:
        return False
    seen = gradients.seen_unclipped(gap.ranks, gap.reference)
    alone = [gap.reference]
    if gradients.is_edited(alone, gradients.unclipped(alone) if seen else gradients.applied(alone)):
        return True
    # A limit that binds on the ranks alone leaves a factor that is no round number, or none at all.
    if seen or not gap.names or gap.ranks[0].clip_site:
        return False
    factor = fit.common_factor(gap)
    return bool(gap.ranks[0].edits) and (factor is None or not fit.is_round(factor.value))


SEE_PAST_CLIPPING: Experiment[bool] = Experiment(Stage.CLIPPING, _applies, _see_past_clipping)
