"""Whether a run that started from a snapshot took the same steps as one that walked there."""

import numpy as np

from samestep.analysis import gradients, replicas
from samestep.recording.events import Backward, Sketches, Update
from samestep.recording.reader import Process, Recording

SAME_LOSS = 1e-5  # a GPU's kernels may add up in another order each time


def is_faithful(run: Recording, walked: Recording, steps: range) -> bool:
    if not run.ranks or len(run.ranks) != len(walked.ranks):
        return False
    for rank, original in zip(run.ranks, walked.ranks):
        for step in steps:
            if not (_same_losses(rank, original, step) and _same_gradients(rank, original, step)):
                return False
            # One step is run for its gradient alone, but several may take a run's place in the comparison.
            if len(steps) > 1 and not _same_but_for_the_gradient(rank, original, step):
                return False
    return True


def _same_losses(rank: Process, original: Process, step: int) -> bool:
    found, expected = ([event.loss or 0 for event in run.of(Backward, step)] for run in (rank, original))
    return len(found) == len(expected) and np.allclose(found, expected, rtol=SAME_LOSS, atol=0, equal_nan=True)


def _same_gradients(rank: Process, original: Process, step: int) -> bool:
    found, expected = rank.last(Update, step), original.last(Update, step)
    if found is None or expected is None:
        return found is expected
    return all(_agree(view(found), view(expected)) for view in (gradients.computed, gradients.own_gradient))


def _same_but_for_the_gradient(rank: Process, original: Process, step: int) -> bool:
    """A snapshot has the ranks' settings, which one device may not have."""
    found, expected = ([update.settings for update in run.of(Update, step)] for run in (rank, original))
    return found == expected and _agree(_untrained(rank, step), _untrained(original, step))


def _untrained(rank: Process, step: int) -> Sketches:
    values = replicas.values_at(rank, step, "updated")
    return {name: value.sketch for name, value in values.items() if value.kind != "parameter"}


def _agree(found: Sketches, expected: Sketches) -> bool:
    """A tensor with a NaN or Inf agrees with any other that has one."""
    finite, expected_finite = (
        {name: sketch for name, sketch in sketches.items() if np.isfinite(sketch).all()}
        for sketches in (found, expected)
    )
    same_names = found.keys() == expected.keys() and finite.keys() == expected_finite.keys()
    return same_names and not gradients.differing(finite, expected_finite)
