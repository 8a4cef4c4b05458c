"""Counts the samples of each tf.data pipeline that a strategy distributes, once the run is over."""

import threading
import time
from contextlib import suppress
from typing import Any

import tensorflow as tf

from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import to_array
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import Pipeline, Site
from samestep.recording.store import joined_rows, row_digests

MAX_SECONDS = 3
MAX_PIPELINES = 2  # for training and for evaluation. A script may distribute them again in each epoch
ROUNDS = 20  # an endless pipeline has shown all its samples once it has given this many times as many


class Pipelines:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._session = recorder.session
        self._found: list[tuple[Any, int, Site | None]] = []  # each with the number of its batches that make a step
        self._session.at_finish.append(self._count_all)

    def patches(self) -> list[Patch]:
        return [Patch(*compat.DISTRIBUTE_DATASET, self._whole), Patch(*compat.DISTRIBUTE_FUNCTION, self._by_function)]

    def _whole(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._note(bind(original, args, kwargs).arguments["dataset"], 1)
        return original(*args, **kwargs)

    def _by_function(self, original: Original, strategy: Any, dataset_fn: Any, *args: Any, **kwargs: Any) -> Any:
        def make(context: Any) -> Any:
            dataset = dataset_fn(context)
            self._note(dataset, strategy.num_replicas_in_sync)
            return dataset

        return original(strategy, make, *args, **kwargs)

    def _note(self, dataset: Any, batches_per_step: int) -> None:
        if isinstance(dataset, tf.data.Dataset) and tf.executing_eagerly() and len(self._found) < MAX_PIPELINES:
            self._found.append((dataset, batches_per_step, self._session.sites.here()))

    def _count_all(self) -> None:
        session = self._session
        if not self._recorder.world_size or (session.replaying and not _is_first_reference(session)):
            return
        for index, (dataset, batches_per_step, site) in enumerate(self._found):
            if session.replaying and not any(p.num_distinct for p in session.source.ranks[0].of(Pipeline)[index:][:1]):
                session.emit_as(0, Pipeline(session.step, site, None))
                continue
            num_distinct, batch_size = _count_in_time(dataset)
            session.emit_as(0, Pipeline(session.step, site, num_distinct, batch_size * batches_per_step))


def _is_first_reference(session: Session) -> bool:
    return session.is_reference and session.changes.trace_step is None and not session.changes.nudge


def _count_in_time(dataset: Any) -> tuple[int | None, int]:
    """A pipeline over a generator may have been used up in part, and then gives another count the second time."""
    counts: list[tuple[int | None, int]] = []

    def count_twice() -> None:
        with suppress(tf.errors.OpError, TypeError, ValueError):  # it cannot be read outside the training loop
            counts.append(_count(dataset))
            is_known = dataset.cardinality() != tf.data.UNKNOWN_CARDINALITY
            counts.append(counts[0] if is_known or counts[0][0] is None else _count(dataset))

    reader = threading.Thread(target=count_twice, daemon=True)  # it may block for ever
    reader.start()
    reader.join(2 * MAX_SECONDS)
    return counts[0] if len(counts) == 2 and counts[0][0] == counts[1][0] else (None, 0)


def _count(dataset: Any) -> tuple[int | None, int]:
    """Its distinct samples, and the size of its first batch."""
    deadline = time.monotonic() + MAX_SECONDS
    names: set[int] = set()
    num_read = batch_size = 0
    for batch in dataset:
        fields = [to_array(field) for field in tf.nest.flatten(batch) if isinstance(field, tf.Tensor) and field.ndim]
        if not fields or time.monotonic() > deadline:
            return None, 0
        size = len(fields[0])
        names.update(joined_rows(row_digests(field) for field in fields if len(field) == size).tolist())
        num_read, batch_size = num_read + size, batch_size or size
        if num_read > ROUNDS * len(names) and dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            break
    return len(names), batch_size
