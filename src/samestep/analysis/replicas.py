"""Compares the ranks with each other. None of this needs a reference."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from samestep.analysis.collectives import odd_ones
from samestep.analysis.gradients import (
    computed,
    differing,
    is_finite,
    norm,
    own_gradient,
    ranks_disagree,
    updates,
)
from samestep.analysis.layout import Layout
from samestep.recording.events import Backward, End, State, Tally, Update, Value
from samestep.recording.names import in_first_model
from samestep.recording.reader import Process, Recording

MOMENTS = ("train", "eval")  # at which a step uses a model
SAME_COPY = 3e-7  # a few float32 roundings
SAME_SETTING = 1e-6  # a rate may have passed through a float32
WATCHED_START = 2  # a watched run shows a tensor's initial value only up to this step


def steps(recording: Recording) -> list[int]:
    """The steps that every rank recorded."""
    by_rank = [{update.step for update in rank.of(Update)} for rank in recording.ranks]
    return sorted(set.intersection(*by_rank)) if by_rank else []


def reached(recording: Recording, step: int) -> bool:
    """Whether every rank got through a step, and ended in good order."""
    return step in steps(recording) and all(rank.of(End) for rank in recording.ranks)


def values_at(process: Process, step: int, *moments: str) -> dict[str, Value]:
    """A tensor's value at the first of these moments that has one."""
    latest = {(state.model, state.moment): state for state in process.of(State, step)}.values()
    states = [state for moment in reversed(moments) for state in latest if state.moment == moment]
    return {name: value for state in states for name, value in state.values.items()}


def in_use(process: Process, step: int) -> dict[str, Value]:
    return values_at(process, step, *MOMENTS)


def apart(copies: list[Value]) -> bool:
    """Whether copies differ by more than reducing in another order would make them."""
    first = copies[0]
    if len({value.blob.shape for value in copies}) > 1 or len({value.blob.digest for value in copies}) == 1:
        return False
    if first.norm_only:
        return True
    with np.errstate(all="ignore"):
        return not all(norm(value.sketch - first.sketch) <= SAME_COPY * norm(first.sketch) for value in copies[1:])


def holders_apart(by_rank: list[dict[str, Value]], name: str) -> list[int]:
    """The ranks that hold one place of a tensor, if their copies of it differ."""
    for ranks in Layout(by_rank).copies(name):
        if apart([by_rank[rank][name] for rank in ranks]):
            return ranks
    return []


@dataclass(frozen=True)
class Drift:
    step: int
    values: dict[str, list[Value]]  # each rank's value of the tensors that differ
    holders: dict[str, list[int]] = field(default_factory=dict)  # those ranks, which in a pipeline are not all

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.values)

    def without(self, names: set[str]) -> "Drift":
        return replace(self, values={name: copies for name, copies in self.values.items() if name not in names})

    @property
    def odd_ranks(self) -> tuple[int, ...]:
        name = self.names[0]
        values = self.values[name]
        holders = holders_apart([{name: value} for value in values], name)
        ranks = self.holders.get(name, range(len(values)))
        return tuple(odd_ones({ranks[index]: values[index].blob.digest for index in holders}))


def drifts(recording: Recording, *moments: str) -> Iterator[Drift]:
    """Each step's tensors that the ranks hold different values of. BatchNorm's running figures are left out."""
    ranks = recording.ranks
    if len(ranks) < 2:
        return
    for step in sorted({state.step for state in ranks[0].of(State)}):
        # A model that one rank alone evaluates is compared at the moment that all ranks share.
        found: dict[str, list[Value]] = {}
        holders: dict[str, list[int]] = {}
        for moment in moments:
            by_rank = [values_at(rank, step, moment) for rank in ranks]
            for name in _differing_copies(by_rank):
                holders.setdefault(name, [rank for rank, values in enumerate(by_rank) if name in values])
                found.setdefault(name, [values[name] for values in by_rank if name in values])
        if found:
            yield Drift(step, found, holders)


def _differing_copies(by_rank: list[dict[str, Value]]) -> list[str]:
    layout = Layout(by_rank)
    kinds = {name: value.kind for values in by_rank for name, value in values.items()}
    compared = [name for name, kind in kinds.items() if kind != "running-statistic"]
    shared = [name for name in compared if layout.is_split(name) or layout.is_held(name)]
    return [name for name in shared if holders_apart(by_rank, name)]


def unread(recording: Recording, step: int) -> set[str]:
    """The tensors that no rank's forward pass read in a step, and that got no gradient."""
    by_rank = [{name for state in rank.of(State, step) for name in state.unread} for rank in recording.ranks]
    trained = {name for update in updates(recording, step) for name in update.gradients}
    return set.intersection(*by_rank) - trained


def first_use(process: Process) -> dict[str, int]:
    """The step at which each tensor's initial value was seen."""
    last_step = WATCHED_START if process.of(Tally) else math.inf
    states = [state for state in process.of(State) if state.moment != "updated" and state.step <= last_step]
    return {name: state.step for state in reversed(states) for name in state.values}


def apart_from_the_start(recording: Recording, drift: Drift) -> list[str]:
    """The tensors whose copies were never equal, as opposed to parted by a line that updates them."""
    first_seen = {name: step for rank in reversed(recording.ranks) for name, step in first_use(rank).items()}
    return [name for name in drift.names if first_seen.get(name) == drift.step and _is_initial(recording, drift, name)]


def _is_initial(recording: Recording, drift: Drift, name: str) -> bool:
    first = drift.values[name][0]
    if first.kind == "parameter":
        return True
    if _was_equal_in(recording, drift.step, name):
        return False
    # What a forward pass updates is seen before the first of them, so that is its initial value.
    return not (first.written_outside and _is_rewritten_by_its_line(recording, drift.step, name, first))


def _was_equal_in(recording: Recording, step: int, name: str) -> bool:
    for moment in MOMENTS:
        by_rank = [values_at(rank, step, moment) for rank in recording.ranks]
        if Layout(by_rank).is_held(name) and not holders_apart(by_rank, name):
            return True
    return False


def _is_rewritten_by_its_line(recording: Recording, step: int, name: str, first: Value) -> bool:
    """Whether the next change comes from the line that wrote this value. It may be several steps away."""
    for later in (in_use(recording.ranks[0], later).get(name) for later in steps(recording) if later > step):
        if later and later.blob != first.blob:
            return first.written_at is not None and later.written_at == first.written_at
    return False


def unsynced(found: list[Update]) -> list[str]:
    """The gradients that differ between ranks as the optimizer gets them."""
    layout = Layout.of_gradients(found)
    suspects = ranks_disagree(layout, [own_gradient(update) for update in found])
    suspects += [name for name, value in found[0].gradients.items() if value.norm_only]

    def bits_differ(name: str, ranks: list[int]) -> bool:
        values = [found[rank].gradients.get(name) for rank in ranks]
        return len({value.blob.digest if value else "" for value in values}) > 1

    apart = [name for name in dict.fromkeys(suspects) if any(bits_differ(name, ranks) for ranks in layout.copies(name))]
    return [name for name in apart if not _is_reduced_for_its_owner(found, name)]


def _is_reduced_for_its_owner(found: list[Update], name: str) -> bool:
    """Where the ranks share out the parameters, only one optimizer gets each gradient, and that is not its own."""
    owners = [update for update in found if name in update.gradients]
    others_leave_it = all(name in update.gradients or any(name in part for part in update.copies) for update in found)
    if len(owners) != 1 or not others_leave_it or (own := computed(owners[0]).get(name)) is None:
        return False
    given = owners[0].gradients[name].sketch
    return bool(differing({name: given / (norm(given) or 1)}, {name: own / (norm(own) or 1)}))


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


class SettingDifference(NamedTuple):
    step: int
    group: int
    key: str
    by_rank: list[float]


def first_setting_difference(recording: Recording) -> SettingDifference | None:
    for step in steps(recording):
        for group, settings in enumerate(zip(*(update.settings for update in updates(recording, step)))):
            for key in sorted(settings[0], key=lambda key: key != "lr"):
                values = [entry[key] for entry in settings if key in entry]
                if not all(math.isclose(value, values[0], rel_tol=SAME_SETTING) for value in values):
                    return SettingDifference(step, group, key, values)
    return None


def copies_apart(process: Process, reference: Process | None, step: int) -> list[str]:
    """Parameters of hand-made towers, which one device lacks, that are not equal to the first tower's."""
    on_one_device = in_use(reference, step) if reference else {}
    if not on_one_device:
        return []
    values = in_use(process, step)
    copies = [name for name, value in values.items() if name not in on_one_device and value.kind == "parameter"]
    return [
        name
        for name in copies
        if in_first_model(name) in values and apart([values[in_first_model(name)], values[name]])
    ]
