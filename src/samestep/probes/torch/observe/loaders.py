"""Records each pass over a DataLoader: its order, and the samples of every batch."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cache, partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from samestep.probes.chance import Generators
from samestep.probes.pacing import EVALUATION_BATCHES, Pacer, Pass
from samestep.probes.patch import Original, Patch, replace_in
from samestep.probes.session import Session
from samestep.probes.sites import caller
from samestep.probes.torch import compat
from samestep.probes.torch.observe import noise
from samestep.probes.torch.observe.census import CensusTaker, Trained
from samestep.probes.torch.observe.samples import Capture, CapturedBatch, random_state
from samestep.recording.events import Epoch, EpochEnd, Evaluate, Fetch, Landmark, Loader, Order, OrderStart, Site, Skip

MAX_AUDITED_INDICES = 20_000_000  # on each rank. They take about 50 bytes each
MAX_CENSUSES = 8  # each may take a second and a half
# What a script may put its dataset in another order with.
SHUFFLES = (
    ("torch.utils.data", "random_split"),
    ("torch", "randperm"),
    ("random", "shuffle"),
    ("numpy.random", "shuffle"),
    ("numpy.random", "permutation"),
    ("numpy.random", "default_rng"),  # its methods cannot be patched
    ("sklearn.model_selection", "train_test_split"),
)
# Given a loader and a pass's key: the recorded batches to use instead of its own, if there are any.
Feed = Callable[[DataLoader, str], Iterator[CapturedBatch] | None]


class Loaders:
    def __init__(
        self,
        session: Session,
        pacer: Pacer,
        generators: Generators,
        feed: Feed | None,
        before_fetch: Callable[[], None],
        after_fetch: Sequence[Callable[[Pass], None]],
        with_batch: Callable[[Pass, Any], None],
    ) -> None:
        self._session = session
        self._pacer = pacer
        self._generators = generators
        self._feed = feed
        self._created: weakref.WeakKeyDictionary[DataLoader, tuple[Loader, int]] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[DataLoader, Pass] = weakref.WeakKeyDictionary()
        self._ordinals: Counter[Any] = Counter()
        self._made_at: dict[int, Site | None] = {}  # samplers and datasets
        self._datasets: list[Trained] = []
        self._collates: dict[str, tuple[Trained, Any]] = {}  # by pass
        self._before_fetch = before_fetch
        self._after_fetch = after_fetch
        self._with_batch = with_batch
        self.swap: Callable[[Any, Any], Any] | None = None  # given the dataset and a batch: the batch to use
        if session.plan.mode != "rerun" and not session.plan.snapshot_steps:
            session.at_finish.append(self._take_censuses)

    def patches(self) -> list[Patch]:
        def created(original: Original, made: Any, /, *args: Any, **kwargs: Any) -> None:
            self._made_at[id(made)] = self._session.sites.here()
            original(made, *args, **kwargs)

        def subclassed(kind: type[DataLoader], /, **kwargs: Any) -> None:
            super(DataLoader, kind).__init_subclass__(**kwargs)
            if "_get_iterator" in vars(kind):
                replace_in(kind, "_get_iterator", self._iterate)

        DataLoader.__init_subclass__ = classmethod(subclassed)

        def work(original: Original, *args: Any, **kwargs: Any) -> None:
            compat.leave_modes()
            with self._session.mute():
                original(*args, **kwargs)

        return [
            *(Patch(module, name, self._shuffle, optional=True) for module, name in SHUFFLES),
            Patch("torch.utils.data", "DataLoader.__init__", self._create),
            Patch("torch.utils.data", "DataLoader.__iter__", self._iterate),
            Patch("torch.utils.data", "DataLoader._get_iterator", self._iterate),  # subclasses call it directly
            Patch("torch.utils.data", "DataLoader.__len__", self._length),
            Patch("torch.utils.data", "DataLoader._index_sampler", self._index_sampler),
            Patch("torch.utils.data", "DistributedSampler.__init__", created),
            Patch("torch.utils.data", "TensorDataset.__init__", created),
            *noise.patches(),
            Patch("torch.utils.data._utils.worker", "_worker_loop", work),
        ]

    def _shuffle(self, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        """Notes the script's own lines that may reorder its data, before it has a loader."""
        session = self._session
        if not self._ordinals and not session.muted and session.sites.user_file(caller().f_code.co_filename):
            site = session.sites.here()
            if not session.count("shuffle", site):
                session.emit(Landmark(session.step, "shuffle", site))
        return original(*args, **kwargs)

    def _create(self, original: Original, loader: DataLoader, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        session = self._session
        if session.muted:
            return
        with session.mute():
            sizes = _size(loader.dataset), _size(loader, DataLoader.__len__)
        event = Loader(session.step, session.sites.here(), type(loader.dataset).__name__, *sizes)
        self._created[loader] = event, self._ordinals[str(event.site), event.dataset_size]
        self._ordinals[str(event.site), event.dataset_size] += 1
        session.emit(event)

    def _length(self, original: Original, loader: DataLoader) -> int:
        """The reference reads the ranks' batches, so its schedules must count those too."""
        own = original(loader)
        session = self._session
        if not session.is_reference or session.muted or session.changes.own_length or loader not in self._created:
            return own
        theirs = session.source.num_batches(*self._created[loader])
        if theirs is None or (
            session.changes.own_evaluation and session.source.only_evaluates(self._created[loader][0])
        ):
            return own
        return theirs * len(session.source.ranks) if session.changes.one_by_one else theirs

    def _index_sampler(self, original: Original, loader: DataLoader) -> Any:
        sampler = original(loader)
        audited = isinstance(loader.collate_fn, Capture) and not isinstance(loader.dataset, IterableDataset)
        return _Audited(sampler, lambda: self._batches(loader)) if audited else sampler

    def _batches(self, loader: DataLoader) -> Iterator[Any]:
        """Lazy, so that the sampler draws its seed when it would have anyway."""
        current = self._passes[loader]
        batches, rest = self._audit(loader, current.key)
        if rest is not None:
            yield from itertools.chain(batches, rest)
        elif self._session.replaying or loader.batch_sampler is None:
            yield from batches  # the reference reads ready-made batches for itself, so it could not follow a skip
        else:
            yield from self._pacer.shortened(current, batches)

    def _audit(self, loader: DataLoader, key: str) -> tuple[list[Any], Iterator[Any] | None]:
        """The batches of indices that were taken from the sampler, and what is left of it unless that was all."""
        sampler = compat.batches_of_indices(loader)
        length, rest = _size(sampler), iter(sampler)
        if length is None or length * (_batch_size(loader) or 1) > MAX_AUDITED_INDICES:
            return [], rest
        batches = list(itertools.islice(rest, 1))
        before = random_state()
        # A sampler may yield a few more than its length says, or never end.
        batches += itertools.islice(rest, 2 * length + 1)
        if random_state() != before:
            self._session.note("altered", "a sampler made an epoch's random draws at its start", even_muted=True)
        if len(batches) > 2 * length + 1:
            return batches, rest
        if (indices := self._indices(batches)) is not None:
            self._session.emit(Order(self._session.step, key, indices, len(batches)))
        return batches, None

    def _audit_own(self, loader: DataLoader, key: str) -> None:
        """What one device would have read. A replay has no other use for its sampler."""
        if isinstance(loader.dataset, IterableDataset):
            return
        batches, rest = self._audit(loader, key)
        if rest is not None and self._session.is_reference:
            wanted = sum(map(len, self._session.source.fetches(key)))
            indices = self._indices(list(itertools.islice(itertools.chain(batches, rest), wanted)))
            if indices is not None:
                self._session.emit(OrderStart(self._session.step, key, indices))

    def _indices(self, batches: list[Any]) -> np.ndarray | None:
        indices = [index for batch in batches for index in (batch if hasattr(batch, "__len__") else [batch])]
        try:
            return np.array(indices, np.int64).reshape(len(indices))
        except (TypeError, ValueError):
            text = "the epoch order of a sampler whose keys are not numbers"
            self._session.note("unchecked", text, even_muted=True)
            return None

    def _iterate(self, original: Original, loader: DataLoader) -> Any:
        session = self._session
        if session.muted:
            return original(loader)
        site = session.sites.here()
        current = self._passes[loader] = Pass(self._key(str(site)))
        samplers = _samplers(loader)
        made_at = [self._made_at.get(id(entry)) for entry in samplers if isinstance(entry, DistributedSampler)]
        sites = [*made_at, self._created[loader][0].site if loader in self._created else None, site]
        with session.mute():
            session.emit(
                Epoch(
                    session.step,
                    current.key,
                    self._dataset_number(loader, current),
                    _size(loader.dataset),
                    _batch_size(loader),
                    any(isinstance(s, RandomSampler) or getattr(s, "shuffle", None) is True for s in samplers),
                    tuple(dict.fromkeys(entry for entry in sites if entry)),
                    batched=loader.batch_sampler is not None,
                    samplers=tuple(type(sampler).__name__ for sampler in samplers),
                    dataset_type=type(loader.dataset).__name__,
                    sampler_epoch=_sampler_epoch(samplers),
                    sampler_site=next(filter(None, made_at), None),
                )
            )
            batches = self._feed(loader, current.key) if self._feed else None
            if batches is not None:
                current.skipped = session.source.num_skipped(current.key)
                self._audit_own(loader, current.key)
                return _Batches(self, loader, current, batches, cache(partial(self._unused_iterator, original, loader)))
            collate = loader.collate_fn
            loader.collate_fn = Capture(collate, loader.batch_sampler is not None)
            try:
                real = original(loader)
                return _Batches(self, loader, current, real, lambda: real)
            finally:
                loader.collate_fn = collate

    def _key(self, line: str) -> str:
        session = self._session
        count = session.count(Epoch, line)
        if session.begins_at_snapshot and (epoch := session.source.snapshot(session.step).open_pass(line)):
            return epoch.key
        return Epoch.key_of(session.step, line, count)

    def _unused_iterator(self, original: Original, loader: DataLoader) -> Any:
        with self._session.mute():
            return original(loader)

    def _dataset_number(self, loader: DataLoader, current: Pass) -> int:
        dataset = loader.dataset
        number = next((i for i, known in enumerate(self._datasets) if known.dataset is dataset), len(self._datasets))
        if number == len(self._datasets):
            if number > 2 * MAX_CENSUSES:  # a dataset for each epoch must not pile up
                return -1
            self._datasets.append(Trained(dataset, self._made_at.get(id(dataset))))
        self._datasets[number].passes.append(current)
        self._collates[current.key] = self._datasets[number], loader.collate_fn
        return number

    def _take_censuses(self) -> None:
        trained = [
            (number, entry)
            for number, entry in enumerate(self._datasets)
            if any(current.fetched and not current.evaluating for current in entry.passes)
        ]
        for number, entry in trained[:MAX_CENSUSES]:
            CensusTaker(self._session, self._generators, number, entry).take()

    def _note_draws(self, current: Pass, captured: CapturedBatch) -> None:
        if captured.drawn_from and current.key in self._collates:
            entry, collate = self._collates[current.key]
            entry.stages_that_drew.update(captured.drawn_from)
            if "collate" in captured.drawn_from:
                entry.collate, entry.latest_batch = collate, captured.pickled

    def fetch(self, dataset: Any, current: Pass, batches: Iterator[CapturedBatch]) -> Any:
        session = self._session
        self._before_fetch()
        if (latest := self._pacer.latest) and latest.evaluating:
            session.emit(Evaluate(session.step, latest.key))
        try:
            if self._is_endless_evaluation(current):
                session.emit(Skip(session.step, current.key, None))
                raise StopIteration
            with session.mute():
                captured = next(batches)
        except StopIteration:
            session.emit(EpochEnd(session.step, current.key))
            raise
        stored = session.store.put(captured.pickled) if captured.pickled and self._is_replayed(current) else None
        session.emit(Fetch(session.step, current.key, captured.digests, stored, captured.drawn_from))
        self._note_draws(current, captured)
        self._pacer.fetched(current)
        for react in self._after_fetch:
            react(current)
        batch = self.swap(dataset, captured.batch) if self.swap else captured.batch
        self._with_batch(current, batch)
        return batch

    def _is_endless_evaluation(self, current: Pass) -> bool:
        session = self._session
        only_evaluates = current.evaluating and not current.batches_per_step
        is_long = current.length is None and current.fetched > 2 * EVALUATION_BATCHES
        return only_evaluates and is_long and session.plan.shorten and not session.replaying

    def _is_replayed(self, current: Pass) -> bool:
        """Whether a replay will need the batch that is being fetched."""
        session = self._session
        if session.replaying or session.past_window:
            return False
        may_be_fetched_ahead = session.step == session.plan.from_step - 1
        # Before the observed steps, one batch is enough for a replay to repeat.
        return session.observing or may_be_fetched_ahead or not current.fetched


class _Batches:
    """Stands for a loader's iterator. `real` gives that, for whatever else the script asks of it."""

    def __init__(
        self,
        loaders: Loaders,
        loader: DataLoader,
        current: Pass,
        batches: Iterator[CapturedBatch],
        real: Callable[[], Any],
    ) -> None:
        self._loaders, self._loader, self._pass, self._batches, self._real = loaders, loader, current, batches, real

    def __iter__(self) -> "_Batches":
        return self

    def __next__(self) -> Any:
        return self._loaders.fetch(self._loader.dataset, self._pass, self._batches)

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real(), name)


class _Audited:
    def __init__(self, sampler: Sized, batches: Callable[[], Iterator[Any]]) -> None:
        self._sampler, self._batches = sampler, batches

    def __iter__(self) -> Iterator[Any]:
        return self._batches()

    def __len__(self) -> int:
        return len(self._sampler)


def _size(value: Any, measure: Callable[[Any], int] = len) -> int | None:
    try:
        return measure(value)
    except (TypeError, NotImplementedError, ValueError):
        return None


def _samplers(loader: DataLoader) -> list[Any]:
    """A loader's sampler, and those that it wraps."""
    found = [compat.batches_of_indices(loader)]
    for sampler in found:
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        found += [entry for entry in inner if entry is not None and not any(entry is known for known in found)]
    return found


def _sampler_epoch(samplers: list[Any]) -> int | None:
    epochs = (getattr(sampler, "epoch", None) for sampler in samplers if hasattr(sampler, "set_epoch"))
    return next((epoch for epoch in epochs if isinstance(epoch, int)), None)


def _batch_size(loader: DataLoader) -> int | None:
    sizes = (getattr(entry, "batch_size", None) for entry in (loader, *_samplers(loader)))
    return next((size for size in sizes if isinstance(size, int)), None)
