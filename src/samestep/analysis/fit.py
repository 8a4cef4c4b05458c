"""Writes a gradient as a weighted sum of what single backward passes contributed."""

from dataclasses import dataclass

import numpy as np

from samestep.analysis.gradients import Gap, combine, computed, relative, whole_norm
from samestep.recording.events import Sketches, Update

MIN_VALUES_PER_UNKNOWN = 2
UNEVEN = 3e-4
ROUND = 1e-3
LEFT_OVER = 0.25  # a fit that leaves more of the difference than this has only slipped under the tolerance


def original_name(name: str) -> str:
    """The name of the tensor that a hand-made tower's tensor copies."""
    model, _, path = name.partition(":")
    return f"{model.partition('#')[0]}:{path}"


@dataclass(frozen=True)
class Part:
    shard: int  # the rank, or the backward pass where there is one process
    sketches: Sketches


def parts_of(found: list[Update]) -> list[Part]:
    if len(found) > 1:
        return [Part(rank, sketches) for rank, update in enumerate(found) for sketches in update.parts]
    owners = {original_name(name): name for name in found[0].gradients}
    copies = [
        {
            owners[original_name(name)]: sketch
            for name, sketch in copy.items()
            if name.startswith(f"{model}:") and original_name(name) in owners
        }
        for copy in found[0].copies
        for model in dict.fromkeys(name.partition(":")[0] for name in copy)
    ]
    return [Part(index, sketches) for index, sketches in enumerate([*found[0].parts, *filter(None, copies)])]


def least_squares(target: Sketches, terms: list[Sketches], names: list[str]) -> tuple[np.ndarray, Sketches] | None:
    """The best weights, and the sum that they give. None if any target could be fitted."""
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
    weights = np.linalg.lstsq(matrix, wanted, rcond=1e-6)[0]
    fitted = combine(zip(weights.tolist(), terms))
    return weights, {name: fitted.get(name, np.zeros(size)) for name, size in sizes.items()}


def _explains(gap: Gap, fitted: Sketches) -> bool:
    expected = {name: sketch for name, sketch in gap.expected.items() if name in fitted}
    observed = {name: sketch for name, sketch in gap.observed.items() if name in fitted}
    return gap.closed_by(fitted) and relative(fitted, expected) <= LEFT_OVER * relative(observed, expected)


def common_factor(gap: Gap) -> tuple[float, Sketches] | None:
    """The number that the ranks' gradient is too large by, if that alone explains the gap."""
    found = least_squares(gap.expected, [gap.observed], gap.names)
    return (1 / float(found[0][0]), found[1]) if found and found[0][0] > 0 and _explains(gap, found[1]) else None


def factor_beside_a_term(gap: Gap) -> tuple[float, Sketches] | None:
    """The same, where both runs add one term to what their backward passes gave, as weight decay by hand does."""
    surplus = combine([(1, gap.observed), (-1, gap.expected)])
    found = least_squares(surplus, [computed(gap.reference)], list(gap.expected))
    if found is None:
        return None
    factor, corrected = 1 + float(found[0][0]), combine([(1, gap.observed), (-1, found[1])])
    return (factor, corrected) if factor > 0 and is_round(factor) and gap.closed_by(corrected) else None


@dataclass(frozen=True)
class Weighting:
    """The weight that one device gives each part, and the weight that the ranks gave it."""

    parts: list[Part]
    right: np.ndarray
    used: np.ndarray | None
    corrected: Sketches
    has_empty_part: bool


def reweigh(gap: Gap) -> Weighting | None:
    """The weights that would close the gap, if any do."""
    everything = parts_of(gap.ranks)
    parts = [part for part in everything if whole_norm({n: s for n, s in part.sketches.items() if n in gap.names})]
    terms = [part.sketches for part in parts]
    right = least_squares(gap.expected, terms, gap.names)
    if right is None or not _explains(gap, right[1]):
        return None
    used = least_squares(gap.observed, terms, gap.names)
    exact = used is not None and not gap.tolerance.exceeded({**gap.observed, **used[1]}, gap.observed)
    empty = len({part.shard for part in parts}) < len({part.shard for part in everything})
    return Weighting(parts, right[0], used[0] if used and exact else None, right[1], empty)


def is_uneven(weights: np.ndarray) -> bool:
    return float(np.ptp(weights)) > UNEVEN * float(np.abs(weights).max())


def is_round(factor: float) -> bool:
    """Whether it is a whole number above 1 or one over that, as a number of ranks makes it."""
    return any(abs(value - round(value)) < ROUND * value and round(value) > 1 for value in (factor, 1 / factor))
