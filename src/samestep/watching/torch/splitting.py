"""Tells, during a job's first step, whether its model is split otherwise than by FSDP2."""

from collections.abc import Iterable

import torch

from samestep.probes.torch import compat, flat_parameters
from samestep.probes.torch.activations import joins_slices
from samestep.watching.messages import Splitting


def sends_activations(kind: str, sent: list[torch.Tensor]) -> bool:
    if kind in ("send", "recv", "all_to_all"):
        return any(tensor.is_floating_point() and tensor.dim() > 1 for tensor in sent)
    return joins_slices(sent)


def of_weights(weights: Iterable[torch.Tensor]) -> Splitting:
    weights = list(weights)
    layouts = {tuple(weight.placements) for weight in weights if hasattr(weight, "placements")}
    # FSDP2 shards the rows, along the last axis of its mesh.
    if any(entry.is_shard() for layout in layouts for entry in layout[:-1]) or any(
        not (layout[-1].is_shard(0) or layout[-1].is_replicate()) for layout in layouts
    ):
        return "slices"
    is_flat = any(flat_parameters.fragment_of(weight) or compat.is_managed_by_zero(weight) for weight in weights)
    return "flat" if is_flat else ""


def copies_key(weight: torch.Tensor) -> object:
    """The same for pieces whose copies lie on the same ranks. None for a piece that has none."""
    if fragment := flat_parameters.fragment_of(weight):
        return fragment.num_shards if fragment.num_shards < torch.distributed.get_world_size() else None
    if not hasattr(weight, "placements"):
        return None
    mesh = weight.device_mesh
    cut = tuple(not entry.is_replicate() for entry in weight.placements)
    num_pieces = torch.Size(size for size, is_cut in zip(mesh.shape, cut) if is_cut).numel()
    return (mesh, cut) if num_pieces < torch.distributed.get_world_size() else None
