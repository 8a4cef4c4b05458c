"""One rank's gradient is far larger than the others'."""

import math
import statistics
from collections.abc import Iterator

from samestep.analysis.evidence import Evidence
from samestep.findings import Finding
from samestep.outcomes import Passed, Result
from samestep.recording.events import (
    Pulse,
)
from samestep.rules.phrases import per_shard
from samestep.rules.rule import Occasion, Rule

FACTOR = 100  # shards of one batch differ by far less, even when they are small
MIN_STEPS = 2  # one bad sample is the data's doing


def check(evidence: Evidence) -> Iterator[Result]:
    outliers = _outliers(evidence)
    # Late in training a shard can be fitted almost exactly, but then the large one changes from step to step.
    if len(outliers) < MIN_STEPS or len({norms.index(max(norms)) for norms in outliers.values()}) > 1:
        yield Passed()
        return
    step, norms = next(iter(outliers.items()))
    rank = norms.index(max(norms))
    yield Finding(
        RULE.cause,
        f"the gradient of rank {rank} is {max(norms) / statistics.median_low(norms):.3g} times as large as the others'",
        "warning",
        step=step,
        ranks=(rank,),
        notes=(f"norms before the reduction: {per_shard(norms)}",),
        help="look at that rank's data and at state that it keeps for itself; `samestep doctor` tests its device",
    )


def _outliers(evidence: Evidence) -> dict[int, list[float]]:
    """The ranks' norms, at each step where one stands out."""
    found = {}
    for pulses in zip(*(rank.of(Pulse) for rank in evidence.ranks)):
        norms = [pulse.local_norm or 0 for pulse in pulses]
        if all(map(math.isfinite, norms)) and 0 < FACTOR * statistics.median_low(norms) < max(norms):
            found[pulses[0].step] = norms
    return found


RULE: Rule = Rule("gradient-outlier", 260, "the ranks' gradient norms", check, occasions=Occasion.WATCHED_WINDOW)
