"""Finds the line that multiplies or divides a loss."""

import math
from collections import defaultdict

from samestep.analysis.evidence import Evidence
from samestep.recording.events import Scaling, Site


def line_that_scales(evidence: Evidence, step: int, factor: float) -> Site | None:
    """The line at which the ranks scale the loss by this much more than one device does."""
    ranks, reference = evidence.pair
    theirs: dict[Site | None, list[float]] = defaultdict(list)
    for scaling in ranks.ranks[0].of(Scaling, step):
        theirs[scaling.site].append(scaling.factor)
    own = {scaling.site: scaling.factor for scaling in reversed(reference.of(Scaling, step))} if reference else {}
    # A division by a count of tokens differs by about as much, and is no mistake.
    exact = (
        site for site, found in theirs.items() if math.isclose(found[0], factor, rel_tol=1e-3) and own.get(site, 1) == 1
    )
    return next(exact, None)
