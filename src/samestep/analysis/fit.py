"""Writes a gradient as a weighted sum of what single backward passes contributed."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from samestep.analysis.gradients import Gap, combine, computed, norm, only, relative, whole_norm
from samestep.recording.events import Sketches, Update
from samestep.recording.names import in_first_model, model_of

T = TypeVar("T")
MIN_VALUES_PER_UNKNOWN = 2  # with fewer, any target can be fitted
SINGULAR = 1e-6  # terms that are parallel to within float32's rounding count as one
UNEVEN = 3e-4  # a few times what rounding does to a fitted weight
SAME_FACTOR = 1e-3  # a factor that was fitted is good to about three digits
SAME_TERM = 1e-5  # two ranks that compute the same gradient may round it otherwise
LEFT_OVER = 0.25  # a fit that leaves more of the difference than this has only slipped under the tolerance


@dataclass(frozen=True)
class Part:
    shard: int  # the rank, or the backward pass where there is one process
    sketches: Sketches


class Fit(NamedTuple):
    weights: np.ndarray
    total: Sketches  # the sum that they give


class Factor(NamedTuple):
    value: float
    corrected: Sketches  # the ranks' gradient, with it divided out


def parts_of(gap: Gap) -> list[Part]:
    found = gap.ranks
    if any(len(group) > 1 for group in gap.groups):
        return [Part(group[0], part) for group in gap.groups for part in _together([found[rank] for rank in group])]
    if len(found) > 1:
        return [Part(rank, sketches) for rank, update in enumerate(found) for sketches in update.parts]
    passes = [*found[0].parts, *_by_tower(found[0])]
    return [Part(index, sketches) for index, sketches in enumerate(passes)]


def _together(partners: list[Update]) -> list[Sketches]:
    """The backward passes of ranks that work on one shard. What several computed alike counts once."""
    terms: dict[tuple[int, str], list[np.ndarray]] = defaultdict(list)
    for update in partners:
        num_before: Counter[str] = Counter()
        for name, sketch in (entry for sketches in update.parts for entry in sketches.items()):
            known = terms[num_before[name], name]
            num_before[name] += 1
            if all(norm(sketch - other) > SAME_TERM * norm(other) for other in known):
                known.append(sketch)
    found: dict[int, Sketches] = defaultdict(dict)
    for (index, name), sketches in terms.items():
        found[index][name] = np.sum(sketches, axis=0)
    return [found[index] for index in sorted(found)]


def _by_tower(update: Update) -> list[Sketches]:
    """The gradients of hand-made towers, under the names of the tensors that the optimizer holds."""
    held = {in_first_model(name): name for name in update.gradients}
    found: list[Sketches] = []
    for sketches in update.copies:
        by_model: dict[str, Sketches] = {}
        for name, sketch in sketches.items():
            if in_first_model(name) in held:
                by_model.setdefault(model_of(name), {})[held[in_first_model(name)]] = sketch
        found += by_model.values()
    return found


def least_squares(target: Sketches, terms: list[Sketches], names: list[str]) -> Fit | None:
    """None if any target could be fitted."""
    sizes = {name: sketch.size for sketches in [*terms, target] for name, sketch in sketches.items() if name in names}
    if not terms or sum(sizes.values()) < MIN_VALUES_PER_UNKNOWN * len(terms):
        return None

    def flat(sketches: Sketches) -> np.ndarray:
        pieces = [
            sketches[n] if n in sketches and sketches[n].size == size else np.zeros(size) for n, size in sizes.items()
        ]
        return np.concatenate(pieces).astype(np.float64)

    matrix, wanted = np.stack([flat(term) for term in terms], axis=1), flat(target)
    if not (np.isfinite(matrix).all() and np.isfinite(wanted).all()):
        return None
    weights = np.linalg.lstsq(matrix, wanted, rcond=SINGULAR)[0]
    fitted = combine(zip(weights.tolist(), terms))
    return Fit(weights, {name: fitted.get(name, np.zeros(size)) for name, size in sizes.items()})


def _once_for_each_gap(fit: Callable[[Gap], T]) -> Callable[[Gap], T]:
    """Several rules try the same fit, and do so again after each experiment."""
    known: WeakKeyDictionary[Gap, T] = WeakKeyDictionary()

    @functools.wraps(fit)
    def remembered(gap: Gap) -> T:
        if gap not in known:
            known[gap] = fit(gap)
        return known[gap]

    return remembered


def _explains(gap: Gap, fitted: Sketches) -> bool:
    expected, observed = only(gap.expected, fitted), only(gap.observed, fitted)
    return gap.closed_by(fitted) and relative(fitted, expected) <= LEFT_OVER * relative(observed, expected)


@_once_for_each_gap
def common_factor(gap: Gap) -> Factor | None:
    """The number that the ranks' gradient is too large by, if that alone explains the gap."""
    found = least_squares(gap.expected, [gap.observed], gap.names)
    if found is None or not found.weights[0] > 0 or not _explains(gap, found.total):
        return None
    return Factor(1 / float(found.weights[0]), found.total)


@_once_for_each_gap
def factor_beside_a_term(gap: Gap) -> Factor | None:
    """The same, where both runs add one term to what their backward passes gave, as weight decay by hand does."""
    surplus = combine([(1, gap.observed), (-1, gap.expected)])
    found = least_squares(surplus, [computed(gap.reference)], list(gap.expected))
    if found is None:
        return None
    factor = 1 + float(found.weights[0])
    corrected = combine([(1, gap.observed), (-1, found.total)])
    return Factor(factor, corrected) if factor > 0 and is_round(factor) and gap.closed_by(corrected) else None


@dataclass(frozen=True)
class Weighting:
    """The weight that one device gives each part, and the weight that the ranks gave it."""

    parts: list[Part]
    right: np.ndarray
    used: np.ndarray | None
    corrected: Sketches
    has_empty_part: bool

    @property
    def shards(self) -> set[int]:
        return {part.shard for part in self.parts}


@_once_for_each_gap
def reweigh(gap: Gap) -> Weighting | None:
    """The weights that would close the gap, if any do."""
    everything = parts_of(gap)
    parts = [part for part in everything if whole_norm(only(part.sketches, gap.names))]
    terms = [part.sketches for part in parts]
    right = least_squares(gap.expected, terms, gap.names)
    if right is None or not _explains(gap, right.total):
        return None
    used = least_squares(gap.observed, terms, gap.names)
    exact = used is not None and not gap.tolerance.exceeded({**gap.observed, **used.total}, gap.observed)
    empty = len({part.shard for part in parts}) < len({part.shard for part in everything})
    empty &= not any(update.slices.keys() & set(gap.names) for update in gap.ranks)  # an expert may get no token
    return Weighting(parts, right.weights, used.weights if used and exact else None, right.total, empty)


def is_factor(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=SAME_FACTOR)


def is_uneven(weights: np.ndarray, epsilon: float = 0.0) -> bool:
    """`epsilon` is that of the arithmetic which the weights were fitted to."""
    return float(np.ptp(weights)) > max(UNEVEN, epsilon) * float(np.abs(weights).max())


def is_round(factor: float) -> bool:
    """Whether it is a whole number above 1 or one over that, as a number of ranks makes it."""
    return any(is_factor(value, round(value)) and round(value) > 1 for value in (factor, 1 / factor))
