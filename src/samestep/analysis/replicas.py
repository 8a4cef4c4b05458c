"""Compares the ranks with each other. None of this needs a reference."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from samestep.analysis.collectives import odd_ones
from samestep.analysis.fit import original_name
from samestep.analysis.gradients import differing, is_finite, norm, own_gradient, updates
from samestep.recording.events import Backward, Collective, End, Fetch, State, Tally, Update, Value
from samestep.recording.reader import Process, Recording

MOMENTS = ("train", "eval")  # at which a step uses a model


def steps(recording: Recording) -> list[int]:
    """The steps that every rank recorded."""
    by_rank = [{update.step for update in rank.of(Update)} for rank in recording.ranks]
    return sorted(set.intersection(*by_rank)) if by_rank else []


def values_at(process: Process, step: int, *moments: str) -> dict[str, Value]:
    """A tensor's value at the first of these moments that has one."""
    latest = {(state.model, state.moment): state for state in process.of(State, step)}.values()
    states = [state for moment in reversed(moments) for state in latest if state.moment == moment]
    return {name: value for state in states for name, value in state.values.items()}


def in_use(process: Process, step: int) -> dict[str, Value]:
    return values_at(process, step, *MOMENTS)


def apart(values: list[Value]) -> bool:
    """Whether copies differ by more than reducing in another order would make them."""
    first = values[0]
    if first.sharded or len({value.blob.shape for value in values}) > 1 or len({v.blob.digest for v in values}) == 1:
        return False
    if first.norm_only:
        return True
    with np.errstate(all="ignore"):
        return not all(norm(value.sketch - first.sketch) <= 3e-7 * norm(first.sketch) for value in values[1:])


@dataclass(frozen=True)
class Drift:
    step: int
    values: dict[str, list[Value]]  # each rank's copy of the tensors that differ

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.values)

    def without(self, names: set[str]) -> "Drift":
        return Drift(self.step, {name: copies for name, copies in self.values.items() if name not in names})

    @property
    def odd_ranks(self) -> tuple[int, ...]:
        return tuple(odd_ones({rank: value.blob.digest for rank, value in enumerate(self.values[self.names[0]])}))


def drifts(recording: Recording, *moments: str) -> Iterator[Drift]:
    """Each step's tensors that the ranks hold different values of. BatchNorm's running figures are left out."""
    ranks = recording.ranks
    for step in sorted({state.step for state in ranks[0].of(State)}) if len(ranks) > 1 else ():
        # A model that one rank alone evaluates is compared at the moment that all ranks share.
        found: dict[str, list[Value]] = {}
        for moment in moments:
            by_rank = [values_at(rank, step, moment) for rank in ranks]
            for name, value in by_rank[0].items():
                copies = [values[name] for values in by_rank if name in values]
                if value.kind != "running-statistic" and len(copies) == len(ranks) and apart(copies):
                    found.setdefault(name, copies)
        if found:
            yield Drift(step, found)


def unread(recording: Recording, step: int) -> set[str]:
    """The tensors that no rank's forward pass read in a step, and that got no gradient."""
    by_rank = [{name for state in rank.of(State, step) for name in state.unread} for rank in recording.ranks]
    trained = {name for update in updates(recording, step) for name in update.gradients}
    return set.intersection(*by_rank) - trained


def first_use(process: Process) -> dict[str, int]:
    """The step at which each tensor's initial value was seen. A watched run shows that only in its first steps."""
    states = [
        state for state in process.of(State) if state.moment != "updated" and (state.step <= 2 or not process.of(Tally))
    ]
    return {name: state.step for state in reversed(states) for name in state.values}


def apart_from_the_start(recording: Recording, drift: Drift) -> list[str]:
    """The tensors whose copies were never equal, as opposed to parted by a line that updates them."""
    first_seen = first_use(recording.ranks[0])
    return [name for name in drift.names if first_seen.get(name) == drift.step and _is_initial(recording, drift, name)]


def _is_initial(recording: Recording, drift: Drift, name: str) -> bool:
    process, first = recording.ranks[0], drift.values[name][0]
    if first.kind == "parameter":
        return True
    moments = [[values_at(rank, drift.step, moment).get(name) for rank in recording.ranks] for moment in MOMENTS]
    if any(all(copies) and not apart([copy for copy in copies if copy]) for copies in moments):
        return False
    # An optimizer may take several steps between two such updates.
    values = (in_use(process, step).get(name) for step in steps(recording) if step > drift.step)
    later = next((value for value in values if value and value.blob != first.blob), None)
    rewritten = later and first.written_at and later.written_at == first.written_at
    # What a forward pass updates is seen before the first of them, so that is its initial value.
    return not (rewritten and first.written_outside)


def unsynced(found: list[Update]) -> list[str]:
    """The gradients that differ between ranks as the optimizer gets them."""
    whole = [{n: s for n, s in own_gradient(u).items() if not u.gradients[n].sharded} for u in found]
    names = dict.fromkeys(name for other in whole[1:] for name in differing(other, whole[0]))
    names |= dict.fromkeys(name for name, value in found[0].gradients.items() if value.norm_only)
    return [n for n in names if len({u.gradients[n].blob.digest if n in u.gradients else "" for u in found}) > 1]


def first_non_finite(recording: Recording) -> int | None:
    """The first step with a NaN or Inf in a loss, a gradient or a weight. A loss scaler's own skips are none."""
    found = [step for rank in recording.ranks if (step := first_non_finite_in(rank)) is not None]
    return min(found, default=None)


def first_non_finite_in(process: Process) -> int | None:
    for event in process.events:
        if isinstance(event, Backward) and event.loss is not None and not math.isfinite(event.loss):
            return event.step
        if isinstance(event, Update) and not event.skipped and not is_finite(own_gradient(event)):
            return event.step
        if isinstance(event, State) and event.moment == "updated":
            weights = {name: value.sketch for name, value in event.values.items() if value.kind == "parameter"}
            if not is_finite(weights):
                return event.step
    return None


@dataclass(frozen=True)
class Effort:
    """What a rank did between two updates."""

    batches: int
    backwards: int
    collectives: int
    updated: bool
    over: bool  # the rank got to the end of this step, or of the script


def efforts(process: Process) -> dict[int, Effort]:
    if tallies := process.of(Tally):
        return {tally.step: Effort(0, tally.backwards, tally.collectives, True, True) for tally in tallies}
    training = set(process.training_passes())
    batches = Counter(fetch.step for fetch in process.of(Fetch) if fetch.key in training)
    last = process.last(End)
    known = {event.step for event in [*process.of(Update), *process.of(Backward)]}
    return {
        step: Effort(
            batches[step],
            len(process.of(Backward, step)),
            len(process.of(Collective, step)),
            any(not update.skipped for update in process.of(Update, step)),
            over=bool(process.of(Update, step)) or (last is not None and last.reason == "finished"),
        )
        for step in known
    }


def first_skip(recording: Recording) -> tuple[int, list[int], str] | None:
    """The first step at which some ranks let an update or a batch go by: the step, those ranks, and which."""
    by_rank = [efforts(rank) for rank in recording.ranks]
    for step in sorted(set.intersection(*map(set, by_rank))) if len(by_rank) > 1 else ():
        now = [entry[step] for entry in by_rank]
        stepped = [effort for effort in now if effort.updated]
        if not stepped:
            continue
        usual = min(stepped, key=lambda effort: (effort.backwards, effort.batches))
        missed = [
            rank
            for rank, effort in enumerate(now)
            if (effort.backwards >= max(1, usual.backwards) and effort.over and not effort.updated)
            or (effort.backwards > usual.backwards and effort.collectives > usual.collectives)
        ]
        if missed:
            return step, missed, "update"
        # One rank may read for all, so only ranks that read at all are compared.
        spare = [effort.batches - effort.backwards for effort in now]
        unequal = len({effort.batches for effort in now}) > 1
        if all(effort.batches and effort.updated for effort in now) and unequal and max(spare) > min(spare):
            return step, [rank for rank, count in enumerate(spare) if count > min(spare)], "batch"
    return None


def first_setting_difference(recording: Recording) -> tuple[int, int, str, list[float]] | None:
    """The step, parameter group and name of a setting that differs between ranks, with each rank's value."""
    for step in steps(recording):
        for group, settings in enumerate(zip(*(update.settings for update in updates(recording, step)))):
            for key in sorted(settings[0], key=lambda key: key != "lr"):
                values = [entry[key] for entry in settings if key in entry]
                if not all(math.isclose(value, values[0], rel_tol=1e-6) for value in values):
                    return step, group, key, values
    return None


def copies_apart(process: Process, reference: Process | None, step: int) -> list[str]:
    """Parameters of hand-made towers, which one device lacks, that are not equal to the first tower's."""
    values, own = in_use(process, step), in_use(reference, step) if reference else {}
    copies = {name: original_name(name) for name in values if own and name not in own}
    return [
        n
        for n, first in copies.items()
        if first in values and values[n].kind == "parameter" and apart([values[first], values[n]])
    ]
