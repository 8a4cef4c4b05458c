"""What the ops of torch.distributed are, and what they send."""

from typing import Any

import torch

from samestep.probes.torch.tensors import tensors_in

TRANSFERS = ("send", "recv_", "recv_any_source_")
KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
SENT = ("tensors", "input_tensors", "input_tensor", "inputs", "input_list", "input")


def kind_of(op_name: str) -> str | None:
    return next((kind for word, kind in KINDS.items() if word in op_name), None)


def sent_tensors(arguments: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_in(next((arguments[key] for key in SENT if key in arguments), []))
