"""Where the values of a tensor that a rank holds lie in the tensor that one device would hold.

A DTensor and a parameter of ZeRO stage 3 say so themselves. Any other tensor is whole, unless it has been marked.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from samestep.probes.torch import compat
from samestep.recording import pieces
from samestep.recording.events import Piece

SHARES = {"sum": lambda count: 1.0, "avg": lambda count: 1 / count}  # of each rank in a Partial tensor

_marked: WeakIdKeyDictionary = WeakIdKeyDictionary()


def mark(tensor: torch.Tensor, piece: Piece | None) -> torch.Tensor:
    if piece is not None:
        _marked[tensor] = piece
    return tensor


def mark_like(weight: torch.Tensor, tensor: Any) -> Any:
    """For a weight's gradient, or a slot of its optimizer. One of another shape is no piece of the same kind."""
    piece = _marked.get(weight)
    if piece is not None and isinstance(tensor, torch.Tensor) and tensor.shape == weight.shape:
        mark(tensor, piece)
    return tensor


def mark_aliases(tensors: Iterable[torch.Tensor]) -> None:
    """A state dict holds other tensors on its weights' memory."""

    def memory(tensor: torch.Tensor) -> tuple[int, tuple[int, ...]]:
        return compat.local(tensor).data_ptr(), tuple(compat.local(tensor).shape)

    known = {memory(weight): piece for weight, piece in _marked.items() if weight.layout == torch.strided}
    for tensor in tensors if known else ():
        if tensor.layout == torch.strided:
            mark(tensor, known.get(memory(tensor)))


def piece_of(tensor: torch.Tensor) -> Piece | None:
    """None if every rank holds all of it."""
    own = None
    if hasattr(tensor, "placements"):
        mesh = tensor.device_mesh
        own = _on_mesh(tuple(tensor.shape), tuple(tensor.placements), tuple(mesh.shape), _coordinate(mesh))
    elif compat.is_sharded_tensor(tensor):
        starts = [shard.metadata.shard_offsets for shard in tensor.local_shards()]
        own = Piece(tuple(tensor.size()), tuple(starts[0]) if starts else (0,) * len(tensor.size()))
    elif (partition := compat.zero_partition(tensor)) and partition.is_part:
        own = Piece(partition.whole, (partition.start,), flat=True)
    return own or _marked.get(tensor)


def stretch_of(weight: torch.Tensor, start: int) -> Piece:
    """For values from `start` on in a flattened weight, which may itself be a piece."""
    piece = piece_of(weight)
    if piece is None or not weight.dim():
        return Piece(tuple(weight.shape), (start,), flat=True)
    return replace(piece, within=tuple(weight.shape), offset=start)


def can_be_placed(tensor: torch.Tensor) -> bool:
    """False for a DTensor that is neither cut up nor a sum, or whose mesh this rank is not in."""
    if not hasattr(tensor, "placements"):
        return True
    is_known = all(
        entry.is_replicate() or hasattr(entry, "dim") or getattr(entry, "reduce_op", None) in SHARES
        for entry in tensor.placements
    )
    if not is_known or not _coordinate(tensor.device_mesh):
        return False
    by_axis = _positions(
        tuple(tensor.shape), tuple(tensor.placements), tuple(tensor.device_mesh.shape), _coordinate(tensor.device_mesh)
    )
    return tuple(map(len, by_axis)) == tuple(compat.local(tensor).shape)


def _coordinate(mesh: Any) -> tuple[int, ...]:
    return tuple(mesh.get_coordinate() or ())


@lru_cache(maxsize=4096)
def _on_mesh(
    whole: tuple[int, ...], placements: tuple[Any, ...], mesh_shape: tuple[int, ...], coordinate: tuple[int, ...]
) -> Piece | None:
    axes = [axis for axis in zip(placements, mesh_shape, coordinate) if axis[1] > 1 and not axis[0].is_replicate()]
    if not axes:
        return None
    placed = pieces.at_positions(whole, _positions(whole, placements, mesh_shape, coordinate))
    sums = [(entry, count, own) for entry, count, own in axes if entry.is_partial()]
    term = 0
    for _, count, own in sums:
        term = term * count + own
    share = math.prod(SHARES.get(entry.reduce_op, SHARES["sum"])(count) for entry, count, _ in sums)
    return Piece(whole, placed.start, placed.stretches, term=term, share=float(share))


@lru_cache(maxsize=4096)
def _positions(
    whole: tuple[int, ...], placements: tuple[Any, ...], mesh_shape: tuple[int, ...], coordinate: tuple[int, ...]
) -> list[np.ndarray]:
    """Along each axis. FSDP2 over tensor parallelism takes its share of each of `split_factor` sections."""
    by_axis = [np.arange(length) for length in whole]
    for entry, count, own in zip(placements, mesh_shape, coordinate):
        if hasattr(entry, "dim"):
            num_sections = int(getattr(entry, "split_factor", 1))
            sections = [_chunk(by_axis[entry.dim], num_sections, index) for index in range(num_sections)]
            by_axis[entry.dim] = np.concatenate([_chunk(section, count, own) for section in sections])
    return by_axis


def _chunk(positions: np.ndarray, count: int, index: int) -> np.ndarray:
    """As torch.chunk cuts: the last ones may be short, or empty."""
    length = -(-len(positions) // count)
    return positions[index * length : (index + 1) * length]
