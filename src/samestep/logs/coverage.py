"""How much of the logs the rules could judge, as the report says it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from samestep.logs.aligned import Logs
from samestep.logs.clocks import ORDER
from samestep.logs.departures import MIN_POINTS, MIN_POINTS_ALONE, WATCHED_ROLES, comparable
from samestep.logs.names import is_evaluation, role
from samestep.logs.series import Series
from samestep.outcomes import Outcome, Skipped, in_order, not_checked
from samestep.rules.phrases import some

MAX_LISTED = 8
MIN_OVERLAP = 0.1  # of the longer log. A run that had hardly begun proves nothing
MAX_LENGTH_DIFFERENCE = 0.1  # of the good log. Beyond it, the report says that the rest was not compared
# A loss has stopped if it is silent at the end for this share of the log, and for this many of its longest gaps.
SILENT_SHARE, SILENT_GAPS = 0.2, 3


def listed(names: Sequence[str]) -> str:
    if len(names) <= MAX_LISTED:
        return ", ".join(names)
    return ", ".join([*names[: MAX_LISTED - 1], some(names[MAX_LISTED - 1 :])])


def num_values_compared(logs: Logs) -> dict[str, int]:
    """By column."""
    if not logs.good:
        return {bad.name: bad.y.size for bad, _ in logs.with_role("loss", "score") if bad.y.size >= MIN_POINTS_ALONE}
    shared = filter(None, map(comparable, logs.with_role(*WATCHED_ROLES)))
    return {bad.name: bad.y.size for bad, _ in shared}


def obstacle(logs: Logs, compared: Collection[str]) -> str:
    """Why finding no error would prove nothing, if it would not."""
    if all(role(name) == "norm" for name in compared):
        columns = "; ".join(f"{log.name} has {listed(log.columns)}" for log in [*logs.good, logs.bad])
        if logs.good:
            return f"no loss or score that the logs share has {MIN_POINTS} values over one stretch: {columns}"
        return f"no loss or score has {MIN_POINTS_ALONE} values: {columns}"
    for loss, _ in logs.with_role("loss"):
        if loss.name in compared and not is_evaluation(loss.name) and _stops_early(loss, logs.bad.last_step):
            return (
                f"{loss.name} has no value after {logs.bad.unit} {loss.steps[-1]:.10g} of {logs.bad.last_step:.10g}. "
                "Some writers save NaN as null or as an empty cell"
            )
    shorter, longer = sorted([logs.bad.end, _good_end(logs)])
    if shorter < MIN_OVERLAP * longer:
        return f"the runs overlap only until {logs.axis} {shorter:.6g} of {longer:.6g}"
    return ""


def _stops_early(loss: Series, last_step: float) -> bool:
    silence = last_step - loss.steps[-1]
    return bool(silence > max(SILENT_SHARE * (last_step - loss.steps[0]), SILENT_GAPS * np.diff(loss.steps).max()))


def _good_end(logs: Logs) -> float:
    return max((log.end for log in logs.good), default=logs.bad.end)


def columns_in_order(logs: Logs, outcomes: Sequence[Outcome]) -> tuple[str, ...]:
    """As one entry, in the log's order with the rates last. A finding fails each column that it names."""
    blamed = [
        Outcome.of(outcome.cause, column, [finding])
        for outcome in outcomes
        for finding in outcome.findings
        for column in finding.subjects
    ]
    columns = sorted(logs.bad.columns, key=lambda name: role(name) == "rate")
    places = {name: place for place, name in enumerate(columns)}
    fine = sorted(in_order([*outcomes, *blamed]), key=lambda topic: places.get(topic, len(places)))
    return (listed(fine),) if fine else ()


def left_unchecked(logs: Logs, outcomes: Sequence[Outcome]) -> tuple[str, ...]:
    """A column is listed once, with the first reason given, and not at all if a finding names it."""
    mentioned = {name for outcome in outcomes for finding in outcome.findings for name in finding.subjects}
    skipped = []
    for entry in (entry for outcome in outcomes for entry in outcome.skipped):
        if entry.topic not in mentioned:
            mentioned.add(entry.topic)
            skipped.append(entry)
    mentioned.update(entry.topic for outcome in outcomes for entry in outcome.passed)
    skipped += [Skipped(name, "only searched for NaN") for name in logs.bad.columns if name not in mentioned]
    return not_checked([abridged(Outcome.of("", "", [*skipped, *_beyond_any_rule(logs)]))])


def abridged(outcome: Outcome) -> Outcome:
    """With one short list for each reason, since a log may have thousands of columns."""
    by_reason: dict[str, list[str]] = defaultdict(list)
    for skipped in outcome.skipped:
        by_reason[skipped.reason].append(skipped.topic)
    rest = [result for result in outcome.results if not isinstance(result, Skipped)]
    return replace(outcome, results=(*rest, *(Skipped(listed(topics), why) for why, topics in by_reason.items())))


def _beyond_any_rule(logs: Logs) -> Iterator[Skipped]:
    good_end = _good_end(logs)
    if logs.good and abs(good_end - logs.bad.end) > MAX_LENGTH_DIFFERENCE * good_end:
        shared_end = min(good_end, logs.bad.end)
        yield Skipped("the rest of the longer run", f"the other ends at {logs.axis} {shared_end:.6g}")
    if logs.good and logs.axis in ("step", ORDER) and not logs.bad.steps_per_epoch:
        reason = "no epoch or count of samples is logged; give --samples-per-step if they differ"
        yield Skipped("whether a step holds as many samples in each run", reason)
    yield Skipped("faults that cost less than another seed would", "`samestep check` finds those")
