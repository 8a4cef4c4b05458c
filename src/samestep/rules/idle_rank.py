"""A rank gets no work, or the others wait for it."""

import statistics
from collections import Counter
from collections.abc import Iterator

from samestep.analysis import collectives
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import End, Input, Pulse, Standstill
from samestep.rules.phrases import per_shard, rank_list
from samestep.rules.rule import NO_STEP, Occasion, Rule

TOPIC = "the ranks' shares of the work"
MOSTLY = 0.5  # an epoch's last batch may leave any rank empty
MIN_PULSES = 5  # fewer steps may all be slow for another reason
# A rank is slow if the others wait at least this long, and this much of a step.
SLOW_SECONDS = 0.05
SLOW_SHARE = 0.4


def check(evidence: Evidence) -> Iterator[Result]:
    findings = [_no_samples(evidence), _no_gradient(evidence) or _slow(evidence), _holding_up(evidence)]
    if any(findings):
        yield from filter(None, findings)
    elif evidence.watched or evidence.agreement.finished_steps:
        yield Passed()
    else:
        yield Skipped(TOPIC, NO_STEP)


def _no_samples(evidence: Evidence) -> Finding | None:
    inputs = [shards for shards, _ in evidence.side_by_side(Input) if shards[0].to_model]
    empty = Counter(index for shards in inputs for index, entry in enumerate(shards) if 0 in entry.blob.shape)
    idle = [index for index, count in empty.items() if count > MOSTLY * len(inputs)]
    if not idle or len(idle) == len(inputs[0]):
        return None
    rows = [entry.blob.shape[0] for entry in inputs[0]]
    return Finding(
        RULE.cause,
        f"{rank_list(idle)} {'gets' if len(idle) == 1 else 'get'} no samples",
        "warning",
        step=inputs[0][0].step,
        ranks=tuple(idle),
        locations=at((inputs[0][0].site, f"rows: {per_shard(rows)}")),
        notes=("the step may be right, but the extra devices make it no faster",),
        help="cut the global batch into world_size slices, and give each rank its own",
    )


def _pulses(evidence: Evidence) -> list[list[Pulse]]:
    """Each rank's, if there are enough to judge."""
    by_rank = [rank.of(Pulse) for rank in evidence.ranks]
    return by_rank if len(by_rank) > 1 and min(map(len, by_rank)) >= MIN_PULSES else []


def _no_gradient(evidence: Evidence) -> Finding | None:
    by_rank = _pulses(evidence)
    idle = tuple(rank for rank, pulses in enumerate(by_rank) if all(pulse.local_norm == 0 for pulse in pulses))
    if not 0 < len(idle) < len(by_rank):
        return None
    message = f"the gradient of {rank_list(idle)} is always zero"
    return Finding(RULE.cause, message, "warning", by_rank[0][0].step, idle, help="check that it is given samples")


def _slow(evidence: Evidence) -> Finding | None:
    by_rank = _pulses(evidence)
    if not by_rank:
        return None
    # A busy machine slows one rank and then another, so a rank's best step is set against the others' usual one.
    best = [min(pulse.busy_seconds for pulse in pulses) for pulses in by_rank]
    usual = statistics.median_low(statistics.median(pulse.busy_seconds for pulse in pulses) for pulses in by_rank)
    wait, slowest = max(best) - usual, best.index(max(best))
    if wait <= max(SLOW_SECONDS, SLOW_SHARE * statistics.median(pulse.seconds for pulse in by_rank[0])):
        return None
    return Finding(
        RULE.cause,
        f"the others wait about {wait:.2g} s for rank {slowest} at each step",
        "warning",
        step=by_rank[0][0].step,
        ranks=(slowest,),
        help="look at its data loading, at work that only it does, and at its device's clock and temperature",
    )


def _holding_up(evidence: Evidence) -> Finding | None:
    waiting = [call for rank in evidence.ranks if (call := collectives.pending(rank))]
    busy = {
        index: still
        for index, rank in enumerate(evidence.ranks)
        if not collectives.pending(rank) and not rank.of(End) and (still := rank.last(Standstill))
    }
    if not waiting or not busy:
        return None
    still = next(iter(busy.values()))
    return Finding(
        RULE.cause,
        f"the others have waited {still.seconds:.0f} s in {waiting[0].kind} for {rank_list(busy)}",
        "error" if evidence.stalled else "warning",
        step=waiting[0].step,
        ranks=tuple(busy),
        locations=at((still.stack[-1] if still.stack else None, "it is here"), (waiting[0].site, "they wait here")),
        help="if it is only saving or evaluating, nothing is wrong; otherwise its stack shows where it is stuck",
    )


RULE: Rule = Rule(
    "idle-rank", 270, TOPIC, check, occasions=Occasion.CHECK | Occasion.WATCHED_WINDOW | Occasion.STANDSTILL
)
