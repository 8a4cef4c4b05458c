"""Finds where a NaN in the loss began, from the tensors that autograd has saved anyway."""

import math
from collections.abc import Callable
from typing import Any

import torch

from samestep.probes.torch import compat
from samestep.recording import names
from samestep.watching.messages import NanOrigin

# How autograd names what an op keeps of its own results, such as a normalisation's mean. They look like data.
SIDE_RESULTS = ("result", "logsumexp", "log_sumexp", "lse")
UNUSED = "running_"  # BatchNorm keeps its running figures, which play no part in training


def find_nan_origin(loss: torch.Tensor, name_of: Callable[[torch.Tensor], str]) -> NanOrigin:
    """The earliest op seen with a NaN or Inf result, and the last layer with weights at or before it."""
    nodes = sorted(_upstream(loss.grad_fn), key=compat.node_number)
    # Masks hold -inf on purpose, so only NaN and +inf count.
    spoilt = (
        (tensor, tensor.grad_fn or (node if name.startswith(SIDE_RESULTS) else None))
        for node in nodes
        for name, tensor in compat.saved_tensors(node).items()
        if tensor.is_floating_point() and not name.startswith(UNUSED) and not (tensor < math.inf).all()
    )
    first, maker = next(spoilt, (loss, loss.grad_fn))
    if maker is None:
        return (
            NanOrigin("the weights", name_of(first)) if first.requires_grad else NanOrigin("the data or a buffer", "")
        )
    for node in sorted(_upstream(maker), key=compat.node_number, reverse=True):
        leaves = [leaf.variable for leaf, _ in node.next_functions if hasattr(leaf, "variable")]
        if leaves:
            return NanOrigin(_plain(maker), names.module_of(name_of(leaves[0])))
    return NanOrigin(_plain(maker), "")


def _upstream(root: Any) -> set[Any]:
    found = set()
    pending = [root]
    while pending:
        node = pending.pop()
        if node is not None and node not in found and not hasattr(node, "variable"):
            found.add(node)
            pending += [parent for parent, _ in node.next_functions]
    return found


def _plain(node: Any) -> str:
    return node.name().partition("Backward")[0].lower()
