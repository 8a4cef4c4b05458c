"""Holds what went into the step that is under way. Only the generators and small buffers are copied."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.probes.patch import Original, Patch
from samestep.probes.torch import compat, step_state
from samestep.watching.torch.names import BufferPlace

MAX_PASSES = 256  # in one step, which bounds the memory of a job that never steps
MAX_ARGUMENT_BYTES = 64 << 20  # of the earlier passes of a step. They are on the GPU, where the script would free them
MAX_BUFFER_BYTES = 16 << 20
READ_AHEAD = 3  # batches that a script may have fetched beyond its step's own
FIRST_PASSES = 16  # that a step is taken to have, until one has ended


class Fetched(NamedTuple):
    batch: Any
    indices: Any  # into the dataset


@dataclass
class Entry:
    """The start of one forward pass."""

    model: str
    tensors: dict[str, torch.Tensor]
    generators: dict[str, Any]
    versions: dict[str, int]

    def as_saved(self) -> dict[str, Any]:
        """Without tensors that have been written to since, as a buffer that every pass is copied into."""
        intact = {
            path: tensor for path, tensor in self.tensors.items() if compat.version(tensor) == self.versions[path]
        }
        return {"model": self.model, "tensors": intact, "generators": self.generators}


@dataclass
class Inputs:
    entries: list[Entry] = field(default_factory=list)
    losses: list[torch.Tensor] = field(default_factory=list)
    buffers: dict[BufferPlace, torch.Tensor] = field(default_factory=dict)  # as the step found them


class CurrentStep:
    def __init__(self, guarded: Callable[..., Any]) -> None:
        self.inputs = Inputs()
        self.batches: dict[str, deque[Fetched | None]] = {}  # the latest of each dataset
        self._num_fetched_at_first: Counter[str] = Counter()
        self._num_passes = FIRST_PASSES  # of the last step
        self._guarded = guarded
        self._indices: weakref.WeakKeyDictionary[Any, tuple[str, deque[Any]]] = weakref.WeakKeyDictionary()
        self._is_first = True
        self._buffer_places: dict[BufferPlace, None] = {}
        self._has_entered = False
        self._has_wrapper = False
        self._hook: Any = None

    def patches(self) -> list[Patch]:
        module, kind = compat.LOADER_ITERATOR
        return [
            Patch(module, f"{kind}.__next__", self._next),
            Patch(module, f"{kind}._next_index", self._next_index, optional=True),
            Patch(module, f"{kind}._reset", self._reset, optional=True),
            Patch("torch", "compile", self._compile),
        ]

    def _reset(self, original: Original, iterator: Any, *args: Any, **kwargs: Any) -> Any:
        self._indices.pop(iterator, None)
        return original(iterator, *args, **kwargs)

    def _next_index(self, original: Original, iterator: Any) -> Any:
        indices = original(iterator)
        self._guarded(lambda: self._pending(iterator)[1].append(indices))
        return indices

    def _next(self, original: Original, iterator: Any) -> Any:
        try:
            batch = original(iterator)
        except StopIteration:
            self._guarded(self._fetched, iterator, None)
            raise
        self._guarded(self._fetched, iterator, batch)
        return batch

    def _pending(self, iterator: Any) -> tuple[str, deque[Any]]:
        """Its dataset's key, and the indices that its workers have been given."""
        if iterator not in self._indices:
            self._indices[iterator] = step_state.dataset_key(compat.dataset_of(iterator)), deque(maxlen=1 << 16)
        return self._indices[iterator]

    def _fetched(self, iterator: Any, batch: Any) -> None:
        key, pending = self._pending(iterator)
        indices = pending.popleft() if pending else None
        if self._is_first:
            self._num_fetched_at_first[key] += 1
        if key in self._num_fetched_at_first:
            known = indices if compat.keeps_order(iterator) else None
            self.batches.setdefault(key, deque()).append(None if batch is None else Fetched(batch, known))
            self._trim(key)

    def _trim(self, key: str) -> None:
        wanted = max(self._num_passes, len(self.inputs.losses)) + READ_AHEAD
        while len(self.batches[key]) > min(wanted, self._num_fetched_at_first[key]):
            self.batches[key].popleft()

    def batches_as_saved(self) -> dict[str, list[Any]]:
        """A replay fetches as many as the first step did, and as far ahead. Its last ones are to be these."""
        return {
            key: [None] * (self._num_fetched_at_first[key] - len(own)) + [entry and tuple(entry) for entry in own]
            for key, own in self.batches.items()
        }

    def _compile(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._disarm()
        return original(*args, **kwargs)

    def enter_wrapper(self, wrapper: nn.Module, args: Any, kwargs: Any) -> None:
        self._has_wrapper = True
        self._enter(wrapper, (args, kwargs))

    def _enter(self, model: nn.Module, arguments: Any) -> None:
        self._disarm()
        inputs = self.inputs
        if self._has_entered or len(inputs.entries) >= MAX_PASSES:
            return
        self._has_entered = True
        if not inputs.entries:
            inputs.buffers = {place: buffer.clone() for place, buffer in _small_buffers(self._buffer_places)}
        elif (
            sum(step_state.size_of(t) for entry in inputs.entries for t in entry.tensors.values()) > MAX_ARGUMENT_BYTES
        ):
            inputs.entries[-1].tensors = {}
        tensors = step_state.argument_tensors(arguments)
        versions = {path: compat.version(tensor) for path, tensor in tensors.items()}
        inputs.entries.append(Entry(step_state.model_class(model), tensors, step_state.generators(), versions))

    def backward_begins(self, loss: torch.Tensor) -> None:
        self._disarm()
        if loss.numel() == 1 and len(self.inputs.losses) < MAX_PASSES:
            self.inputs.losses.append(compat.local(loss).detach().clone())

    def backward_ends(self) -> None:
        """With no wrapper to show the next forward pass, a hook on all modules waits for it, and then goes."""
        self._has_entered = False
        if not (self._has_wrapper or self._hook or compat.has_compiled()):
            self._hook = nn.modules.module.register_module_forward_pre_hook(self._module_called)

    def _module_called(self, module: nn.Module, args: Any) -> None:
        if not compat.is_compiling() and step_state.is_trained_call(module):
            self._guarded(self._enter, module, (args, {}))
            self._disarm()

    def _disarm(self) -> None:
        if hook := self._hook:
            self._hook = None
            hook.remove()

    def forget_last_pass(self) -> None:
        del self.inputs.losses[-1:]
        del self.inputs.entries[len(self.inputs.losses) :]

    def next_step(self, buffer_places: Iterable[BufferPlace] = ()) -> None:
        self._num_passes = len(self.inputs.losses) or self._num_passes  # a second optimizer may have no pass
        self.inputs = Inputs()
        if self._is_first:
            self._is_first = False
            for key in self.batches:
                self._trim(key)
        if new := list(buffer_places):
            self._buffer_places = {place: None for place in [*self._buffer_places, *new] if place.module() is not None}


def _small_buffers(places: Iterable[BufferPlace]) -> Iterable[tuple[BufferPlace, torch.Tensor]]:
    room = MAX_BUFFER_BYTES
    for place in places:
        buffer = place.buffer()
        if buffer is not None and step_state.is_data(buffer) and step_state.size_of(buffer) <= room:
            room -= step_state.size_of(buffer)
            yield place, buffer
