"""Finds samples that several shards feed the model, from the rows of its inputs. It needs no loader."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from samestep.recording.events import Input
from samestep.recording.store import joined_rows

MIN_SHARED = 8
CHANCE_MARGIN = 4  # samples drawn with replacement meet in one step as often as in any two
MIN_SHARE = 0.25  # of a shard's samples, where another reads them at other steps
MIN_STEPS = 3
Batches = list[list[int]]  # the samples of each step


@dataclass(frozen=True)
class Overlap:
    shards: tuple[int, int]
    num_shared: int
    num_read: int
    first: Input


def find(inputs: Iterable[tuple[list[Input], Input | None]]) -> Overlap | None:
    """`inputs` are each shard's, beside the reference's own."""
    steps = _by_step(inputs)
    if len(steps) < MIN_STEPS or len({len(pairs[0][0]) for pairs in steps}) > 1:
        return None
    on_one_device = [_samples([alone for _, alone in pairs]) for pairs in steps]
    by_shard = [[_samples([shards[i] for shards, _ in pairs]) for pairs in steps] for i in range(len(steps[0][0][0]))]
    for (i, one), (j, other) in itertools.combinations(enumerate(by_shard), 2):
        if found := _in_one_step(one, other, on_one_device) or _across_steps(one, other, on_one_device):
            return Overlap((i, j), *found, steps[0][0][0][0])
    return None


def _by_step(inputs: Iterable[tuple[list[Input], Input | None]]) -> list[list[tuple[list[Input], Input]]]:
    by_step: dict[int, list[tuple[list[Input], Input]]] = defaultdict(list)
    for shards, alone in inputs:
        if alone and all(entry.rows is not None for entry in [*shards, alone]):
            by_step[alone.step].append((shards, alone))
    return [pairs for pairs in by_step.values() if pairs[0][1].to_model]


def _samples(inputs: list[Input]) -> list[int]:
    """A sample is a row of the model's first input, with those of all others that have as many."""
    counts: Counter[str] = Counter()
    by_turn: dict[int, list[np.ndarray]] = defaultdict(list)  # a turn is one micro-batch
    for entry in inputs:
        fields = by_turn[counts[entry.key]]
        counts[entry.key] += 1
        if entry.rows is not None and (not fields or len(entry.rows) == len(fields[0])):
            fields.append(entry.rows)
    return [name for fields in by_turn.values() if fields for name in joined_rows(fields).tolist()]


def _in_one_step(one: Batches, other: Batches, alone: Batches) -> tuple[int, int] | None:
    shared = np.array([[len(set(first) & set(second)) for second in other] for first in one])
    together = np.diagonal(shared)
    by_chance = (shared.sum() - together.sum()) / (len(one) - 1)
    # One device may hold a sample several times on purpose, as a prompt with several answers.
    on_purpose = sum(len(batch) - len(set(batch)) for batch in alone)
    is_regular = 2 * np.count_nonzero(together) >= len(one)
    if is_regular and together.sum() >= MIN_SHARED + CHANCE_MARGIN * (by_chance + on_purpose):
        return int(together.sum()), sum(map(len, one))
    return None


def _across_steps(one: Batches, other: Batches, alone: Batches) -> tuple[int, int] | None:
    """Within the steps in which neither shard, and not one device either, comes back to a sample."""
    num_steps = min(map(_steps_without_repeats, (one, other, alone)))
    first, second = (set(itertools.chain(*batches[:num_steps])) for batches in (one, other))
    num_shared = len(first & second)
    if num_steps >= MIN_STEPS and num_shared >= max(2 * MIN_SHARED, MIN_SHARE * len(first)):
        return num_shared, len(first)
    return None


def _steps_without_repeats(batches: Batches) -> int:
    seen: set[int] = set()
    for count, batch in enumerate(batches):
        expected = len(seen) + len(batch)
        seen.update(batch)
        if len(seen) < expected:
            return count
    return len(batches)
