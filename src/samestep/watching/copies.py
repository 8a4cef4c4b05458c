"""Which ranks of a watched job hold copies of each other's tensors.

A DTensor says so itself. Where the model is split by hand, watching has no one-device model to hold it against, so
the copies are those that were equal, with equal gradients, at the first step.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from samestep.watching.messages import SHARDS, StepDetails, StepSummary, TensorFigures

Sign = tuple[Hashable, bool]
BY_HAND = "copies that differ from the first step on, since the model is split by hand (`samestep check` tells them)"


class Copies:
    def __init__(self) -> None:
        self._places: list[dict[str, int]] = []  # for each rank, by name. Ranks with one number hold copies
        self._twins: list[list[int]] = []  # the ranks that hold copies of everything

    def must_learn(self, summaries: Sequence[StepSummary]) -> bool:
        return not self._places and any(summary.facts.split == "by hand" for summary in summaries)

    def learn(self, by_rank: Sequence[StepDetails]) -> None:
        numbers: dict[Hashable, int] = {}
        twins: dict[frozenset[tuple[str, Sign]], list[int]] = defaultdict(list)
        for rank, details in enumerate(by_rank):
            twins[frozenset(_signs(details).items())].append(rank)
        self._twins = list(twins.values())
        self._places = [{} for _ in by_rank]
        for index, (signs_of_twins, ranks) in enumerate(twins.items()):
            for name, (sign, is_telling) in signs_of_twins:
                place = numbers.setdefault((name, sign if is_telling else index), len(numbers) + 1)
                for rank in ranks:
                    self._places[rank][name] = place

    def twins(self, summaries: Sequence[StepSummary]) -> list[list[StepSummary]]:
        """The groups of ranks whose summaries should agree."""
        if self._twins:
            return [[summaries[rank] for rank in ranks] for ranks in self._twins]
        return [[summary] for summary in summaries] if self.must_learn(summaries) else [list(summaries)]

    def placed(self, rank: int, details: StepDetails) -> StepDetails:
        if not self._places:
            return details

        def with_place(tensor: TensorFigures) -> TensorFigures:
            return replace(tensor, place=tensor.place or self._places[rank].get(tensor.name, -1 - rank))

        return replace(details, tables={part: tuple(map(with_place, own)) for part, own in details.tables.items()})


def _signs(details: StepDetails) -> dict[str, Sign]:
    """For each tensor, what its copies share, and whether that tells: shards may start equal, and get no gradient."""
    gradients = {tensor.name: tensor for tensor in details.tables.get("gradients", ())}
    found: dict[str, Sign] = {}
    for tensor in (*details.tables.get("weights", ()), *details.tables.get("buffers", ())):
        gradient = gradients.get(tensor.name)
        found[tensor.name] = (tensor.digest, gradient and gradient.digest), bool(gradient and gradient.norm)
    return found


def shards_differ(summaries: Sequence[StepSummary]) -> bool:
    """Whether two ranks hold other values in the same pieces."""
    seen: dict[str, str] = {}
    shards = (entry for summary in summaries for entry in summary.digests.items() if entry[0].startswith(SHARDS))
    return any(seen.setdefault(part, digest) != digest for part, digest in shards)
