"""Reads each training dataset once the run is over, when side effects no longer matter."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterableDataset

from samestep.probes.chance import Generators
from samestep.probes.pacing import Pass
from samestep.probes.session import Session
from samestep.probes.torch.observe import contents, noise
from samestep.probes.torch.observe.samples import field_digests, thaw
from samestep.recording.events import Census, Contents, Noisy, Note, Site, Stage

MAX_SAMPLES = 2048
MAX_SECONDS = 1.5
SAMPLES_TRIED, READS_OF_EACH = 4, 4  # a flip that comes half of the time all but surely shows
NOISE_SECONDS = 10


@dataclass
class Trained:
    """A dataset, and what its loaders did with it."""

    dataset: Any
    made_at: Site | None
    passes: list[Pass] = field(default_factory=list)
    collate: Any = None
    stages_that_drew: set[Stage] = field(default_factory=set)
    latest_batch: bytes | None = None  # its samples' pickle


class CensusTaker:
    def __init__(self, session: Session, generators: Generators, number: int, trained: Trained) -> None:
        self._session = session
        self._generators = generators
        self._number = number
        self._trained = trained
        self._dataset = trained.dataset
        self._is_stream = isinstance(trained.dataset, IterableDataset)
        self._samples: list[tuple[str, ...]] = []
        self._random_fields: set[int] = set()
        method = getattr(type(self._dataset), "__iter__" if self._is_stream else "__getitem__", None)
        self._site = _last_line(session, method) or trained.made_at

    def take(self) -> None:
        session = self._session
        began = time.monotonic()
        complete = bool(self._within(MAX_SECONDS, self._read_first))
        steady = tuple(map(self._steady, list(self._samples)))
        seconds_each = (time.monotonic() - began) / max(1, len(steady))
        census = Census(session.step, self._number, steady, complete, self._site)
        session.emit(census)
        if steady and any(steady[0]) and contents.is_wanted(session, census, self._dataset):
            seconds = 2 * contents.STREAM_SECONDS if self._is_stream else None
            if found := self._within(seconds, lambda: self._name_all(seconds_each)):
                session.emit(found)
        if self._trained.stages_that_drew and not session.replaying:
            for event in self._within(NOISE_SECONDS, lambda: list(self._find_noise())) or []:
                session.emit(event)

    def _within(self, seconds: float | None, task: Callable[[], Any]) -> Any:
        """None if it takes longer, as a stream that blocks would, or fails."""
        results = []

        def run() -> None:
            # Some datasets have keys other than 0, 1, 2. They get a short census, and nothing is concluded from it.
            try:
                results.append(task())
            except Exception as error:
                why = f"reading the dataset by itself raised {type(error).__name__}"
                self._session.emit(
                    Note(self._session.step, "unchecked", f"the samples that were not trained on ({why})")
                )

        reader = threading.Thread(target=run, daemon=True)
        reader.start()
        reader.join(seconds)
        return results[0] if results else None

    def _steady(self, fields: tuple[str, ...]) -> tuple[str, ...]:
        return tuple("" if index in self._random_fields else part for index, part in enumerate(fields))

    def _read(self, dataset: Any, index: int) -> tuple[str, ...]:
        # Equal seeds make an augmented sample the same on every rank.
        self._generators.seed(0)
        torch.default_generator.manual_seed(0)
        return field_digests(dataset[index])

    def _read_twice(self) -> Iterator[tuple[str, ...]]:
        """A generator that we cannot seed may change a field only now and then."""
        for index in range(len(self._dataset)):
            fields, again = self._read(self._dataset, index), self._read(self._dataset, index)
            self._random_fields.update(i for i, pair in enumerate(zip(fields, again)) if pair[0] != pair[1])
            yield fields

    def _read_first(self) -> bool:
        """Whether that was all."""
        deadline = time.monotonic() + MAX_SECONDS
        for fields in map(field_digests, self._dataset) if self._is_stream else self._read_twice():
            self._samples.append(fields)
            if len(self._samples) > MAX_SAMPLES or time.monotonic() > deadline:
                return False
        return True

    def _name_all(self, seconds_each: float) -> Contents | None:
        def read(dataset: Any, index: int) -> tuple[str, ...]:
            return self._steady(self._read(dataset, index))

        dataset, names = self._dataset, None
        if self._is_stream:
            if len(self._samples) > MAX_SAMPLES:  # a slower one would not get far
                names = contents.by_reading(map(field_digests, dataset), contents.STREAM_SECONDS)
        elif found := contents.without_reading(dataset, read):
            return Contents(self._session.step, self._number, *found)
        elif len(dataset) * seconds_each / 2 < contents.READ_SECONDS:  # the census read each sample twice
            names = contents.by_reading((read(dataset, i) for i in range(len(dataset))), 2 * contents.READ_SECONDS)
        return None if names is None else Contents(self._session.step, self._number, names)

    def _find_noise(self) -> Iterator[Noisy]:
        trained, step = self._trained, self._session.step
        if "dataset" in trained.stages_that_drew:
            indices = range(min(SAMPLES_TRIED, len(self._dataset)))
            if any(len({field_digests(self._dataset[i]) for _ in range(READS_OF_EACH)}) > 1 for i in indices):
                yield Noisy(step, self._number, "dataset", self._site)
        pickled = trained.latest_batch
        if "collate" not in trained.stages_that_drew or not pickled:
            return
        if noise.collates_noise(trained.collate, lambda: thaw(pickled)[0][0]):
            yield Noisy(step, self._number, "collate", _first_line(self._session, trained.collate))


def _last_line(session: Session, function: Any) -> Site | None:
    """Where the user's dataset hands out a sample."""
    code = getattr(function, "__code__", None)
    file = session.sites.user_file(code.co_filename) if code else None
    return Site(file, max(line or 0 for *_, line in code.co_lines())) if code and file else None


def _first_line(session: Session, function: Any) -> Site | None:
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    file = session.sites.user_file(code.co_filename) if code else None
    return Site(file, code.co_firstlineno) if code and file else None
