"""The numbers that a script reports after an evaluation, on the ranks and on one device."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from samestep.recording.events import (
    Backward,
    Draw,
    Fetch,
    Reported,
    Scored,
    ScoredByChance,
    Site,
    Skip,
    State,
    Update,
)
from samestep.recording.reader import Process

SAME_SCORE = 1e-4  # one device adds the samples up in another order


class Place(NamedTuple):
    """Names one number in every run."""

    step: int
    sites: tuple[Site, ...]
    wording: str
    repeat: int  # how often the same line came before, in this step
    position: int


@dataclass(frozen=True)
class Number:
    text: str
    label: str

    @property
    def value(self) -> float:
        return float(self.text)

    def equals(self, other: "Number", last_digits: float = 1.01) -> bool:
        """But for the last digit that both show. A value that happens to be round, such as 0.5, shows them all."""
        if not math.isfinite(self.value + other.value):
            return self.text == other.text
        units = [10.0 ** int(Decimal(number.text).as_tuple().exponent) for number in (self, other)]
        slack = last_digits * min(units) + SAME_SCORE * abs(self.value)
        return abs(self.value - other.value) <= slack


Numbers = dict[Place, Number]


def is_evaluation(call: Scored, training_passes: Collection[str], trained_models: Collection[str]) -> bool:
    """A frozen teacher runs without gradients too, but on what is trained on."""
    if call.key and call.key not in training_passes:
        return True
    return not call.from_batch and call.model in trained_models


def evaluations(process: Process) -> dict[int, list[Scored]]:
    """By step."""
    training = set(process.training_passes())
    trained = {state.model for state in process.of(State) if state.moment == "train"}
    found = defaultdict(list)
    for call in process.of(Scored):
        if is_evaluation(call, training, trained):
            found[call.step].append(call)
    return dict(found)


def reported(process: Process) -> Numbers:
    """What follows an evaluation. A line that also appears in the middle of one only shows its progress."""
    lines = list(_after_evaluations(process))
    progress = {(line.sites, line.wording) for line, is_midway in lines if is_midway}
    counts: Counter[Hashable] = Counter()
    found = {}
    for line, _ in lines:
        key = line.step, line.sites, line.wording
        if key[1:] not in progress:
            for position, (text, label) in enumerate(zip(line.numbers, line.labels)):
                found[Place(*key, counts[key], position)] = Number(text, label)
        counts[key] += 1
    return found


def _after_evaluations(process: Process) -> Iterator[tuple[Reported, bool]]:
    """Each line, and whether the same evaluation went on after it."""
    calls = {id(call) for found in evaluations(process).values() for call in found}
    waiting: list[Reported] = []
    latest: Scored | None = None
    for event in process.events:
        if isinstance(event, Scored) and id(event) in calls:
            goes_on = latest is not None and (latest.key, latest.model) == (event.key, event.model)
            yield from ((line, goes_on) for line in waiting)
            waiting, latest = [], event
        elif isinstance(event, Backward):
            yield from ((line, False) for line in waiting)
            waiting, latest = [], None
        elif isinstance(event, Reported) and latest:
            waiting.append(event)
    yield from ((line, False) for line in waiting)


def samples_evaluated(processes: Sequence[Process], step: int) -> set[Hashable]:
    found: set[Hashable] = set()
    for process in processes:
        training = set(process.training_passes())
        calls = evaluations(process).get(step, [])
        keys = {call.key for call in calls} - training - {""}
        found.update(sample for fetch in process.of(Fetch) if fetch.key in keys for sample in fetch.samples)
        found.update(row for call in calls if call.key not in keys for row in call.rows.tolist())
    return found


def was_cut_short(ranks: Sequence[Process], step: int) -> bool:
    return any(skip.key == call.key for rank in ranks for skip in rank.of(Skip, step) for call in rank.of(Scored, step))


def why_not_comparable(ranks: Sequence[Process], one: Process, step: int) -> str:
    """Whether one device scored the same samples, with nothing left to chance."""
    if step not in evaluations(one):
        return "the 1-rank run did not get to it"
    if samples_evaluated(ranks, step) != samples_evaluated([one], step):
        return "the 1-rank run evaluated other samples"
    before_training = []
    for event in (event for event in one.events if event.step == step):
        if isinstance(event, Backward):
            break
        before_training.append(event)
    last = max((i for i, event in enumerate(before_training) if isinstance(event, (Scored, Reported))), default=0)
    if any(isinstance(event, (Draw, ScoredByChance)) for event in before_training[: last + 1]):
        return "it draws random numbers"
    return ""


@dataclass(frozen=True)
class Difference:
    place: Place
    by_rank: dict[int, Number]  # of the ranks that report it
    alone: Number

    @property
    def on_ranks(self) -> Number:
        return next(iter(self.by_rank.values()))


def differences(ranks: Sequence[Process], one: Process, steps: Collection[int]) -> tuple[list[Difference], int]:
    """The numbers that differ, and how many were compared.

    A rank may show its own share's figure, as long as one device's appears too.
    """
    by_rank, alone = [reported(rank) for rank in ranks], reported(one)
    rates = {group.get("lr", 0.0) for update in one.of(Update) for group in update.settings}
    agreeing: list[Difference] = []
    differing: list[Difference] = []
    for place, number in alone.items():
        theirs = {rank: numbers[place] for rank, numbers in enumerate(by_rank) if place in numbers}
        if place.step in steps and theirs:
            agrees = number.equals(next(iter(theirs.values()))) or _is_one_of(number, rates)
            (agreeing if agrees else differing).append(Difference(place, theirs, number))
    found = [entry for entry in differing if not any(_is_shown_by(entry, other) for other in agreeing)]
    return found, len(agreeing) + len(found)


def _is_shown_by(entry: Difference, other: Difference) -> bool:
    """On one device, a shard's figure and the whole set's are one number."""
    return entry.place.step == other.place.step and entry.alone.equals(other.alone, last_digits=0.5)


def _is_one_of(number: Number, rates: set[float]) -> bool:
    """A rate may follow the score, through a schedule, and grow with the batch."""
    return any(rate and abs(number.value - rate) < rate / 100 for rate in rates)
