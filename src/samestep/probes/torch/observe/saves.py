"""Records the tensors that the script writes to checkpoints."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from samestep.probes.pacing import Pacer
from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.sites import called_by
from samestep.probes.torch import compat, module_tree
from samestep.probes.torch.observe.lineage import Lineage
from samestep.probes.torch.observe.state import States
from samestep.probes.torch.placing import can_be_placed, mark_aliases, piece_of
from samestep.probes.torch.tensors import blob_of, sketch_of
from samestep.recording.events import Saved, Value

# A function that saves, its argument with the tensors, and the one with the file.
WRITERS = (
    ("torch", "save", "obj", "f"),
    ("safetensors.torch", "save_file", "tensors", "filename"),
    ("torch.distributed.checkpoint", "save", "state_dict", ""),
    ("torch.distributed.checkpoint", "async_save", "state_dict", ""),
)
WRAPPER_KEYS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_forward_module", "_fsdp_wrapped_module"}
MAX_DEPTH = 8


def on_saving(react: Callable[[Any, str], None]) -> list[Patch]:
    """`react` is given what is saved and the file's path, once the call has returned."""

    def writer(content: str, file: str) -> Callable[..., Any]:
        def save(original: Original, *args: Any, **kwargs: Any) -> Any:
            is_a_part = called_by("torch")  # of a checkpoint that we see whole, or of a tensor that is pickled
            result = original(*args, **kwargs)
            if not is_a_part:
                given = bind(original, args, kwargs).arguments
                target = (
                    getattr(given.get(file), "name", None) if hasattr(given.get(file), "write") else given.get(file)
                )
                react(given[content], os.path.abspath(target) if isinstance(target, (str, os.PathLike)) else "")
            return result

        return save

    return [Patch(module, name, writer(content, file), optional=True) for module, name, content, file in WRITERS]


def describe(content: Any) -> dict[str, tuple[Value, torch.Tensor]]:
    found = {}
    with compat.unobserved():
        named = list(_tensors(content, ()))
        mark_aliases(tensor for _, tensor in named)
        for key, tensor in named:
            if tensor.is_floating_point() and compat.has_values(tensor) and can_be_placed(tensor):
                blob, array = blob_of(tensor)
                found[key] = Value(blob, sketch_of(tensor, array), "buffer", piece=piece_of(tensor)), tensor
    return found


class Saves:
    def __init__(
        self, session: Session, pacer: Pacer, lineage: Lineage, states: States, end_update: Callable[[], None]
    ) -> None:
        self._session = session
        self._pacer = pacer
        self._lineage = lineage
        self._states = states
        self._end_update = end_update

    def patches(self) -> list[Patch]:
        return on_saving(self._saved)

    def _saved(self, content: Any, path: str) -> None:
        session = self._session
        self._end_update()
        if session.observing and session.step > 1 and (found := describe(content)):
            values = {
                key: replace(value, written_at=self._states.written_at(held)) for key, (value, held) in found.items()
            }
            accumulated = tuple(key for key, (_, tensor) in found.items() if self._lineage.is_accumulated(tensor))
            session.emit(Saved(session.step, session.sites.here(), path, values, accumulated))
            self._pacer.saw(Saved)


def _tensors(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    """Keys are spelled as they would be with no wrapper around the model."""
    if isinstance(value, torch.Tensor):
        parts = (part for key in path for part in key.split("."))
        if not value.is_nested:
            yield ".".join(part for part in parts if part not in WRAPPER_KEYS), value
    elif len(path) < MAX_DEPTH:
        for key, item in _items(value):
            yield from _tensors(item, (*path, str(key)))


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, torch.nn.Module):
        modules = module_tree.walk(module_tree.unwrapped(value))
        own = ((path, {**compat.own_parameters(module), **compat.own_buffers(module)}) for path, module in modules)
        return [(f"{path}.{name}".lstrip("."), tensor) for path, held in own for name, tensor in held.items()]
    if isinstance(value, Mapping):
        # The comparison of updates answers for an optimizer's state, which ranks may rightly share out.
        return [] if "param_groups" in value and "state" in value else list(value.items())
    return list(enumerate(value)) if isinstance(value, (list, tuple)) else []
