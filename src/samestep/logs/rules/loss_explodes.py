"""The first metric to turn worse is a loss term, and it blows up."""

from collections.abc import Iterator

from samestep import causes
from samestep.logs.aligned import Logs
from samestep.logs.departures import MIN_POINTS_ALONE, comparable
from samestep.logs.divergence import Divergence
from samestep.logs.rule import AFFECTED_TOO, NOT_LOGGED, TOO_FEW_VALUES, LogRule
from samestep.outcomes import Passed, Result, Skipped

CAUSE = causes.named("loss-explodes")
TOPIC = "the loss"
LIKELY = ("state-not-synced", "gradient-scale", "stale-gradient", "collective-corrupt")


def check(logs: Logs) -> Iterator[Result]:
    losses = logs.with_role("loss")
    if not losses:
        yield Skipped(TOPIC, NOT_LOGGED)
    exploded = {entry.series.name for entry in logs.departures if entry.is_exploded_loss}
    for loss in losses:
        if loss.bad.name in exploded:
            yield Skipped(loss.bad.name, AFFECTED_TOO)
        elif loss.bad.finite.y.size >= MIN_POINTS_ALONE or comparable(loss):
            yield Passed(loss.bad.name)
        else:
            yield Skipped(loss.bad.name, TOO_FEW_VALUES)
    divergence = Divergence.of(logs)
    if divergence and divergence.first.is_exploded_loss:
        first = divergence.first
        blows_up = "blows up first" if divergence.later else "blows up"
        yield divergence.finding(CAUSE, f"{first.series.name} {blows_up}, from {divergence.moment(first)}", LIKELY)


RULE = LogRule(CAUSE, TOPIC, check, priority=20)
