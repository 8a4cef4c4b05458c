"""The recording that a replay is fed from."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from samestep.analysis.joining import Shape, line_up
from samestep.analysis.samples import batches_per_step, first_step_rows
from samestep.analysis.shards import Keyed, Shard, Shards, without_trials
from samestep.analysis.split import Split
from samestep.recording import reader
from samestep.recording.events import Backward, Completed, Draw, Epoch, Fetch, Input, Loader, Normalise, Site, Skip
from samestep.recording.plan import Plan
from samestep.recording.reader import Process
from samestep.recording.snapshot import Snapshot

T = TypeVar("T")


class Source:
    def __init__(self, plan: Plan, rank: int | None) -> None:
        """`rank` is the one rank to repeat, or None to stand for all of them."""
        self._plan = plan
        self._rerun = rank is not None
        self.all_ranks = reader.read(Path(plan.source)).ranks
        self._holders = self.all_ranks if rank is None else [self.all_ranks[rank]]
        self.split = Split(self.all_ranks if rank is None else [Process()])
        self.ranks = self.split.readers if rank is None else self._holders  # one for each shard of the data
        self.training_passes = {key for process in self.ranks for key in process.training_passes()}
        shards = Shards(self.ranks)
        self._streams = {Input: shards.streams(Input), Draw: shards.streams(Draw), Normalise: shards.streams(Normalise)}

    def snapshot(self, step: int) -> Snapshot:
        return Snapshot(self._holders, step)

    def _by_shard(self, kind: type[Keyed], step: int, key: str) -> dict[Shard, list[Keyed]]:
        return self._streams[kind].get((step, key), {})  # type: ignore[attr-defined]

    def parts(
        self, kind: type[Keyed], step: int, key: str, index: int, tower: int, own: Shape, shape: Callable[..., Shape]
    ) -> list[Keyed]:
        """The recorded events that stand for this process's `index`-th one with this key in this step."""
        by_shard = self._by_shard(kind, step, key)
        if self._rerun:
            return by_shard.get((0, tower), [])[index : index + 1]
        streams = list(by_shard.values())
        if self._plan.changes.one_by_one and streams:
            per_micro_batch = max(1, len(streams[0]) // max(1, self.num_backwards(step)))
            turn, within = divmod(index, per_micro_batch)
            micro_batch, shard = divmod(turn, len(streams))
            return streams[shard][micro_batch * per_micro_batch + within :][:1]
        if step == self._plan.from_step and len(streams) > 1:
            streams, num_trials = without_trials(streams)
            index -= num_trials  # the reference makes those that the first rank does
        return self.arranged(line_up(streams, index, own, shape)) if index >= 0 else []

    def on_each_rank(self, kind: type[Keyed], step: int, key: str, index: int) -> list[Keyed]:
        """The `index`-th event with this key in this step, from every rank that has one."""
        streams = self._by_shard(kind, step, key).values()
        return self.arranged([stream[index] for stream in streams if index < len(stream)])

    def arranged(self, by_shard: list[T]) -> list[T]:
        """The shards in the order that they are joined in."""
        if self._plan.changes.first_shard:
            return by_shard[:1]
        return by_shard[::-1] if self._plan.changes.reverse else by_shard

    def rows_given(self, step: int) -> set[int]:
        """A digest of each row of every rank's inputs and targets."""
        inputs = (entry for rank in self._holders for entry in rank.of(Input, step))
        return {row for entry in inputs if entry.rows is not None for row in entry.rows.tolist()}

    def num_backwards(self, step: int) -> int:
        return len(self.ranks[0].of(Backward, step))

    def reduced_totals(self, step: int) -> set[float]:
        """The results of a step's small all-reduces. A small tensor's checksum is itself, up to signs."""
        checksums = [done.checksum for done in self.ranks[0].of(Completed, step) if done.checksum is not None]
        return {abs(value) for checksum in checksums for value in checksum.tolist()}

    def fetches(self, key: str, everyone: bool = False) -> list[list[Fetch]]:
        """Each rank's batches of a pass, without those that were trained on before the replay's first step."""
        snapshot = Snapshot(self.all_ranks if everyone else self.ranks, self._plan.start_step)
        epoch = next((epoch for rank in snapshot.ranks for epoch in rank.of(Epoch) if epoch.key == key), None)
        return snapshot.samples(epoch, batches_per_step(self.ranks[0], key)) if epoch else []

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

    def only_evaluates(self, own: Loader) -> bool:
        epochs = (epoch for rank in self.ranks for epoch in rank.of(Epoch) if own.site in epoch.sites)
        keys = {epoch.key for epoch in epochs if epoch.dataset_size == own.dataset_size}
        return bool(keys) and keys.isdisjoint(self.training_passes)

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

    def lines_that_pick_samples(self) -> list[Site | None]:
        """With no loader: those that draw one number for each row."""
        rows = tuple(self.shard_rows()[:1])
        draws = self.ranks[0].of(Draw)
        return list(dict.fromkeys(draw.site for draw in draws if not draw.module and draw.blob.shape[:1] == rows))
