"""Looks for a wrong scale behind a clip. Whoever clips, and however, no limit binds on a small enough gradient."""

import math
from dataclasses import replace

from samestep.analysis import fit, gradients, replicas
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.pipeline.experiment import at_step, in_doubt, last_step
from samestep.pipeline.runs import Runs, reached
from samestep.recording.events import FLOAT32_EPSILON
from samestep.rules import registry

SHRINK = 2.0**-20  # a power of two changes no rounding, and this one takes any usual gradient below any usual limit
MILDEST_SHRINK = 2.0**-8  # this much keeps float16 from underflowing
# A script may add a term to its gradient, such as weight decay, which does not shrink. The gradient is made this
# share of the result: far above rounding, and still far below a limit.
VISIBLE_SHARE = 2.0**-7
HIDDEN_SHARE = 2.0**-11  # below this share, a factor of 2 comes within ten tolerances
NEWS = 2  # a shrunk gap this many times the plain one shows something that the clip hid


def see_past_clipping(evidence: Evidence, runs: Runs) -> Evidence:
    if evidence.made_good or not any(_may_hide_a_scale(gap) for gap in evidence.comparisons):
        return evidence
    if any(finding.cause == "clip-before-sync" for finding in registry.explanations(evidence, runs.options.allow)[0]):
        return evidence  # shrinking would hide that
    coarse = any(gap.tolerance.epsilon > FLOAT32_EPSILON for gap in evidence.comparisons)
    factor = MILDEST_SHRINK if coarse else SHRINK
    shrunk = _shrink(evidence, runs, factor)
    if shrunk and 0 < (share := _share_of_gradient(shrunk)) < HIDDEN_SHARE and factor < MILDEST_SHRINK:
        factor = min(MILDEST_SHRINK, factor * 2.0 ** round(math.log2(VISIBLE_SHARE / share)))
        shrunk = _shrink(evidence, runs, factor)
    if shrunk and any(_is_news(gap, at_step(evidence, gap.step)) for gap in shrunk.gaps):
        runs.keep_in_rerun(gradient_factor=factor)
        runs.keep_in_reference(gradient_factor=factor)
        return shrunk
    if shrunk is None:
        return in_doubt(evidence, _hidden("the run with a gradient too small to be clipped failed"))
    if _share_of_gradient(shrunk) < HIDDEN_SHARE:
        return in_doubt(evidence, _hidden("what it adds outweighs a gradient that is too small to be clipped"))
    return evidence


def _hidden(why: str) -> str:
    return (
        f"the script changes its gradient before the update, which may hide a wrong scale, and {why}. "
        "Switch off clipping for the check"
    )


def _shrink(evidence: Evidence, runs: Runs, factor: float) -> Evidence | None:
    last = last_step(evidence)
    ranks = runs.rerun("looking behind the clipping", last, gradient_factor=factor)
    if not reached(ranks, last):
        return None
    reference = runs.reference("looking behind the clipping on 1 rank", last, gradient_factor=factor)
    if not reached(reference, last):
        return None
    shrunk = replace(evidence, compared_ranks=ranks.recording, compared_reference=reference.recording, shrunk=True)
    return shrunk if shrunk.comparisons else None


def _share_of_gradient(evidence: Evidence) -> float:
    """How large the backward passes' gradient is beside what the script makes of it, at the step where it is most."""
    return max(
        gradients.whole_norm(gradients.computed(gap.reference)) / (gradients.whole_norm(gap.expected) or math.inf)
        for gap in evidence.comparisons
    )


def _is_news(shrunk: Gap, plain: Gap | None) -> bool:
    if plain is None or not plain.names or shrunk.size > NEWS * plain.size:
        return True
    return bool(fit.common_factor(shrunk) or fit.reweigh(shrunk) or fit.factor_beside_a_term(shrunk))


def _may_hide_a_scale(gap: Gap) -> bool:
    if replicas.unsynced(gap.ranks) and not gap.ranks[0].reduces:
        return False
    seen = gradients.seen_unclipped(gap.ranks, gap.reference)
    own = [gap.reference]
    if gradients.is_edited(own, gradients.unclipped(own) if seen else gradients.applied(own)):
        return True
    # A limit that binds on the ranks alone leaves a factor that is no round number, or none at all.
    if seen or not gap.names or gap.ranks[0].clip_site:
        return False
    factor = fit.common_factor(gap)
    return bool(gap.ranks[0].edits) and (factor is None or not fit.is_round(factor[0]))
