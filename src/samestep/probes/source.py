"""The recording that a replay is fed from."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from samestep.analysis.joining import Shape, line_up
from samestep.analysis.samples import first_step_rows
from samestep.recording import reader
from samestep.recording.events import Backward, Completed, Draw, Fetch, Input, Loader, Normalise, Skip, State, Value
from samestep.recording.plan import Plan

T = TypeVar("T")
Keyed = TypeVar("Keyed", Input, Draw, Normalise)


class Source:
    def __init__(self, plan: Plan, rank: int | None) -> None:
        """`rank` is the one rank to repeat, or None to stand for all of them."""
        self._plan = plan
        self._rerun = rank is not None
        self.all_ranks = reader.read(Path(plan.source)).ranks
        self.ranks = self.all_ranks if rank is None else [self.all_ranks[rank]]
        self.training_passes = {key for process in self.ranks for key in process.training_passes()}
        self._streams: dict[Any, dict[tuple[int, int], list[Any]]] = defaultdict(lambda: defaultdict(list))
        for index, process in enumerate(self.ranks):
            for event in process.events:
                if isinstance(event, (Input, Draw, Normalise)):
                    self._streams[type(event), event.step, event.key][index, event.tower].append(event)

    def parts(
        self, kind: type[Keyed], step: int, key: str, index: int, tower: int, own: Shape, shape: Callable[..., Shape]
    ) -> list[Keyed]:
        """The recorded events that stand for this process's `index`-th one with this key in this step."""
        by_shard = self._streams.get((kind, step, key), {})
        if self._rerun:
            return by_shard.get((0, tower), [])[index : index + 1]
        streams = list(by_shard.values())
        if not self._plan.changes.one_by_one or not streams:
            if step == self._plan.from_step and len(streams) > 1:
                # One rank alone may have made a trial forward pass, and the reference does what the first rank does.
                common = min(map(len, streams))
                index -= len(streams[0]) - common
                streams = [stream[-common:] for stream in streams]
            return self.arranged(line_up(streams, index, own, shape)) if index >= 0 else []
        per_micro_batch = max(1, len(streams[0]) // max(1, self.num_backwards(step)))
        turn, within = divmod(index, per_micro_batch)
        micro_batch, shard = divmod(turn, len(streams))
        return streams[shard][micro_batch * per_micro_batch + within :][:1]

    def on_each_rank(self, kind: type[Keyed], step: int, key: str, index: int) -> list[Keyed]:
        """The `index`-th event with this key in this step, from every rank that has one."""
        streams = self._streams.get((kind, step, key), {}).values()
        return self.arranged([stream[index] for stream in streams if index < len(stream)])

    def arranged(self, by_shard: list[T]) -> list[T]:
        """The shards in the order that they are joined in."""
        if self._plan.changes.first_shard:
            return by_shard[:1]
        return by_shard[::-1] if self._plan.changes.reverse else by_shard

    def num_backwards(self, step: int) -> int:
        return len(self.ranks[0].of(Backward, step))

    def reduced_totals(self, step: int) -> set[float]:
        """The results of a step's small all-reduces. A small tensor's checksum is itself, up to signs."""
        checksums = [done.checksum for done in self.ranks[0].of(Completed, step) if done.checksum is not None]
        return {abs(value) for checksum in checksums for value in checksum.tolist()}

    def values(self, step: int, moment: str, model: str) -> list[dict[str, Value]]:
        found = []
        for process in self.ranks:
            states = [state for state in process.of(State, step) if (state.moment, state.model) == (moment, model)]
            found += [state.values for state in states[-1:]]
        return found

    def fetches(self, key: str, everyone: bool = False) -> list[list[Fetch]]:
        ranks = self.all_ranks if everyone else self.ranks
        return [[fetch for fetch in process.of(Fetch) if fetch.key == key] for process in ranks]

    def num_skipped(self, key: str) -> int:
        """The batches that were left out of a pass, as the replay counts them."""
        skipped = sum(skip.num_batches or 0 for skip in self.ranks[0].of(Skip) if skip.key == key)
        return skipped * (len(self.ranks) if self._plan.changes.one_by_one else 1)

    def num_batches(self, own: Loader, ordinal: int) -> int | None:
        """The length that the ranks' counterpart of a loader had. `ordinal` counts loaders made on its line."""
        theirs = self.ranks[0].of(Loader)
        same_line = [loader for loader in theirs if str(loader.site) == str(own.site)]
        same_data = [
            loader
            for loader in same_line or theirs
            if (loader.dataset_type, loader.dataset_size) == (own.dataset_type, own.dataset_size)
        ]
        found = same_data or same_line
        return found[min(ordinal, len(found) - 1)].num_batches if found else None

    def shard_rows(self) -> list[int]:
        """How many samples each rank trains on at once."""
        found = []
        for process in self.ranks:
            sizes = [
                len(fetch.samples) for fetch in process.of(Fetch) if fetch.stored and fetch.key in self.training_passes
            ]
            sizes += first_step_rows(process)
            found += sizes[:1]
        return found
