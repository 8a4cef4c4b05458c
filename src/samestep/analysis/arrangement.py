"""Says in one line how a job is split."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from samestep.analysis import replicas
from samestep.analysis.split import Group, Split
from samestep.recording.events import Update
from samestep.recording.reader import Process

MAX_GROUPS_SHOWN = 4


def describe(ranks: Sequence[Process], split: Split) -> str:
    """Empty where every rank holds everything, and has samples of its own."""
    ways = _ways(ranks, split) if ranks and all(rank.of(Update) for rank in ranks) else []
    if not ways:
        return ""
    by_weights: dict[Hashable, list[int]] = defaultdict(list)
    for rank, process in enumerate(ranks):
        values = replicas.values_at(process, process.of(Update)[0].step, "updated")
        by_weights[frozenset((name, value.piece) for name, value in values.items() if value.piece)].append(rank)
    same_weights = _groups([tuple(group) for group in by_weights.values()])
    same_data = _groups(split.groups)
    return f"{', '.join(ways)}. Ranks with the same data: {same_data}. With the same part of the model: {same_weights}"


def _ways(ranks: Sequence[Process], split: Split) -> list[str]:
    update = ranks[0].of(Update)[0]
    held = replicas.values_at(ranks[0], update.step, "updated")
    shards = [name for name, value in held.items() if value.piece and value.piece != update.slices.get(name)]
    trains_shards = any(name in update.gradients and held[name].blob.shape != held[name].whole_shape for name in shards)
    has_whole_weights = not any(value.piece for value in held.values())
    found = {
        f"a pipeline of {len(split.pipelines[0])} ranks": split.has_stages,
        "layers cut into slices": split.has_slices_of_layers,
        "experts shared out": split.routes_tokens and any(split.slices),
        "sequences cut into stretches": split.cuts_sequences,
        "weights sharded between uses": trains_shards,
        "the update sharded": has_whole_weights and any(value.piece for value in update.gradients.values()),
    }
    return [way for way, applies in found.items() if applies]


def _groups(groups: list[Group]) -> str:
    shown = ["+".join(map(str, sorted(group))) for group in groups if len(group) > 1]
    if not shown:
        return "none"
    return f"{', '.join(shown[:MAX_GROUPS_SHOWN])}{', ...' if len(shown) > MAX_GROUPS_SHOWN else ''}"
