"""Compares how the weights moved on the ranks with how one device moved them."""

from collections.abc import Sequence
from dataclasses import dataclass

from samestep.analysis import gradients, replicas
from samestep.analysis.comparison import Comparison
from samestep.analysis.gradients import Gap
from samestep.analysis.layout import Layout
from samestep.recording.events import FLOAT32_EPSILON, Restored, Sketches

SAME_UPDATE = 2e-3  # an update is a small difference of large weights, so it keeps fewer digits than a gradient
MIN_STEPS = 2  # Adam's first update is the gradient's signs, which rounding flips, so a fault must show again
NEGLIGIBLE_GRADIENT = 1e-3  # below this share of the whole, Adam's update of a tensor follows rounding


@dataclass(frozen=True)
class Moves:
    """What one step added to the weights."""

    gap: Gap
    observed: Sketches
    expected: Sketches

    @property
    def difference(self) -> float:
        return gradients.relative(self.observed, self.expected)


def make_good(comparison: Comparison, gaps: Sequence[Gap]) -> bool:
    """Whether other gradients lead to the same weights: averaged afterwards, or summed with a lower rate."""
    if not all(replicas.unsynced(gap.ranks) or gap.ranks[0].settings != gap.reference.settings for gap in gaps):
        return False
    known = [moves for gap in gaps if (moves := _moves(comparison, gap)) and gradients.whole_norm(moves.expected)]
    return bool(known) and all(moves.difference < SAME_UPDATE for moves in known)


def comparable(comparison: Comparison, steps: Sequence[Gap]) -> list[Moves]:
    """The steps that both sides' optimizers began in one state, with one gradient and the same settings."""
    if not start_alike(comparison, steps):
        return []
    found = []
    for gap in steps:
        if gap.names or gap.ranks[0].settings != gap.reference.settings:
            break  # the optimizers' states part from here on
        moves = _moves(comparison, gap)
        if moves and not gap.ranks[0].draws and gap.tolerance.epsilon == FLOAT32_EPSILON:
            floor = NEGLIGIBLE_GRADIENT * gradients.whole_norm(gap.expected)
            names = [name for name in moves.expected if gradients.norm(gap.expected[name]) > floor]
            found.append(Moves(gap, gradients.only(moves.observed, names), gradients.only(moves.expected, names)))
    return found


def start_alike(comparison: Comparison, steps: Sequence[Gap]) -> bool:
    """Whether the optimizers are new at the first compared step, or one device's were given the ranks' state."""
    if not steps or comparison.one is None:
        return False
    restored = comparison.one.of(Restored)
    from_snapshot = bool(restored) and restored[0].step == steps[0].step and all(entry.whole for entry in restored)
    return steps[0].step == 1 or from_snapshot


def _moves(comparison: Comparison, gap: Gap) -> Moves | None:
    def weights(step: int) -> Sketches:
        layout = Layout([replicas.values_at(rank, step, "train") for rank in comparison.candidate.ranks])
        return gradients.only(layout.whole(), gap.expected)

    before, after = weights(gap.step), weights(gap.step + 1)
    on_one_device = replicas.values_at(comparison.one, gap.step, "updated") if comparison.one else {}
    known = [name for name in before if name in after and name in on_one_device]
    if not known:
        return None
    start = {name: before[name].astype(float) for name in known}
    return Moves(
        gap,
        {name: after[name] - start[name] for name in known},
        {name: on_one_device[name].sketch - start[name] for name in known},
    )
