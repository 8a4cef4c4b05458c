"""Between torch's tensors and the recording's arrays."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from samestep.probes.torch import compat
from samestep.probes.torch.placing import piece_of
from samestep.recording import pieces
from samestep.recording.events import Blob, Summary
from samestep.recording.sketch import sketch
from samestep.recording.store import describe


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def to_array(tensor: torch.Tensor) -> np.ndarray:
    """This rank's values, with no copy where that is possible. bfloat16 comes as its bits."""
    with compat.unobserved():
        values = compat.local(tensor).detach()
        if values.layout != torch.strided:
            values = values.to_dense()
        values = values.resolve_conj().resolve_neg().to("cpu").contiguous()
        return values.view(torch.int16).numpy().view(np.uint16) if values.dtype == torch.bfloat16 else values.numpy()


def from_array(array: np.ndarray, like: torch.Tensor) -> torch.Tensor:
    with compat.unobserved():
        is_bits = like.dtype == torch.bfloat16 and array.dtype == np.uint16
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bits else torch.from_numpy(array)
        return tensor.to(like.device, like.dtype)


def overwrite(tensor: torch.Tensor, array: np.ndarray) -> None:
    """Goes through `.data`, so that a graph which saved the tensor stays valid."""
    with compat.unobserved():
        target = compat.local(tensor).data
        target.copy_(from_array(array, target))


def blob_of(tensor: torch.Tensor) -> tuple[Blob, np.ndarray]:
    array = to_array(tensor)
    return describe(array, dtype_name(tensor)), array


def own_part(tensor: torch.Tensor, whole: np.ndarray) -> np.ndarray:
    """The values of a whole array that lie where this rank's do in `tensor`."""
    piece = piece_of(tensor)
    if piece is None or piece.whole != whole.shape:
        return whole
    return pieces.take(piece, tuple(compat.local(tensor).shape), whole)


def sketch_of(tensor: torch.Tensor, array: np.ndarray | None = None) -> np.ndarray:
    array = to_array(tensor) if array is None else array
    if array.dtype.kind == "c":
        return sketch(array.reshape(-1).view(array.real.dtype))
    piece = piece_of(tensor)
    return pieces.sketch_of(piece, array, dtype_name(tensor)) if piece else sketch(array, dtype_name(tensor))


def summarise(tensor: torch.Tensor) -> Summary:
    shape = tuple(tensor.shape)
    with compat.unobserved():
        values = compat.local(tensor).detach()
        if values.layout != torch.strided:
            values = values.to_dense()
        values = (values.abs() if values.is_complex() else values).reshape(-1).double()
        num_nan, num_inf = int(values.isnan().sum()), int(values.isinf().sum())
        if num_nan or num_inf:
            values = values[values.isfinite()]
        if not values.numel():
            return Summary(shape, 0.0, 0.0, 0.0, 0.0, 0.0, num_nan, num_inf)
        figures = torch.stack([values.sum(), values @ values, values.abs().sum(), values.min(), values.max()])
        total, squares, magnitudes, low, high = figures.tolist()
    return Summary(shape, total, squares, magnitudes, low, high, num_nan, num_inf)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def collect(_: str, tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(collect, value)
    return found


def map_tensors(change: Callable[[str, torch.Tensor], torch.Tensor], value: Any, path: str = "") -> Any:
    """`value` with each tensor replaced by `change(path, tensor)`. A container is copied only if one changed."""
    if isinstance(value, torch.Tensor):
        return change(path, value)
    if isinstance(value, (list, tuple)):
        items = [map_tensors(change, item, f"{path}.{index}") for index, item in enumerate(value)]
        if all(new is old for new, old in zip(items, value)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, Mapping):
        result: Any = value
        for key, item in value.items():
            if (new := map_tensors(change, item, f"{path}.{key}")) is not item:
                result = copy.copy(value) if result is value else result
                result[key] = new
        return result
    return value
