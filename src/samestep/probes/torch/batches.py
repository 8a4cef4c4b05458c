"""Reaches the tensors of a batch, whatever the script keeps them in."""

import copy
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

Change = Callable[[str, torch.Tensor], torch.Tensor]
MAX_OBJECT_DEPTH = 3  # deeper than this, an object is no batch but something that leads to everything else
MAX_ATTRIBUTES = 64
NEVER_DATA = (ModuleType, torch.optim.Optimizer, DataLoader, Dataset, str, bytes)


def batch_tensors(batch: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(_: str, tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_batch(collect, batch)
    return found


def map_batch(change: Change, batch: Any) -> Any:
    """`batch` with each tensor replaced by `change(path, tensor)`. A holder is copied only if one changed."""
    return _Walk(change).visit(batch, "", 0)


class _Walk:
    def __init__(self, change: Change) -> None:
        self._change = change
        self._open: set[int] = set()  # objects may refer to what holds them

    def visit(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            return self._change(path, value)
        if value is None or isinstance(value, (int, float, *NEVER_DATA)) or id(value) in self._open:
            return value
        self._open.add(id(value))
        try:
            if isinstance(value, (list, tuple)):
                return self._sequence(value, path, depth)
            if isinstance(value, Mapping):
                return _with_items(value, self._changed(value, path, depth))
            return self._object(value, path, depth)
        finally:
            self._open.discard(id(value))

    def _changed(self, items: Mapping[Any, Any], path: str, depth: int) -> dict[Any, Any]:
        pairs = ((key, item, self.visit(item, f"{path}.{key}", depth)) for key, item in list(items.items()))
        return {key: new for key, item, new in pairs if new is not item}

    def _sequence(self, value: Any, path: str, depth: int) -> Any:
        items = [self.visit(item, f"{path}.{index}", depth) for index, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def _object(self, value: Any, path: str, depth: int) -> Any:
        attributes = _attributes(value)
        is_code = isinstance(value, (type, torch.nn.Module))
        if is_code or depth >= MAX_OBJECT_DEPTH or len(attributes) > MAX_ATTRIBUTES:
            return value
        changed = self._changed(attributes, path, depth + 1)
        if not changed:
            return value
        result = copy.copy(value)
        for name, item in changed.items():
            object.__setattr__(result, name, item)  # past a frozen dataclass's own
        return result


def _attributes(value: Any) -> dict[str, Any]:
    slots = getattr(type(value), "__slots__", ())
    named = {name: getattr(value, name) for name in slots if not name.startswith("__") and hasattr(value, name)}
    return {**named, **(vars(value) if type(value).__dictoffset__ else {})}


def _with_items(mapping: Any, changed: dict[Any, Any]) -> Any:
    if not changed:
        return mapping
    if not isinstance(getattr(type(mapping), "batch_size", None), property):
        result = copy.copy(mapping)
        for key, item in changed.items():
            result[key] = item
        return result
    # A TensorDict refuses an entry with another number of rows than its own.
    items = {**dict(mapping.items()), **changed}
    leading = {tuple(item.shape[: len(mapping.batch_size)]) for item in items.values()}
    return type(mapping)(items, batch_size=leading.pop() if len(leading) == 1 else (), device=mapping.device)
