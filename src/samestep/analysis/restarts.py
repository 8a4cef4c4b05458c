"""What a resumed run has lost, against one that went on from the same save."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from samestep.analysis import gradients
from samestep.analysis.gradients import norm
from samestep.analysis.replicas import SAME_SETTING
from samestep.analysis.updates import IMPLEMENTATION
from samestep.recording import names
from samestep.recording.events import Progress, Saved
from samestep.recording.reader import Process, Recording

SAME_VALUE = 1e-5  # a checkpoint keeps every bit, but a first step may reduce in another order
SAME_BUFFER = 1e-4  # it has been through a forward pass
SAME_LOSS = 1e-4
DRIFT = 0.1  # of how far the weights have moved since the save. Adam magnifies rounding
SAME_SAVE = 0.01
Kind = Literal["weights", "optimizer", "schedule", "samples", "generators", "buffers", "saved", "other"]


@dataclass
class Lost:
    """One kind of state that the restart did not bring back."""

    kind: Kind
    turn: int  # the step at which it first shows, counted from 0 at the restart
    ranks: list[int] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)
    detail: str = ""


@dataclass(frozen=True)
class Restart:
    unbroken: Recording
    resumed: Recording = field(default_factory=Recording)
    problem: str = ""  # why the two cannot be compared

    @property
    def first_step(self) -> int:
        """Of the unbroken run, after the save."""
        return min(progress.step for progress in self.unbroken.everywhere(Progress))

    @property
    def num_steps(self) -> int:
        return min((len(rank.of(Progress)) for run in (self.unbroken, self.resumed) for rank in run.ranks), default=0)


Turns = list[tuple[Progress, Progress]]  # one rank's steps: unbroken, and resumed
Sign = tuple[int, list[str], str]  # the turn, the subjects, and what was seen


def lost_state(restart: Restart) -> dict[Kind, Lost]:
    """What follows from other lost state is left out."""
    pairs = list(zip(restart.unbroken.ranks, restart.resumed.ranks))
    by_rank = [list(zip(unbroken.of(Progress), resumed.of(Progress))) for unbroken, resumed in pairs]
    found: dict[Kind, Lost] = {}

    def look_for(kind: Kind, test: Callable[[int, Turns], Sign | None]) -> None:
        for rank, turns in enumerate(by_rank):
            if sign := test(rank, turns):
                lost = found.setdefault(kind, Lost(kind, sign[0], detail=sign[2]))
                lost.ranks.append(rank)
                lost.subjects += sign[1]

    look_for("weights", _weights)
    look_for("optimizer", _optimizer)
    look_for("schedule", _schedule)
    look_for("samples", _samples)
    # Other weights or samples give another loss at once, and anything else that is lost does from the next step on.
    sound = min((lost.turn + (lost.kind in ("optimizer", "schedule")) for lost in found.values()), default=math.inf)
    if sound:
        look_for("generators", lambda _, turns: _generators(turns[:1]))
    if sound and "generators" not in found:
        look_for("buffers", _buffers)
    if not found:
        look_for("other", _drift)
    if not found:
        look_for("generators", lambda _, turns: _generators(turns))
    if not found:
        look_for("saved", lambda rank, _: _next_save(*pairs[rank], restart.first_step))
    return found


def could_hide(found: Collection[Kind], kind: Kind) -> bool:
    """Whether these kinds keep another kind from showing."""
    if kind in ("generators", "buffers"):
        return not {"weights", "samples", "generators"}.isdisjoint(found)
    return kind in ("other", "saved") and bool(found)


def _apart(one: np.ndarray, other: np.ndarray, share: float) -> bool:
    return one.shape != other.shape or norm(one - other) > share * max(norm(one), norm(other))


def _changed(rank: int, turn: tuple[Progress, Progress], kinds: set[str], share: float) -> list[str]:
    """Only rank 0 is held to a model that is not trained, since an average is often kept there alone."""
    unbroken, resumed = turn
    found = []
    for name, value in unbroken.tensors.items():
        matters = not rank or names.model_of(name) in unbroken.trained
        other = resumed.tensors.get(name)
        if matters and other and value.kind in kinds and _apart(value.sketch, other.sketch, share):
            found.append(name)
    return found


def _weights(rank: int, turns: Turns) -> Sign | None:
    changed = _changed(rank, turns[0], {"parameter"}, SAME_VALUE)
    return (0, changed, "") if changed else None


def _buffers(rank: int, turns: Turns) -> Sign | None:
    """Each rank has running statistics of its own, and only the first's are used."""
    changed = _changed(rank, turns[0], {"buffer"} if rank else {"buffer", "running-statistic"}, SAME_BUFFER)
    return (0, changed, "") if changed else None


def _optimizer(rank: int, turns: Turns) -> Sign | None:
    """At the first update of each optimizer."""
    seen = set()
    for turn, (unbroken, resumed) in enumerate(turns):
        if unbroken.optimizer in seen:
            continue
        seen.add(unbroken.optimizer)
        lost = defaultdict(list)
        for name, slots in unbroken.slots.items():
            for slot, sketch in slots.items():
                if _apart(sketch, resumed.slots.get(name, {}).get(slot, np.zeros_like(sketch)), SAME_VALUE):
                    lost[name].append(slot)
        if lost:
            name, slots_lost = next(iter(lost.items()))
            how = "has another" if name in resumed.slots else "starts with no"
            return turn, list(lost), f"{name} {how} {', '.join(slots_lost)}"
    return None


def _settings(unbroken: Progress, resumed: Progress) -> Iterator[tuple[str, float, float]]:
    for group, other in zip(unbroken.settings, resumed.settings):
        # The others take effect through the rate, or else show in the weights.
        for key in sorted(group.keys() & other.keys() - IMPLEMENTATION - {"initial_lr"}, key=lambda key: key != "lr"):
            yield key, group[key], other[key]


def _schedule(rank: int, turns: Turns) -> Sign | None:
    for turn, pair in enumerate(turns):
        for key, unbroken, resumed in _settings(*pair):
            if not math.isclose(unbroken, resumed, rel_tol=SAME_SETTING):
                return turn, [key], f"{key} is {resumed:.6g}, where the unbroken run has {unbroken:.6g}"
    return None


def _samples(rank: int, turns: Turns) -> Sign | None:
    for turn, (unbroken, resumed) in enumerate(turns):
        # A run may try its model out while it sets up.
        if resumed.inputs[len(resumed.inputs) - len(unbroken.inputs) :] != unbroken.inputs:
            return turn, [], _other_generators(unbroken, resumed)
    return None


def _other_generators(unbroken: Progress, resumed: Progress) -> str:
    apart = [name for name, state in unbroken.generators.items() if resumed.generators.get(name) != state]
    return f"the random generators of {', '.join(apart)} are in another state" if apart else ""


def _generators(turns: Turns) -> Sign | None:
    """A generator's state matters only where it changes a loss."""
    for turn, (unbroken, resumed) in enumerate(turns):
        for expected, found in zip(reversed(unbroken.losses), reversed(resumed.losses)):
            if not math.isclose(expected, found, rel_tol=SAME_LOSS) and _other_generators(unbroken, resumed):
                return turn, [], f"the same weights and samples give a loss of {found:.6g}, and not {expected:.6g}"
    return None


def _drift(rank: int, turns: Turns) -> Sign | None:
    def weights(progress: Progress) -> dict[str, np.ndarray]:
        values = progress.tensors.items()
        return {name: v.sketch for name, v in values if v.kind == "parameter" and name in turns[-1][0].tensors}

    start = weights(turns[0][0])
    for turn, (unbroken, resumed) in enumerate(turns):
        moved = gradients.distances(weights(unbroken), gradients.only(start, weights(unbroken)))
        apart = gradients.distances(weights(unbroken), weights(resumed))
        limit = DRIFT * math.hypot(*moved.values()) + SAME_VALUE * gradients.whole_norm(start)
        if turn and math.hypot(*apart.values()) > limit:
            return turn, sorted(apart, key=lambda name: -apart[name])[:1], ""
    return None


def _next_save(unbroken: Process, resumed: Process, first_step: int) -> Sign | None:
    """It shows state that no module holds, such as an average in a dictionary."""
    for save in unbroken.of(Saved):
        turn = save.step - first_step
        twins = [other for other in resumed.of(Saved, turn + 1) if other.site == save.site]
        for twin in twins:
            keys = [key for key, value in save.tensors.items() if key in twin.tensors and value.sketch.size > 1]
            if changed := [
                key for key in keys if _apart(save.tensors[key].sketch, twin.tensors[key].sketch, SAME_SAVE)
            ]:
                return turn, changed, ""
    return None
