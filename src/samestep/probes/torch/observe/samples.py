"""Digests and pickles of the user's samples."""

import io
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from samestep.probes.chance import Generators
from samestep.probes.torch import compat
from samestep.probes.torch.batches import batch_tensors
from samestep.probes.torch.observe import noise
from samestep.probes.torch.tensors import to_array
from samestep.recording.events import Stage
from samestep.recording.store import digest, sample_digest

_first_of_kind: dict[str, torch.device] = {}


class _CompactPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A row of a dataset's tensor is a view, which would take the whole dataset with it.
        if type(value) is torch.Tensor and value.layout == torch.strided and not value.requires_grad:
            return _rebuild, (to_array(value), value.dtype, value.device)
        return NotImplemented


def _rebuild(array: np.ndarray, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Each rank may hold its samples on its own GPU. A replay takes all to the first that it meets: its own."""
    words = array.view(np.int16) if dtype == torch.bfloat16 else array
    with compat.unobserved():
        return torch.from_numpy(words.copy()).view(dtype).to(_first_of_kind.setdefault(device.type, device))


def freeze(value: Any) -> bytes | None:
    buffer = io.BytesIO()
    try:
        _CompactPickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None
    return buffer.getvalue()


def field_digests(sample: Any) -> tuple[str, ...]:
    """One digest for each field of a sample: its features, its label and so on."""
    if isinstance(sample, Mapping):
        sample = list(sample.values())
    many = isinstance(sample, (list, tuple)) and (len(sample) <= 4 or not np.isscalar(sample[0]))
    fields = sample if many else [sample]
    return tuple("#" * _is_integer(part) + digest(b"".join(_content(part)))[:16] for part in fields)


def _is_integer(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_floating_point()
    return isinstance(value, (int, np.integer))


def _content(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        value = to_array(value)
    if isinstance(value, np.ndarray) and value.dtype != object:
        yield f"{value.shape}{digest(value)}".encode()
    elif isinstance(value, Mapping):
        yield from _content(list(value.values()))
    elif isinstance(value, (list, tuple)) and value and not np.isscalar(value[0]):
        for item in value:
            yield from _content(item)
    else:
        yield freeze(value) or str(id(value)).encode()


@dataclass
class CapturedBatch:
    """A collated batch with a copy of the samples that it came from, on its way from a loader's worker."""

    batch: Any
    digests: tuple[str, ...]
    pickled: bytes | None
    drawn_from: dict[Stage, dict[str, str]] = field(default_factory=dict)

    def pin_memory(self) -> "CapturedBatch":
        self.batch = compat.pin_memory(self.batch)
        return self


@dataclass
class Capture:
    """Stands in for a loader's collate_fn. It copies the samples first, since collating may change them."""

    collate: Any
    batched: bool

    def __call__(self, samples: Any) -> CapturedBatch:
        by_dataset = noise.drawn_by_dataset()
        listed = samples if self.batched and isinstance(samples, list) else [samples]
        digests = tuple(sample_digest(field_digests(sample)) for sample in listed)
        pickled = freeze(samples) if listed is samples else None
        before = noise.states_of(self.collate)
        batch = self.collate(samples)
        by_collate = noise.advanced(before, self.collate)
        if pickled is not None:
            # A collate_fn that masks or mixes at random cannot be repeated, so its result is kept too.
            pickled += freeze(batch_tensors(batch) if by_collate else None) or b""
        stages: dict[Stage, dict[str, str]] = {"dataset": by_dataset, "collate": by_collate}
        return CapturedBatch(batch, digests, pickled, {stage: drawn for stage, drawn in stages.items() if drawn})


def random_state() -> tuple[int, bytes]:
    with compat.unobserved():
        return Generators().fingerprint(), torch.get_rng_state().numpy().tobytes()


def thaw(pickled: bytes) -> tuple[list[Any], list[torch.Tensor] | None]:
    """A captured batch's samples, and its batch's tensors if they were kept."""
    stream = io.BytesIO(pickled)
    return pickle.load(stream), pickle.load(stream)
