"""Names every sample of a large dataset, where the ranks hold different ones. It runs once training is over."""

import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from samestep.probes.session import Session
from samestep.probes.torch.tensors import to_array
from samestep.recording.events import Census, Contents
from samestep.recording.store import digest, joined_rows, row_digests

HEAD = 16  # samples. Datasets that agree in these and in their length count as one
WAIT_SECONDS = 5  # for the other ranks to finish their census
READ_SECONDS = 20
STREAM_SECONDS = 3  # a stream may have no end, and then all of this is lost
Read = Callable[[Any, int], tuple[str, ...]]  # the digests of a sample's steady fields, given its dataset and index


def is_wanted(session: Session, census: Census, dataset: Any) -> bool:
    if census.complete:
        return False
    if session.is_reference:
        return any(entry.dataset == census.dataset and not entry.base for entry in session.source.ranks[0].of(Contents))
    return isinstance(dataset, IterableDataset) or _differs_between_ranks(session, census, len(dataset))


def _differs_between_ranks(session: Session, census: Census, size: int) -> bool:
    def link(rank: int) -> Any:
        return session.folder / f"head-{census.dataset}-{rank}"

    if not link(session.rank).is_symlink():
        link(session.rank).symlink_to(digest(repr((size, census.samples[:HEAD])).encode()))
    links = [link(rank) for rank in range(session.world_size)]
    deadline = time.monotonic() + WAIT_SECONDS
    while not all(entry.is_symlink() for entry in links) and time.monotonic() < deadline:
        time.sleep(0.01)
    return len({os.readlink(entry) for entry in links if entry.is_symlink()}) > 1


def without_reading(dataset: Any, read: Read) -> tuple[np.ndarray, str] | None:
    """The names and their base, if the dataset's structure gives them."""
    if (names := _of_tensors(dataset)) is not None:
        return names, ""
    if not isinstance(dataset, Subset) or type(dataset).__getitem__ is not Subset.__getitem__:
        return None
    indices = np.asarray(dataset.indices, np.int64)
    if inner := without_reading(dataset.dataset, read):
        return inner[0][indices], inner[1]
    base = dataset.dataset
    head = [read(base, index) for index in range(min(HEAD, len(base)))]
    return indices.astype(np.uint64), digest(repr((len(base), head)).encode())


def _of_tensors(dataset: Any) -> np.ndarray | None:
    if type(dataset) is torch.Tensor:
        return row_digests(to_array(dataset))
    if type(dataset) is np.ndarray and dataset.dtype != object:
        return row_digests(dataset)
    if type(dataset) is TensorDataset:
        return joined_rows(row_digests(to_array(tensor)) for tensor in dataset.tensors)
    parts = [_of_tensors(part) for part in dataset.datasets] if type(dataset) is ConcatDataset else [None]
    return None if any(part is None for part in parts) else np.concatenate([part for part in parts if part is not None])


def by_reading(samples: Iterable[tuple[str, ...]], seconds: float) -> np.ndarray | None:
    """None if the time ran out."""
    deadline = time.monotonic() + seconds
    names = []
    for fields in samples:
        names.append(Census.name_of(fields))
        if time.monotonic() > deadline:
            return None
    return np.array(names, np.uint64)
