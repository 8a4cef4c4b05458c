"""Reads each training dataset's first samples once the run is over, when side effects no longer matter."""

import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from samestep.probes.chance import Generators
from samestep.probes.session import Session
from samestep.probes.torch.observe.samples import field_digests
from samestep.recording.events import Census, Note, Site

MAX_SAMPLES = 2048
MAX_SECONDS = 1.5


def take_census(session: Session, number: int, dataset: Any, generators: Generators, made_at: Site | None) -> None:
    samples: list[tuple[str, ...]] = []
    random_fields: set[int] = set()
    complete = threading.Event()

    def item(index: int) -> tuple[str, ...]:
        # Equal seeds make an augmented sample the same on every rank.
        generators.seed(0)
        torch.default_generator.manual_seed(0)
        return field_digests(dataset[index])

    def items() -> Iterator[tuple[str, ...]]:
        for index in range(len(dataset)):
            fields = item(index)
            # A generator that we cannot seed may change a field only now and then, so every sample is read twice.
            random_fields.update(i for i, pair in enumerate(zip(fields, item(index))) if pair[0] != pair[1])
            yield fields

    def read_all() -> None:
        # Some datasets have keys other than 0, 1, 2. They get a short census, and nothing is concluded from it.
        try:
            rows = map(field_digests, dataset) if isinstance(dataset, IterableDataset) else items()
            for fields in rows:
                samples.append(fields)
                if len(samples) > MAX_SAMPLES:
                    return
            complete.set()
        except Exception as error:
            why = f"reading the dataset by itself raised {type(error).__name__}"
            session.emit(Note(session.step, "unchecked", f"the samples that were not trained on ({why})"))

    reader = threading.Thread(target=read_all, daemon=True)  # a stream may block for ever
    reader.start()
    reader.join(MAX_SECONDS)
    finished = complete.is_set()
    steady = tuple(tuple("" if i in random_fields else d for i, d in enumerate(fields)) for fields in list(samples))
    session.emit(Census(session.step, number, steady, finished, _last_line(session, dataset) or made_at))


def _last_line(session: Session, dataset: Any) -> Site | None:
    """Where the user's dataset hands out a sample."""
    method = getattr(type(dataset), "__iter__" if isinstance(dataset, IterableDataset) else "__getitem__", None)
    code = getattr(method, "__code__", None)
    file = session.sites.user_file(code.co_filename) if code else None
    return Site(file, max(line or 0 for *_, line in code.co_lines())) if code and file else None
