"""Whether an index means the same sample on every rank. A census holds only a large dataset's first samples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from samestep.analysis.samples import Pass
from samestep.recording.events import Census

MIN_MOVED = 8  # ranks that generate their own samples may make a few alike by chance
TWIN_MARGIN = 4  # ranks must share this many times more samples than the data's own twins would give
ENOUGH_TO_TELL = 25  # two shuffles that are expected to share this many all but surely share MIN_MOVED
UNRELATED = 0.25  # in a shuffle, most samples move by a distance of their own
Rows = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class Reshuffle:
    """Samples that rank 0 and another rank hold at unrelated indices."""

    rank: int
    num_moved: int
    num_read_twice: int


def reshuffle(found: Sequence[Pass]) -> Reshuffle | None:
    first = found[0]
    for rank, other in enumerate(found[1:], 1):
        if not (first.census and other.census and first.order and other.order):
            return None
        ours, theirs = _places(first.census.samples), _places(other.census.samples)
        moved = [(ours[row], theirs[row]) for row in ours.keys() & theirs.keys() if ours[row] != theirs[row]]
        num_twins = max(len(first.census.samples) - len(ours), len(other.census.samples) - len(theirs))
        # A list that is repeated on purpose and then cut shifts its samples all alike.
        shifts = {one - two for one, two in moved}
        if len(moved) >= max(MIN_MOVED, TWIN_MARGIN * num_twins) and len(shifts) >= max(
            MIN_MOVED, len(moved) * UNRELATED
        ):
            read, read_too = set(first.order.indices.tolist()), set(other.order.indices.tolist())
            return Reshuffle(rank, len(moved), sum(one in read and two in read_too for one, two in moved))
    return None


def may_be_reshuffled(found: Sequence[Pass]) -> bool:
    """Whether a sampler splits by index datasets that differ, and too little of them was read to tell how."""
    first, other = found[:2]
    size = first.epoch.dataset_size
    if not (size and first.census and other.census and first.order and other.order):
        return False
    split_by_index = other.epoch.dataset_size == size and first.order.indices.size < size
    if not split_by_index or first.census.complete or not _unrelated(first.census.samples, other.census.samples):
        return False
    return len(_places(first.census.samples)) * len(_places(other.census.samples)) / size < ENOUGH_TO_TELL


def _places(rows: Rows) -> dict[tuple[str, ...], int]:
    """The index of each sample that has no twin."""
    counts = Counter(rows)
    return {row: index for index, row in enumerate(rows) if counts[row] == 1}


def _unrelated(rows: Rows, others: Rows) -> bool:
    """An image may be augmented by rank, but its label then still shows that it is the same sample."""
    count = min(len(rows), len(others))
    columns = [pair for pair in zip(zip(*rows[:count]), zip(*others[:count])) if pair[0][0] and pair[1][0]]
    varied = [(one, two) for one, two in columns if len(set(one)) > 1 and not _counts_rows(one, two)]
    return bool(varied) and all(one != two for one, two in varied)


def _counts_rows(one: tuple[str, ...], two: tuple[str, ...]) -> bool:
    """A dataset may hand out the index itself, which is equal whatever lies there."""
    return one == two and Census.is_integer(one[0]) and len(set(one)) == len(one)
