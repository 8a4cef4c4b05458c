"""Compares the optimizer's settings with those that one device has at the same step."""

import itertools
import math
import statistics
from collections.abc import Iterator
from typing import NamedTuple

from samestep.analysis.evidence import Evidence
from samestep.analysis.replicas import SAME_SETTING
from samestep.analysis.updates import IMPLEMENTATION
from samestep.recording.events import Update

ZERO = 1e-15  # what is left of a rate that decays to nothing
SAME_SLOPE = 1e-4  # a slope is a ratio of two small differences
MAX_STRETCH = 1.5  # a schedule that counts two ranks twice is twice as steep as its scaled rate alone makes it


class Difference(NamedTuple):
    step: int
    key: str
    on_ranks: float
    on_one_device: float


def _paired_updates(evidence: Evidence) -> Iterator[tuple[Update, Update]]:
    for update in evidence.first.of(Update):
        alone = evidence.one.last(Update, update.step) if evidence.one else None
        if alone and update.step < evidence.agreement.sound_until:
            yield update, alone


def _paired_groups(evidence: Evidence) -> Iterator[tuple[int, dict[str, float], dict[str, float]]]:
    for update, alone in _paired_updates(evidence):
        if len(alone.settings) == len(update.settings):
            yield from ((update.step, *groups) for groups in zip(update.settings, alone.settings))


def can_be_compared(evidence: Evidence) -> bool:
    return any(_paired_groups(evidence))


def first_difference(evidence: Evidence) -> Difference | None:
    for step, on_ranks, alone in _paired_groups(evidence):
        for key in (key for key in on_ranks if key in alone and key not in IMPLEMENTATION):
            if not math.isclose(on_ranks[key], alone[key], rel_tol=SAME_SETTING, abs_tol=ZERO):
                return Difference(step, key, on_ranks[key], alone[key])
    return None


def rate_factor(evidence: Evidence) -> float:
    """The ranks' base learning rate over one device's. The initial rate is used where warm-up would hide it."""
    for _, on_ranks, alone in _paired_groups(evidence):
        key = "initial_lr" if "initial_lr" in on_ranks and "initial_lr" in alone else "lr"
        if alone.get(key) and on_ranks.get(key):
            return on_ranks[key] / alone[key]
    return 1.0


def is_scaled(evidence: Evidence) -> bool:
    return not math.isclose(rate_factor(evidence), 1, rel_tol=SAME_SETTING)


def first_bend(evidence: Evidence) -> int | None:
    """The first step at which the rates differ by more than a constant factor."""
    factors: dict[tuple[str, int], float] = {}
    for update, expected in _paired_updates(evidence):
        for group, (on_ranks, alone) in enumerate(zip(update.settings, expected.settings)):
            if alone.get("lr") and "lr" in on_ranks:
                factor = on_ranks["lr"] / alone["lr"]
                if not math.isclose(
                    factor, factors.setdefault((update.optimizer, group), factor), rel_tol=SAME_SETTING
                ):
                    return update.step
    return None


def is_scaled_above_a_floor(evidence: Evidence) -> bool:
    """A scaled rate with an unscaled minimum or warm-up start is the same curve, stretched and shifted."""
    first_optimizer = evidence.first.of(Update)[0].optimizer
    rates = [
        (update.settings[0].get("lr", 0), alone.settings[0].get("lr", 0))
        for update, alone in _paired_updates(evidence)
        if update.optimizer == first_optimizer
    ]
    slopes = [(a[0] - b[0]) / (a[1] - b[1]) for a, b in itertools.pairwise(rates) if a[1] != b[1]]
    # Warm-up and decay have floors of their own, so it is enough that most steps continue the line before them.
    steady = [math.isclose(a, b, rel_tol=SAME_SLOPE) for a, b in itertools.pairwise(slopes)]
    return 2 * sum(steady) >= len(steady) and statistics.median(slopes or [0]) < MAX_STRETCH * rate_factor(evidence)
