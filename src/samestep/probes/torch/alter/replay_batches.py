"""Gives a replay the recorded samples, collated afresh by the script's own collate_fn."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from samestep.analysis.joining import join
from samestep.analysis.samples import first_step_rows, is_sliced, keeps_stretches, repeated_samples
from samestep.probes.session import Session
from samestep.probes.torch.alter.replay_inputs import Replay
from samestep.probes.torch.batches import batch_tensors, map_batch
from samestep.probes.torch.observe.samples import CapturedBatch, thaw
from samestep.probes.torch.tensors import from_array, to_array
from samestep.recording.events import Collated, Fetch, ScoredByChance, Site


class Sample(NamedTuple):
    digest: str
    value: Any


class RecordedBatches:
    def __init__(self, session: Session, replay: Replay) -> None:
        self._session = session
        self._replay = replay

    def feed(self, loader: DataLoader, key: str) -> Iterator[CapturedBatch] | None:
        streams = self._session.source.fetches(key)
        readers = [stream for stream in streams if stream]
        if not readers or not all(any(fetch.stored for fetch in stream) for stream in readers):
            return None
        if self._session.changes.own_evaluation and key not in self._session.source.training_passes:
            return None
        return self._batches(loader, key, streams)

    def _batches(self, loader: DataLoader, key: str, streams: list[list[Fetch]]) -> Iterator[CapturedBatch]:
        if key in self._session.source.training_passes:
            return self._for_training(loader, key, streams)
        return self._for_evaluation(loader, key, streams)

    def _for_evaluation(self, loader: DataLoader, key: str, streams: list[list[Fetch]]) -> Iterator[CapturedBatch]:
        """One device evaluates each sample once."""
        surplus = repeated_samples(self._session.source.ranks, key)
        for fetches in _turns(streams):
            if kept := [sample for sample in self._samples_of(fetches) if not _take(surplus, sample.digest)]:
                before = self._replay.fingerprint()
                batch = loader.collate_fn([sample.value for sample in kept])
                if self._replay.fingerprint() != before and not self._session.count(ScoredByChance):
                    self._session.emit(ScoredByChance(self._session.step))
                yield CapturedBatch(batch, _digests(kept), None)

    def _for_training(self, loader: DataLoader, key: str, streams: list[list[Fetch]]) -> Iterator[CapturedBatch]:
        source, changes = self._session.source, self._session.changes
        sliced = is_sliced(source.ranks, key)
        # Ranks that keep stretches of the same rows give tensors that no join puts back in one device's order.
        joins_back = not sliced or keeps_stretches(source.ranks, key)
        streams = streams[:1] if sliced else source.arranged(self._by_shard(key, streams))
        for number, fetches in enumerate(_turns(streams)):
            groups = [[fetch] for fetch in fetches] if changes.one_by_one else [fetches]
            for group in groups:
                samples = self._in_order(self._samples_of(group), key, number)
                if not samples:
                    continue
                before = self._replay.fingerprint()
                batch = self._collate(loader, [sample.value for sample in samples])
                self._replay.fed(len(fetches) == len(streams) and joins_back, before)
                if changes.pad_globally:
                    batch = self._own_rows(loader, key, number, batch)
                if self._replay.collates_at_random:
                    batch = self._as_collated(group, batch)
                yield CapturedBatch(batch, _digests(samples), None)

    def _samples_of(self, fetches: list[Fetch]) -> list[Sample]:
        return [Sample(*pair) for fetch in fetches for pair in zip(fetch.samples, self._samples(fetch))]

    def _in_order(self, samples: list[Sample], key: str, number: int) -> list[Sample]:
        orders = self._session.changes.row_order.get(key, [])
        if number >= len(orders) or len(orders[number]) != len(samples):
            return samples
        self._replay.rows.expect(orders[number])
        return [samples[index] for index in orders[number]]

    def _collate(self, loader: DataLoader, samples: list[Any]) -> Any:
        session = self._session
        if not session.is_reference:
            return loader.collate_fn(samples)
        with _Shapes(session) as shapes:
            batch = loader.collate_fn(samples)
        for shape in dict.fromkeys(tuple(tensor.shape) for tensor in batch_tensors(batch) if not tensor.is_nested):
            if len(shape) > 1 and shape in shapes.first_made_at:
                session.emit(Collated(session.step, shape, shapes.padded_at or shapes.first_made_at[shape]))
        return batch

    def _by_shard(self, key: str, streams: list[list[Fetch]]) -> list[list[Fetch]]:
        """Where one rank reads for all and deals its batches out, those that went to each."""
        readers = [stream for stream in streams if stream]
        if len(readers) > 1 or len(streams) == 1:
            return streams
        rows = sum(sum(first_step_rows(rank)[:1]) for rank in self._session.source.ranks)
        share, rest = divmod(rows, len(readers[0][0].samples))
        return [readers[0][start::share] for start in range(share)] if share and not rest else streams

    def _samples(self, fetch: Fetch) -> list[Any]:
        return thaw(self._session.store.get_bytes(fetch.stored or ""))[0]

    def _as_collated(self, fetches: list[Fetch], own: Any) -> Any:
        """The ranks' own batches, laid over one that has the right shape and padding."""
        batches = [thaw(self._session.store.get_bytes(fetch.stored or ""))[1] or [] for fetch in fetches]
        if any(len(tensors) != len(batch_tensors(own)) for tensors in batches):
            return own
        columns = zip(*batches)

        def lay_over(_: str, tensor: torch.Tensor) -> torch.Tensor:
            parts, array = [to_array(part) for part in next(columns)], to_array(tensor)
            options = [joined for right in (False, True) if (joined := join(parts, array, right)) is not None]
            return from_array(min(options, key=lambda joined: (joined != array).sum()), tensor) if options else tensor

        self._session.note("altered", "collate_fn draws random numbers, so the reference was handed the ranks' batches")
        if len(fetches) > 1:
            self._session.guess("input", "collate_fn")
        return map_batch(lay_over, own)

    def _own_rows(self, loader: DataLoader, key: str, number: int, own: Any) -> Any:
        """This rank's rows of the batch that all ranks' samples make together."""
        turn = [stream[number : number + 1] for stream in self._session.source.fetches(key, everyone=True)]
        by_rank = [self._samples(found[0]) if found and found[0].stored else [] for found in turn]
        start, rows = sum(map(len, by_rank[: self._session.rank])), len(by_rank[self._session.rank])
        joint = iter(batch_tensors(loader.collate_fn([sample for samples in by_rank for sample in samples])))
        total = sum(map(len, by_rank))

        def cut(_: str, tensor: torch.Tensor) -> torch.Tensor:
            whole = next(joint, tensor)
            axes = [axis for axis, sizes in enumerate(zip(tensor.shape, whole.shape)) if sizes == (rows, total)]
            return whole.narrow(axes[0], start, rows).contiguous() if axes else tensor

        return map_batch(cut, own)


class _Shapes(torch.overrides.TorchFunctionMode):
    """Finds the lines that pad."""

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self.first_made_at: dict[tuple[int, ...], Site | None] = {}
        self.padded_at: Site | None = None

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "__name__", "") in ("pad", "pad_sequence"):
            self.padded_at = self.padded_at or self._session.sites.here()
        if isinstance(result, torch.Tensor) and not result.is_nested and tuple(result.shape) not in self.first_made_at:
            self.first_made_at[tuple(result.shape)] = self._session.sites.here()
        return result


def _turns(streams: list[list[Fetch]]) -> Iterator[list[Fetch]]:
    """The shards' batches side by side. One that was not stored lies outside the compared steps, and any will do."""
    stand_ins = [next((fetch for fetch in stream if fetch.stored), None) for stream in streams]
    for turn in itertools.zip_longest(*streams):
        yield [fetch if fetch.stored else stand_in or fetch for fetch, stand_in in zip(turn, stand_ins) if fetch]


def _digests(samples: list[Sample]) -> tuple[str, ...]:
    return tuple(sample.digest for sample in samples)


def _take(surplus: Counter[str], digest: str) -> bool:
    surplus[digest] -= 1
    return surplus[digest] >= 0
