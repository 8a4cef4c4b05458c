"""Where a loss is summed, multiplied or divided."""

from samestep.analysis import fit, op_kinds
from samestep.analysis.evidence import Evidence
from samestep.recording.events import Op, Scaling, Site
from samestep.recording.reader import Process


def line_that_scales(evidence: Evidence, step: int, factor: float) -> Site | None:
    """The line at which the ranks scale the loss by this much, and one device does not."""
    comparison = evidence.comparison
    alone = _first_factors(comparison.one, step) if comparison.one else {}
    with_the_loss = comparison.candidate.ranks[evidence.split.loss_rank]
    for site, found in _first_factors(with_the_loss, step).items():
        # A division by a count of tokens differs by about as much, and is no mistake.
        if fit.is_factor(found, factor) and alone.get(site, 1) == 1:
            return site
    return None


def line_that_a_pipeline_lacks(evidence: Evidence, step: int, factor: float) -> Site | None:
    """The line at which one device divides the loss by this much, and that the last stage never gets to."""
    one, last_stage = evidence.comparison.one, evidence.ranks[evidence.split.loss_rank]
    alone = _first_factors(one, step) if one and evidence.split.has_stages else {}
    missing = (site for site, found in alone.items() if fit.is_factor(found * factor, 1))
    return next((site for site in missing if site not in _first_factors(last_stage, step)), None)


def _first_factors(process: Process, step: int) -> dict[Site | None, float]:
    found: dict[Site | None, float] = {}
    for scaling in process.of(Scaling, step):
        found.setdefault(scaling.site, scaling.factor)
    return found


def is_summed(evidence: Evidence, step: int) -> bool:
    """Whether a term of the reference's loss is the sum of the shards' terms, and not their mean."""
    return any(pair.relation == "sum" for pair in evidence.op_pairs(step))


def divisors(process: Process, step: int) -> list[float]:
    found = [1 / scaling.factor for scaling in process.of(Scaling, step) if scaling.factor]
    found += [value for op in process.of(Op, step) if op_kinds.is_a(op, op_kinds.DIVIDES) for value in op.constants]
    return [divisor for divisor in found if divisor > 1]
