"""Judges the ranks' updates against one device's, from the same weights, gradient and optimizer state."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from samestep.analysis import gradients, moves, replicas
from samestep.analysis.comparison import Comparison
from samestep.analysis.gradients import Gap, norm
from samestep.analysis.moves import SAME_UPDATE, Move
from samestep.recording.events import FLOAT32_EPSILON, GroupSettings, Handed, Restored, Site, Sketches, Update
from samestep.recording.reader import Process

OF_THE_WEIGHT = 2e-6  # the rounding of a weight's sketch
NOISE_MARGIN = 4  # an update that is linear in the gradient differs about as much as the gradients did
# Where one device updates from a gradient of its own, Adam turns honest noise into several percent, or far more of
# a tensor whose gradient is mostly rounding. So a small tensor is not judged alone, and a fault must show again.
ROUGH_LIMIT = 0.25
ROUGH_LIMIT_OF_ALL = 0.5
MANY_VALUES = 10_000
MIN_STEPS = 2
NEGLIGIBLE_GRADIENT = 1e-3  # below this share of the whole, Adam's update of a tensor follows rounding
ENOUGH_TO_FIT = 16  # values. Fewer would fit any rule
SAME_FACTOR = 0.1
SAME_DIRECTION = 0.02  # two updates that are this close once one is scaled differ by that scale alone
OTHER_SCALE = 0.1  # a factor that comes from the number of ranks is much further from 1
IMPLEMENTATION = {"fused", "foreach", "capturable"}
GRADIENTS_DIFFER = "the gradients differ already"


@dataclass(frozen=True)
class Mismatch:
    """One tensor's move at one step."""

    step: int
    name: str
    on_ranks: np.ndarray
    alone: np.ndarray
    is_proof: bool  # if not, it has to show at several steps
    written_at: Site | None = None  # if the optimizers agreed, and a later line did not

    @property
    def share(self) -> float:
        """The difference, against the larger of the two moves."""
        return norm(self.on_ranks - self.alone) / max(norm(self.on_ranks), norm(self.alone))


@dataclass
class Judged:
    steps: list[int] = field(default_factory=list)
    close: set[str] = field(default_factory=set)  # the tensors that were held to SAME_UPDATE
    rough: set[str] = field(default_factory=set)  # those that were not, at some step
    mismatches: list[Mismatch] = field(default_factory=list)
    scaled: list[tuple[Gap, float]] = field(default_factory=list)  # by an optimizer that reduces for itself
    cut_short: str = ""  # why later steps could not be compared

    @property
    def proved(self) -> list[Mismatch]:
        steps_of = defaultdict(set)
        for entry in self.mismatches:
            steps_of[entry.name].add(entry.step)
        return [entry for entry in self.mismatches if entry.is_proof or len(steps_of[entry.name]) >= MIN_STEPS]


def judge(comparison: Comparison, until: float, batch_growth: float) -> Judged:
    one, steps = comparison.one, [gap for gap in comparison.steps if gap.step < until]
    if one is None or not steps:
        return Judged()
    if not _start_alike(one, steps[0].step):
        return Judged(cut_short="the optimizer's state at the first compared step could not be handed over")
    return _Judge(comparison, one, batch_growth).judge(steps)


def _start_alike(one: Process, first_step: int) -> bool:
    """Whether the optimizers are new at the first compared step, or one device's were given the ranks' state."""
    restored = one.of(Restored)
    if restored and restored[0].step <= first_step and all(entry.whole for entry in restored):
        return True
    return all(any(update.skipped for update in one.of(Update, step)) for step in range(1, first_step))


class _Judge:
    """Goes through the steps that both sides' optimizers began in one state."""

    def __init__(self, comparison: Comparison, one: Process, batch_growth: float) -> None:
        self._comparison = comparison
        self._one = one
        self._batch_growth = batch_growth
        self._judged = Judged()
        self._noise: dict[str, float] = {}  # for tensors that one device updated from its own gradient: how far off
        self._earlier: dict[str, list[np.ndarray]] = {}  # one device's latest gradient and move
        self._finished_later: set[str] = set()  # the ranks' update of these goes on after the optimizer's step

    def judge(self, steps: Sequence[Gap]) -> Judged:
        judged = self._judged
        for gap in steps:
            judged.cut_short = self._obstacle(gap) or self._step(gap)
            if judged.cut_short:
                break
        return judged

    def _obstacle(self, gap: Gap) -> str:
        is_rerun = self._comparison.candidate is not self._comparison.source
        if gap.names or (is_rerun and self._one.of(Handed, gap.step)):
            return GRADIENTS_DIFFER
        return "half precision" if gap.tolerance.epsilon > FLOAT32_EPSILON else ""

    def _step(self, gap: Gap) -> str:
        """Notes a step's mismatches, or says why they would prove nothing."""
        handed = self._one.last(Handed, gap.step)
        for name in gap.expected.keys() - set(handed.gradients if handed else ()):
            apart = gradients.relative(gradients.only(gap.observed, [name]), {name: gap.expected[name]})
            self._noise[name] = max(self._noise.get(name, 0), apart)
        found = [move for move in moves.of_step(self._comparison, self._one, gap.step) if self._is_judged(gap, move)]
        mismatches = self._mismatches(gap, found)
        self._earlier.update({m.name: [gap.expected[m.name], m.updated_alone] for m in found if m.name in gap.expected})
        if mismatches and (excuse := self._excuse(gap, handed, found)):
            return excuse
        factor = _common_factor(gap, found, SAME_DIRECTION) if mismatches and gap.ranks[0].reduces else None
        if factor and abs(factor - 1) > OTHER_SCALE:
            self._judged.scaled.append((gap, factor))
        else:
            self._judged.mismatches += mismatches
        self._judged.steps += [gap.step] if found else []
        return ""

    def _is_judged(self, gap: Gap, move: Move) -> bool:
        if move.name not in gap.expected and move.name not in self._earlier:
            return False  # no optimizer trains it
        if move.on_ranks is None or (move.final is None and move.name in self._finished_later):
            return False
        if move.edited and not gap.ranks[0].by_hand and self._edits_may_differ(gap):
            return False
        floor = NEGLIGIBLE_GRADIENT * gradients.whole_norm(gap.expected)
        return move.name not in self._noise or norm(gap.expected.get(move.name, math.inf)) > floor

    def _edits_may_differ(self, gap: Gap) -> bool:
        """A line that changes weights by itself may rightly use a rate, or a count of samples, that grew."""
        return self._batch_growth != 1 or gap.ranks[0].settings != gap.reference.settings

    def _mismatches(self, gap: Gap, found: list[Move]) -> list[Mismatch]:
        unhanded = [move for move in found if move.name in self._noise and move.name in gap.expected]
        rough = [] if self._is_linear(gap.expected, unhanded) else unhanded
        rough_names = {move.name for move in (found if gap.ranks[0].in_half else rough)}
        self._judged.rough |= rough_names
        self._judged.close |= {move.name for move in found} - rough_names
        limits = {move.name: self._limit(gap, move, move.name in rough_names) for move in found}
        mismatches = [entry for move in found if (entry := self._of(gap, move, limits[move.name]))]
        return mismatches or self._together(gap, rough)

    def _together(self, gap: Gap, rough: list[Move]) -> list[Mismatch]:
        """Tensors that cannot be judged alone still count if most of the whole update is off."""
        mismatches = [entry for move in rough if (entry := self._of(gap, move, ROUGH_LIMIT_OF_ALL))]
        off = gradients.whole_norm({entry.name: entry.on_ranks - entry.alone for entry in mismatches})
        whole = gradients.whole_norm({move.name: move.updated_alone for move in rough})
        return mismatches if off > ROUGH_LIMIT_OF_ALL * whole else []

    def _is_linear(self, gradient: Sketches, found: list[Move]) -> bool:
        """Whether one device's moves are sums of gradients, weights and earlier moves, as those of SGD are."""
        large = [move for move in found if move.size >= ENOUGH_TO_FIT and move.updated_alone.any()]
        for move in large:
            terms = np.stack([gradient[move.name], move.start, *self._earlier.get(move.name, [])], axis=1)
            terms = terms / np.maximum(np.linalg.norm(terms, axis=0), np.finfo(float).tiny)
            left = move.updated_alone - terms @ np.linalg.lstsq(terms, move.updated_alone, rcond=None)[0]
            if norm(left) > _slack(move, SAME_UPDATE):
                return False
        return bool(large)

    def _limit(self, gap: Gap, move: Move, is_rough: bool) -> float:
        if not is_rough:
            # An optimizer may couple its tensors, through a norm of them all.
            return SAME_UPDATE + NOISE_MARGIN * (self._noise.get(move.name, 0) + (gap.size if self._noise else 0))
        stays_put = move.on_ranks is not None and not move.on_ranks.any()
        is_calm = move.size >= MANY_VALUES and not gap.tolerance.measured
        return ROUGH_LIMIT if stays_put or is_calm or move.name not in self._noise else math.inf

    def _of(self, gap: Gap, move: Move, limit: float) -> Mismatch | None:
        """The reference is handed the ranks' weights after each update, so either half of the step may be wrong."""
        if limit == math.inf:
            return None
        slack, alone = _slack(move, limit), move.updated_alone
        if move.updated is not None and norm(move.updated - alone) <= slack:
            return self._in_later_edits(gap, move, slack)
        if move.final is not None and norm(move.final - alone) <= slack:
            self._finished_later.add(move.name)
            return None
        if move.updated is not None:
            return Mismatch(gap.step, move.name, move.updated, alone, is_proof=move.name not in self._noise)
        # Ranks that share the update out are one model again only once they have sent their parts around.
        after_alone = replicas.in_use(self._one, gap.step + 1).get(move.name)
        given = replicas.values_at(self._comparison.source.ranks[0], gap.step, "updated").get(move.name)
        if move.final is None or after_alone is None or given is None or after_alone.blob != given.blob:
            return None
        return Mismatch(gap.step, move.name, move.final, alone, is_proof=False)

    def _in_later_edits(self, gap: Gap, move: Move, slack: float) -> Mismatch | None:
        if move.final is None or move.final_alone is None or self._edits_may_differ(gap):
            return None
        if norm(move.final - move.final_alone) <= 2 * slack:
            return None
        return Mismatch(gap.step, move.name, move.final, move.final_alone, False, move.written_at)

    def _excuse(self, gap: Gap, handed: Handed | None, found: list[Move]) -> str:
        if any(update.draws for update in gap.ranks):
            return "the optimizer draws random numbers"
        if not _are_alike(gap.ranks[0].settings, handed.settings if handed else gap.reference.settings):
            return "from where their settings differ"
        hides_a_sum = gap.ranks[0].reduces and not gap.ranks[0].by_hand
        factor = 0 if hides_a_sum else _common_factor(gap, found, SAME_FACTOR) or 0
        if self._batch_growth > 1 and 1 < factor < self._batch_growth * (1 + SAME_FACTOR):
            return "it grows with the batch, by a rate that is no setting of an optimizer"
        return ""


def _slack(move: Move, limit: float) -> float:
    return limit * norm(move.updated_alone) + OF_THE_WEIGHT * norm(move.start)


def _are_alike(theirs: GroupSettings, own: GroupSettings) -> bool:
    """With a group more or less, equal settings still show that no rate was scaled."""
    plain = ([{k: v for k, v in group.items() if k not in IMPLEMENTATION} for group in side] for side in (theirs, own))
    fewer, more = sorted(plain, key=len)
    return fewer == more or (len(fewer) < len(more) and all(group in more for group in fewer))


def _common_factor(gap: Gap, found: list[Move], tolerance: float) -> float | None:
    """How many times as far all weights move on the ranks, if that is all that differs."""
    trained = [move for move in found if move.name in gap.expected]
    observed = {move.name: move.on_ranks for move in trained if move.on_ranks is not None}
    expected = {move.name: move.updated_alone for move in trained}
    factor = gradients.whole_norm(observed) / (gradients.whole_norm(expected) or math.inf)
    return factor if gradients.relative(observed, gradients.combine([(factor, expected)])) < tolerance else None
