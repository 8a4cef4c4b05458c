"""Cutting a batch into shares, whatever containers it comes in."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch


def share(size: int, num_shares: int, index: int) -> range:
    """One of `num_shares` consecutive runs of nearly equal length. The longer ones come first."""
    length, longer = divmod(size, num_shares)
    start = index * length + min(index, longer)
    if index < longer:
        length += 1
    return range(start, start + length)


@dataclass
class Shares:
    """What one rank holds of a global batch."""

    global_size: int
    by_tower: dict[int, Any]  # a tower with no samples is left out
    stand_in: Any = None  # one sample, for a rank that has none and must still take part in collectives


def _is_column(value: Any) -> bool:
    plain_list = isinstance(value, (list, tuple)) and bool(value) and all(isinstance(item, str) for item in value)
    return plain_list or (isinstance(value, (torch.Tensor, np.ndarray)) and value.ndim > 0)


def map_columns(change: Callable[[Any], Any], batch: Any) -> Any:
    """Applies `change` to each tensor, array and list of strings."""
    if _is_column(batch):
        return change(batch)
    if isinstance(batch, (list, tuple)):
        items = [map_columns(change, item) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    if isinstance(batch, Mapping):
        result: Any = copy.copy(batch)
        result.update({key: map_columns(change, item) for key, item in batch.items()})
        return result
    return batch


def columns(batch: Any) -> list[Any]:
    found: list[Any] = []
    map_columns(found.append, batch)
    return found


def num_rows(batch: Any) -> int:
    lengths = set(map(len, columns(batch)))
    if len(lengths) != 1:
        raise ValueError(
            "a batch can be cut only if each of its tensors has one row for each sample; "
            f"the lengths are {sorted(lengths)}"
        )
    return lengths.pop()


def rows(batch: Any, wanted: range) -> Any:
    return map_columns(lambda column: column[wanted.start : wanted.stop], batch)


def to_device(batch: Any, device: torch.device) -> Any:
    def move(column: Any) -> Any:
        return column.to(device, non_blocking=device.type == "cuda") if isinstance(column, torch.Tensor) else column

    return map_columns(move, batch)
