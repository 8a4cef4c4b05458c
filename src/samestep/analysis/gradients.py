"""Compares gradients through their sketches, and says what rounding can explain."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from samestep.analysis.layout import Layout
from samestep.recording.events import FLOAT32_EPSILON, Sketches, Update
from samestep.recording.reader import Process, Recording

# Below these shares of a tensor's norm and of the whole gradient's, nothing needs explaining.
TENSOR_FLOOR = 5e-5
WHOLE_FLOOR = 2e-6
# With half precision, this many of its epsilons are added to each.
TENSOR_ROUNDINGS = 8
WHOLE_ROUNDINGS = 2
LARGEST_ROUNDING = 0.03  # summing in another order can flip a ReLU, which moves a deep network's gradient this far
NORM_MARGIN = 2  # the rounding of a norm is measured after clipping, and was another before it
NUDGE_MARGIN = 4  # two or four nudged runs are a small sample of what rounding can do


def norm(values: np.ndarray | float) -> float:
    return float(np.linalg.norm(np.asarray(values, np.float64)))


def whole_norm(sketches: Sketches) -> float:
    return norm(np.array([norm(sketch) for sketch in sketches.values()]))


def combine(terms: Iterable[tuple[float, Sketches]]) -> Sketches:
    """The weighted sum. A gradient that is missing counts as zero."""
    total: Sketches = {}
    with np.errstate(all="ignore"):
        for weight, sketches in terms:
            for name, sketch in sketches.items():
                if name not in total or total[name].shape == sketch.shape:
                    total[name] = total.get(name, 0) + weight * sketch.astype(np.float64)
    return total


def only(sketches: Sketches, names: Collection[str]) -> Sketches:
    return {name: sketch for name, sketch in sketches.items() if name in names}


def mean(many: Sequence[Sketches]) -> Sketches:
    return combine((1 / len(many), sketches) for sketches in many)


def distances(one: Sketches, other: Sketches) -> dict[str, float]:
    return {name: norm(difference) for name, difference in combine([(1, one), (-1, other)]).items()}


def is_finite(sketches: Sketches) -> bool:
    return all(np.isfinite(sketch).all() for sketch in sketches.values())


def updates(recording: Recording, step: int) -> list[Update]:
    """Each rank's update at a step, or nothing unless all have one."""
    found = [update for rank in recording.ranks if (update := rank.last(Update, step))]
    return found if len(found) == len(recording.ranks) else []


def own_gradient(update: Update) -> Sketches:
    return {name: value.sketch for name, value in update.gradients.items()}


def applied(found: Sequence[Update]) -> Sketches:
    """What the optimizer is given: the first rank's gradient, or all ranks' shards of it.

    An optimizer that reduces for itself is given the mean, as far as can be seen from outside it.
    """
    layout = Layout.of_gradients(found)
    if len(found) > 1 and found[0].reduces and not layout.has_pieces:
        return mean([own_gradient(update) for update in found])
    return layout.whole()


def unclipped(found: Sequence[Update]) -> Sketches:
    return Layout.of_gradients(found).whole([update.unclipped for update in found])


def ranks_disagree(layout: Layout, by_rank: Sequence[Sketches]) -> list[str]:
    """The tensors whose copies lie further from the first than rounding explains."""
    held_with: dict[tuple[int, ...], set[str]] = defaultdict(set)
    for name in {name for sketches in by_rank for name in sketches}:
        for ranks in layout.copies(name):
            held_with[tuple(ranks)].add(name)
    found = []
    for (first, *others), names in sorted(held_with.items()):
        for other in others:
            found += differing(only(by_rank[other], names), only(by_rank[first], names))
    return list(dict.fromkeys(found))


def clipped_apart(found: Sequence[Update]) -> bool:
    """Whether the ranks' gradients still differed when they were clipped."""
    if not any(update.clip_site for update in found):
        return False
    return bool(ranks_disagree(Layout.of_gradients(found), [only(u.unclipped, u.gradients) for u in found]))


def before_clipping(found: Sequence[Update]) -> Sketches:
    return unclipped(found) if found[0].clip_site and not clipped_apart(found) else applied(found)


def computed(update: Update) -> Sketches:
    """What one process's backward passes gave, before any reduction or edit."""
    return combine((1, part) for part in update.parts)


def is_edited(found: Sequence[Update], compared: Sketches) -> bool:
    """Whether one process changed its gradient between the backward passes and the form that is compared."""
    raw = computed(found[0])
    return bool(raw) and bool(differing(only(compared, raw), raw))


def differing(one: Sketches, other: Sketches) -> list[str]:
    return Tolerance().exceeded(one, other)


@dataclass(frozen=True)
class Tolerance:
    """How far rounding can move each tensor at one step."""

    epsilon: float = FLOAT32_EPSILON
    measured: dict[str, float] = field(default_factory=dict)  # with nudged weights, as a share of the whole gradient

    def limits(self, reference: Sketches, names: Iterable[str]) -> dict[str, float]:
        whole = whole_norm(reference)
        coarse = self.epsilon if self.epsilon > FLOAT32_EPSILON else 0
        of_tensor = TENSOR_FLOOR + TENSOR_ROUNDINGS * coarse
        of_whole = WHOLE_FLOOR + WHOLE_ROUNDINGS * coarse
        return {
            name: max(
                of_tensor * norm(reference.get(name, 0)) + of_whole * whole,
                NUDGE_MARGIN * self.measured.get(name, 0) * whole,
            )
            for name in names
        }

    def excess(self, observed: Sketches, reference: Sketches) -> dict[str, float]:
        """Each tensor's difference as a multiple of its limit, largest first. NaN counts as infinite."""
        found = distances(observed, reference)
        limits = self.limits(reference, found)
        ratios = {name: _ratio(distance, limits[name]) for name, distance in found.items()}
        return dict(sorted(ratios.items(), key=lambda item: -item[1]))

    def exceeded(self, observed: Sketches, reference: Sketches) -> list[str]:
        return [name for name, ratio in self.excess(observed, reference).items() if ratio > 1]

    def share(self, reference: Sketches) -> float:
        """The limit for the whole gradient, as a share of it."""
        return norm(np.array(list(self.limits(reference, reference).values()))) / (whole_norm(reference) or 1)


def _ratio(distance: float, limit: float) -> float:
    if distance == 0:
        return 0.0
    if math.isnan(distance) or not limit > 0:
        return math.inf
    return distance / limit


def relative(observed: Sketches, reference: Sketches) -> float:
    size = whole_norm(reference) or whole_norm(observed) or 1
    return norm(np.array(list(distances(observed, reference).values()))) / size


def measure_tolerance(reference: Process, nudged: Sequence[Process], ranks: Recording, step: int) -> Tolerance:
    """How far the reference's own gradient moves when its weights move by a few roundings."""
    expected = reference.of(Update, step)[-1]
    moved = [update for run in nudged if (update := run.last(Update, step))]
    measured: dict[str, float] = {}
    for update, view in itertools.product(moved, (applied, before_clipping)):
        whole = whole_norm(view([expected])) or 1
        for name, distance in distances(view([update]), view([expected])).items():
            measured[name] = max(measured.get(name, 0), distance / whole)
    return Tolerance(max(update.epsilon for update in [expected, *updates(ranks, step)]), measured)


@dataclass(frozen=True, eq=False)
class Gap:
    """The ranks' gradient beside the reference's, at one step."""

    step: int
    ranks: list[Update]
    reference: Update
    observed: Sketches
    expected: Sketches
    tolerance: Tolerance
    names: list[str]  # those beyond the tolerance, worst first
    groups: Sequence[tuple[int, ...]] = ()  # the ranks that work on each shard of the data

    @property
    def size(self) -> float:
        return relative(self.observed, self.expected)

    def closed_by(self, corrected: Sketches) -> bool:
        return not self.tolerance.exceeded({**self.observed, **corrected}, self.expected)

    def size_after(self, corrected: Sketches) -> float:
        return relative({**self.observed, **corrected}, self.expected)


def seen_unclipped(ranks: Sequence[Update], reference: Update) -> bool:
    return bool(ranks[0].clip_site and reference.clip_site) and not clipped_apart(ranks)


def _without_a_norms_rounding(ranks: Sequence[Update], reference: Update) -> Sketches:
    """The CPU rounds the norm of a large tensor more than those of its pieces, and clipping spreads that to all."""
    observed, expected = applied(ranks), applied([reference])
    if not Layout.of_gradients(ranks).has_pieces or not whole_norm(observed):
        return {}
    rounding = reference.norm_rounding + max(update.norm_rounding for update in ranks)
    factor = whole_norm(expected) / whole_norm(observed)
    return combine([(factor, observed)]) if abs(factor - 1) < NORM_MARGIN * rounding else {}


def compare(
    step: int, ranks: list[Update], reference: Update, tolerance: Tolerance, groups: Sequence[tuple[int, ...]] = ()
) -> Gap:
    """Clipping hides a wrong scale, so gradients are compared before it as well as after."""
    views = [unclipped, applied] if seen_unclipped(ranks, reference) else [applied]
    for view in views:
        observed, expected = view(ranks), view([reference])
        if names := tolerance.exceeded(observed, expected):
            break
    if names and view is applied and (rescaled := _without_a_norms_rounding(ranks, reference)):
        observed, names = rescaled, tolerance.exceeded(rescaled, expected)
    summed = combine([(len(ranks), observed)]) if names and ranks[0].reduces else {}
    if summed and relative(summed, expected) < relative(observed, expected):
        # Whether it divides is hidden inside it, and shows in the update alone.
        observed, names = summed, tolerance.exceeded(summed, expected)
    return Gap(step, ranks, reference, observed, expected, tolerance, names, groups)
