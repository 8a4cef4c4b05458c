"""Attention on DTensors, for virtual GPUs: torch knows how to shard it only with CUDA's kernels."""

import sys
from typing import Any

import torch

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session

SEQUENCE = 2  # the axis of the positions
CONTEXT_MODULES = (
    "torch.distributed.tensor.experimental._context_parallel._attention",
    "torch.distributed.tensor.experimental._attention",
)


def dtensor_attention(session: Session) -> list[Patch]:
    def attend(original: Original, *args: Any, **kwargs: Any) -> torch.Tensor:
        query = args[0] if args else kwargs["query"]
        if not hasattr(query, "placements"):
            return original(*args, **kwargs)
        given = {**dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)), **kwargs}
        three = [given.pop(name) for name in ("query", "key", "value")]
        if hasattr(given.get("attn_mask"), "placements"):
            given["attn_mask"] = given["attn_mask"].to_local()
        if any(entry.is_shard(SEQUENCE) for entry in query.placements):
            session.note("altered", "attention on gathered keys and values stood in for torch's ring attention")
            output = _over_all_positions(original, three, given)
        else:
            alike = (tensor.redistribute(placements=query.placements) for tensor in three)
            output = original(*(tensor.to_local() for tensor in alike), **given)
        return type(query).from_local(output, query.device_mesh, query.placements, run_check=False)

    return [Patch("torch.nn.functional", "scaled_dot_product_attention", attend)]


def _over_all_positions(original: Original, three: list[Any], options: dict[str, Any]) -> torch.Tensor:
    """This rank's queries, against everybody's keys. Each rank's gradient of those is one term of a sum."""
    query, mesh = three[0], three[0].device_mesh
    summed = [sys.modules["torch.distributed.tensor"].Partial()]
    keys, values = (tensor.full_tensor(grad_placements=summed) for tensor in three[1:])
    if options.pop("is_causal", False):
        positions = _positions(keys.shape[SEQUENCE], mesh.size())
        options["attn_mask"] = positions.chunk(mesh.size())[mesh.get_local_rank()][:, None] >= positions
    return original(query.to_local(), keys, values, **options)


def _positions(length: int, num_ranks: int) -> torch.Tensor:
    """In the order that the ranks hold them. To even out the work, each has a stretch from either end."""
    module = next(sys.modules[name] for name in CONTEXT_MODULES if hasattr(sys.modules.get(name), "_cp_options"))
    if not module._cp_options.enable_load_balance:
        return torch.arange(length)
    stretches = torch.arange(length).chunk(2 * num_ranks)
    return torch.cat([stretches[index] for rank in range(num_ranks) for index in (rank, -1 - rank)])
