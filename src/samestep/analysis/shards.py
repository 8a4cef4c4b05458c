"""The data's shards. Each is a rank, a tower of DataParallel, or a hand-made tower that takes its turn in a process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from samestep.analysis.joining import in_turn
from samestep.recording.events import Draw, Input, Normalise, Op
from samestep.recording.reader import Process

Keyed = TypeVar("Keyed", Input, Draw, Normalise, Op)
Shard = tuple[int, int]  # a rank, and a tower within it


class Shards:
    def __init__(self, ranks: Sequence[Process]) -> None:
        self._ranks = ranks

    @property
    def word(self) -> str:
        return "rank" if len(self._ranks) > 1 or self._ranks[0].start.world_size > 1 else "tower"

    def name(self, rank: int, event: Keyed) -> str:
        """The shard that an event belongs to."""
        return f"tower {event.tower}" if len(self._ranks) == 1 and event.tower else f"rank {rank}"

    @staticmethod
    def index_in(rank: Process, op: Op) -> int:
        """How many ops with this one's key came before it, in its own step and shard."""
        return [other for other in rank.of(Op, op.step) if (other.key, other.tower) == (op.key, op.tower)].index(op)

    def streams(self, kind: type[Keyed], step: int | None = None) -> dict[tuple[int, str], dict[Shard, list[Keyed]]]:
        """By step and key, each shard's events in order."""
        found: dict[tuple[int, str], dict[Shard, list[Keyed]]] = defaultdict(lambda: defaultdict(list))
        for rank, process in enumerate(self._ranks):
            for event in process.of(kind, step):
                found[event.step, event.key][rank, event.tower].append(event)
        return found

    def separate(self, streams: list[list[Keyed]], num_on_one_device: int) -> list[list[Keyed]]:
        """Hand-made towers share one stream, which is cut into stretches as long as one device's."""
        if len(streams) == len(self._ranks) == 1:
            return in_turn(streams[0], num_on_one_device)
        return streams

    def side_by_side(self, kind: type[Keyed], reference: Process | None) -> Iterator[tuple[list[Keyed], Keyed | None]]:
        """Each event that all shards have: theirs, and the reference's."""
        on_one_device = Shards([reference] if reference else []).streams(kind)
        first_step = min((event.step for rank in self._ranks[:1] for event in rank.of(Input)), default=1)
        for (step, key), by_shard in self.streams(kind).items():
            streams = list(by_shard.values())
            expected = [event for stream in on_one_device[step, key].values() for event in stream]
            if step == first_step and len(streams) > 1:
                streams, num_trials = without_trials(streams)
                expected = expected[num_trials:]
            streams = self.separate(streams, len(expected))
            if len(streams) >= max(2, len(self._ranks)):
                for index, events in enumerate(zip(*streams)):
                    yield list(events), expected[index] if index < len(expected) else None


def without_trials(streams: list[list[Keyed]]) -> tuple[list[list[Keyed]], int]:
    """One rank alone may make trial forward passes before it trains. Also says how many the first rank made."""
    common = min(map(len, streams))
    return [stream[-common:] for stream in streams], len(streams[0]) - common
