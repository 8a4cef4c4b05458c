"""What one step did to each weight, on the ranks and on one device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from samestep.analysis import gradients, replicas
from samestep.analysis.comparison import Comparison
from samestep.analysis.gradients import Gap
from samestep.analysis.layout import Layout
from samestep.recording.events import Handed, Site, Sketches, State, Value
from samestep.recording.reader import Process

SAME_UPDATE = 2e-3  # an update is a small difference of large weights, so it keeps fewer digits than a gradient
SAME_UPDATE_BY_HAND = 0.1  # a rule that we cannot see may magnify rounding, as Adam does


@dataclass(frozen=True)
class Move:
    """All but `start` are changes from it: None where that moment was not seen, or the ranks' copies differed."""

    name: str
    size: int  # the number of values
    start: np.ndarray
    updated: np.ndarray | None  # as the ranks' optimizer left it
    final: np.ndarray | None  # as their next step found it
    updated_alone: np.ndarray
    final_alone: np.ndarray | None
    edited: bool  # the script itself wrote to it before the update had ended
    written_at: Site | None

    @property
    def on_ranks(self) -> np.ndarray | None:
        return self.updated if self.final is None else self.final


def of_step(comparison: Comparison, one: Process, step: int) -> list[Move]:
    ranks = comparison.candidate.ranks
    # The second of two optimizers may step with no forward pass of its own.
    before = [{**replicas.values_at(rank, step - 1, "updated"), **replicas.in_use(rank, step)} for rank in ranks]
    after = [replicas.in_use(rank, step + 1) for rank in ranks]
    starts, finals = _agreed(before), _agreed(after)
    updated = _agreed([replicas.values_at(rank, step, "updated") for rank in ranks])
    after_alone = replicas.in_use(one, step + 1)
    finals_alone = _agreed([after_alone])
    edited = {name for side in (*ranks, one) for state in side.of(State, step) for name in state.edited}
    found = []
    for name, alone in replicas.values_at(one, step, "updated").items():
        if name not in starts or starts[name].shape != alone.sketch.shape:
            continue
        start = starts[name].astype(float)
        lines = (values[name].written_at for values in (after[0], after_alone) if name in values)
        found.append(
            Move(
                name,
                math.prod(alone.whole_shape),
                start,
                _change(updated.get(name), start),
                _change(finals.get(name), start),
                alone.sketch - start,
                _change(finals_alone.get(name), start),
                name in edited,
                max(filter(None, lines), default=None),
            )
        )
    return found


def _agreed(by_rank: list[dict[str, Value]]) -> Sketches:
    """The weights whose copies are equal."""
    weights = [{name: value for name, value in values.items() if value.kind == "parameter"} for values in by_rank]
    layout = Layout(weights)
    held = {name: sketch for name, sketch in layout.whole().items() if layout.is_held(name)}
    return {name: sketch for name, sketch in held.items() if not replicas.holders_apart(weights, name)}


def _change(sketch: np.ndarray | None, start: np.ndarray) -> np.ndarray | None:
    return None if sketch is None or sketch.shape != start.shape else sketch - start


def make_good(comparison: Comparison, gaps: Sequence[Gap]) -> bool:
    """Whether other gradients lead to the same weights: averaged afterwards, or summed with a lower rate."""
    one = comparison.one
    if one is None or not all(map(_may_be_made_good, gaps)):
        return False
    if any(one.of(Handed, gap.step) for gap in gaps):
        return False  # one device's update was then made from the ranks' gradient, and says nothing about its own
    verdicts = [verdict for gap in gaps if (verdict := _ends_alike(comparison, one, gap)) is not None]
    return bool(verdicts) and all(verdicts)


def _may_be_made_good(gap: Gap) -> bool:
    update = gap.ranks[0]
    return update.by_hand or update.settings != gap.reference.settings or bool(replicas.unsynced(gap.ranks))


def _ends_alike(comparison: Comparison, one: Process, gap: Gap) -> bool | None:
    """None if the step shows nothing either way."""
    followed = {name for rank in comparison.candidate.ranks for name in replicas.in_use(rank, gap.step + 1)}
    moves = [move for move in of_step(comparison, one, gap.step) if move.name in gap.expected and move.name in followed]
    expected = {move.name: move.updated_alone for move in moves}
    if not gradients.whole_norm(expected):
        return None
    observed = {move.name: move.final for move in moves if move.final is not None}
    limit = SAME_UPDATE_BY_HAND if gap.ranks[0].by_hand and gap.size > 2 * SAME_UPDATE_BY_HAND else SAME_UPDATE
    return len(observed) == len(expected) and gradients.relative(observed, expected) < limit
