"""Which generators a loader draws from, and whether that puts noise on each sample or only picks and orders them."""

import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from samestep.probes.patch import Original, Patch
from samestep.probes.torch import compat
from samestep.probes.torch.batches import batch_tensors
from samestep.probes.torch.tensors import to_array
from samestep.recording.events import TORCH_GENERATOR
from samestep.recording.store import digest, row_digests

GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator, compat.GENERATOR)
MAX_DEPTH = 3  # a dataset holds a transform, which holds a list of more
MAX_MEMBERS = 32  # more are the data itself
NUM_COPIES = 22  # even, as mixing in pairs needs, and no other axis of a batch is likely to be this long
States = dict[str, str]
_thread = threading.local()


def _state(generator: Any) -> str:
    if isinstance(generator, compat.GENERATOR):
        with compat.unobserved():
            return digest(generator.get_state().numpy())
    if isinstance(generator, np.random.Generator):
        return digest(repr(generator.bit_generator.state).encode())
    if generator is np.random or isinstance(generator, np.random.RandomState):
        _, keys, position, *_ = generator.get_state()
        return digest(np.asarray(keys)) + str(position)
    return "" if isinstance(generator, random.SystemRandom) else str(hash(generator.getstate()[1]))


def _held(owner: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(owner, GENERATOR_TYPES):
        yield path, owner
    elif depth < MAX_DEPTH and not isinstance(owner, (torch.Tensor, type)):
        members = owner if isinstance(owner, (list, tuple)) else getattr(owner, "__dict__", {}).values()
        if len(members) <= MAX_MEMBERS:
            for index, member in enumerate(list(members)):
                yield from _held(member, f"{path}.{index}", depth + 1)


def states_of(owner: Any) -> States:
    """Those of the global generators, and of any that an object holds."""
    generators = {"Python": random, "NumPy": np.random, TORCH_GENERATOR: torch.default_generator}
    return {name: _state(generator) for name, generator in [*generators.items(), *_held(owner, "its own")]}


def advanced(before: States, owner: Any) -> States:
    return {name: before[name] for name, now in states_of(owner).items() if before.get(name, now) != now}


def patches() -> list[Patch]:
    """A fetcher reads a batch's samples and then collates them, in a worker or in the rank itself."""

    def fetch(original: Original, fetcher: Any, *args: Any) -> Any:
        _thread.reading = states_of(fetcher.dataset), fetcher.dataset
        return original(fetcher, *args)

    return [Patch(*compat.MAP_FETCH, fetch, serves="the noise that a dataset adds to its samples")]


def drawn_by_dataset() -> States:
    """For the batch that this thread is about to collate."""
    reading, _thread.reading = getattr(_thread, "reading", None), None
    return advanced(*reading) if reading else {}


def collates_noise(collate: Callable[[list[Any]], Any], copy_sample: Callable[[], Any]) -> bool:
    """Copies of one sample stay alike if they are only shuffled, mixed, or all resized in one way."""
    batch = collate([copy_sample() for _ in range(NUM_COPIES)])
    tensors = [tensor for tensor in batch_tensors(batch) if tensor.dim() > 1 and len(tensor) == NUM_COPIES]
    return any(_rows_differ(to_array(tensor)) for tensor in tensors)


def _rows_differ(array: np.ndarray) -> bool:
    if array.dtype.kind == "f":  # mixing a sample with itself changes its last digits
        return not np.allclose(array, array[:1], rtol=1e-4, atol=1e-6, equal_nan=True)
    return len(set(row_digests(array).tolist())) > 1
