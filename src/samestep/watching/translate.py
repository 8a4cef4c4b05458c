"""Turns the ranks' messages into recordings, so that the rules of `check` can judge them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from samestep.recording import events, names
from samestep.recording.events import Blob, Event, Kind, Piece, Site, Sketches, Summary, Value
from samestep.recording.reader import Process, Recording
from samestep.watching.messages import SHARDS, NanOrigin, Part, Position, StepDetails, StepSummary


def from_summaries(by_rank: Iterable[Iterable[StepSummary]]) -> Recording:
    return _recording([[event for summary in own for event in _summary_events(summary)] for own in by_rank])


def from_details(by_rank: Iterable[Iterable[StepDetails]]) -> Recording:
    return _recording([[event for details in own for event in _detail_events(details)] for own in by_rank])


def nan_trace(by_rank: Iterable[Iterable[StepDetails]]) -> Recording:
    """A trace that holds only the op where each rank's NaN began."""
    return _recording([[event for details in own for event in _nan_events(details)] for own in by_rank])


def from_positions(positions: Sequence[Position], quiet_seconds: Sequence[float]) -> Recording:
    """Ranks remember only their last few calls, so those that any rank may have forgotten are left out."""
    oldest: dict[str, int] = {}
    for position in positions:
        own_oldest = {call.group: call.number for call in reversed(position.calls)}
        for group, number in own_oldest.items():
            oldest[group] = max(number, oldest.get(group, 0))
    everyone = tuple(range(len(positions)))
    return _recording(
        [
            list(_position_events(position, seconds, oldest, everyone))
            for position, seconds in zip(positions, quiet_seconds)
        ]
    )


def _recording(by_rank: list[list[Event]]) -> Recording:
    starts = [events.Start(0, 0, rank, len(by_rank), {}, "watched") for rank in range(len(by_rank))]
    return Recording(processes=[Process([start, *own]) for start, own in zip(starts, by_rank)])


def _library(summary: StepSummary) -> Iterator[Event]:
    for library in summary.facts.libraries:
        yield events.Note(summary.step, "library", library)


def _summary_events(summary: StepSummary) -> Iterator[Event]:
    step = summary.step
    facts = summary.facts
    yield from _library(summary)
    if facts.split in ("slices", "by hand"):
        return  # partners rightly have the same inputs, and stages other norms and times
    yield events.Pulse(step, summary.local_grad_norm, facts.seconds, facts.busy_seconds)
    inputs = summary.inputs
    if not inputs and 0 < (summary.local_grad_norm or 0) < math.inf:
        # With no wrapper to show the inputs, equal gradients before the reduction mean equal inputs.
        inputs = summary.digests.get("local")
    if inputs:
        yield events.Input(step, "batch", Blob(inputs, "", (1,)), facts.backward_site, True)


def _detail_events(details: StepDetails) -> Iterator[Event]:
    summary = details.summary
    step = summary.step
    facts = summary.facts
    yield from _library(summary)
    yield from _states(details)
    yield events.Setting(step, events.SPLIT, facts.split)
    yield events.Backward(step, summary.loss, facts.backward_site, op=1)
    if summary.last_loss is not None and not math.isfinite(summary.loss or 0):
        yield events.Backward(step, summary.last_loss, facts.backward_site)
    counts = (0, 0) if facts.split == "by hand" else (facts.num_backwards, facts.num_collectives)
    yield events.Tally(step, *counts)
    yield from _reductions(details)
    optimizer_state: dict[str, str] = {}
    for slot in (slot for slot in details.tables.get("state", ()) if not slot.place):
        optimizer_state[slot.name] = optimizer_state.get(slot.name, "") + str(slot.digest)
    yield events.Update(
        step,
        "",
        facts.site,
        facts.settings,
        _values(details, "gradients", "gradient"),
        parts=() if summary.loss_scaled else (_own_gradient(details),),
        optimizer_state=optimizer_state,
        skipped=summary.loss_scaled and summary.has_non_finite_gradient,
    )


def _values(details: StepDetails, part: Part, kind: Kind) -> dict[str, Value]:
    found = {}
    for tensor in details.tables.get(part, ()):
        piece = Piece((), (tensor.place,)) if tensor.place else None
        blob = Blob(f"{tensor.digest:x}", "", ())
        found[tensor.name] = Value(blob, np.array([tensor.norm]), kind, piece=piece, norm_only=True)
    return found


def _states(details: StepDetails) -> Iterator[Event]:
    """Every model that a finding may name gets a State, which is how a report knows its name."""
    step = details.summary.step
    weights, buffers = _values(details, "weights", "parameter"), _values(details, "buffers", "buffer")
    for part in (part for part in details.tables if part.startswith(SHARDS)):
        weights.update(_values(details, part, "parameter"))
    mentioned = [tensor.name for table in details.tables.values() for tensor in table]
    if details.nan_origin and details.nan_origin.layer:
        mentioned.append(details.nan_origin.layer)
    for model in dict.fromkeys(map(names.model_of, mentioned)):
        yield events.State(step, "train", model, _of_model(weights, model))
        yield events.State(step, "updated", model, _of_model(buffers, model))


def _of_model(values: dict[str, Value], model: str) -> dict[str, Value]:
    return {name: value for name, value in values.items() if names.model_of(name) == model}


def _reductions(details: StepDetails) -> Iterator[Event]:
    step = details.summary.step
    everyone = tuple(range(details.summary.facts.world_size))
    for entry in details.reductions:
        yield events.Collective(
            step,
            "",
            everyone,
            entry.number,
            "all_reduce",
            entry.size,
            entry.dtype,
            entry.site,
            reduction=entry.reduction,
            checksum=np.array([entry.sent_total]),
            magnitude=entry.sent_norm,
        )
        yield events.Completed(step, "", entry.number, np.array([entry.received_total]), (str(entry.received_digest),))


def _own_gradient(details: StepDetails) -> Sketches:
    """Enough of a rank's gradient before the reduction to tell whether a NaN is its own."""
    if details.reductions:  # DDP may average in place, so what was sent is the better witness
        return {"sent": np.array([math.nan if details.summary.sent_non_finite else 0.0])}
    return {tensor.name: np.array([tensor.norm]) for tensor in details.tables.get("local", ())}


def _nan_events(details: StepDetails) -> Iterator[Event]:
    summary = details.summary
    loss_is_finite = math.isfinite(summary.loss or 0)
    origin = details.nan_origin
    if origin is None and loss_is_finite:
        origin = _origin_in_backward(details)
    if origin:
        output = Summary((), 0, 0, 0, 0, 0, num_nan=1)
        layer = origin.layer if names.path_of(origin.layer) else ""
        yield events.Op(summary.step, 1, "", origin.op, None, layer, output, backward=loss_is_finite)
        yield events.Backward(summary.step, summary.loss, None, op=1)


def _origin_in_backward(details: StepDetails) -> NanOrigin | None:
    """There a NaN reaches every layer before the one where it began."""
    non_finite = [tensor.name for tensor in details.tables.get("local", ()) if not math.isfinite(tensor.norm)]
    received_it = details.reductions and not details.summary.sent_non_finite
    if not non_finite or received_it:
        return None
    last = non_finite[-1]
    return NanOrigin("a gradient", names.layer_of(last))


def _position_events(
    position: Position, seconds: float, oldest: dict[str, int], everyone: tuple[int, ...]
) -> Iterator[Event]:
    calls = [replace(call, members=call.members or everyone) for call in position.calls]
    step = calls[-1].step if calls else 1
    for call in calls:
        if call is calls[-1] and position.waiting:
            yield call
        elif call.number >= oldest[call.group] and len(call.members) == len(everyone):
            yield call
            yield events.Completed(call.step, call.group, call.number)
    yield events.Standstill(step, seconds, tuple(Site(frame.file, frame.line) for frame in position.stack))
    if position.finished and not position.waiting:
        yield events.End(step, "finished")
