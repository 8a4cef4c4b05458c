"""Finds where a NaN in the loss began, from the tensors that autograd has saved anyway."""

import math
from collections.abc import Callable
from typing import Any

import torch

from samestep.probes.torch import compat
from samestep.recording import names
from samestep.watching.messages import NanOrigin


def find_nan_origin(loss: torch.Tensor, name_of: Callable[[torch.Tensor], str]) -> NanOrigin:
    """The earliest op seen with a NaN or Inf result, and the last layer with weights at or before it."""
    nodes = sorted(_upstream(loss.grad_fn), key=compat.node_number)
    saved = [tensor for node in nodes for tensor in compat.saved_tensors(node) if tensor.is_floating_point()]
    # Masks hold -inf on purpose, so only NaN and +inf count.
    first = next((tensor for tensor in saved if not (tensor < math.inf).all()), loss)
    if first.grad_fn is None:
        return NanOrigin("the weights", name_of(first)) if first.requires_grad else NanOrigin("the data", "")
    for node in sorted(_upstream(first.grad_fn), key=compat.node_number, reverse=True):
        leaves = [leaf.variable for leaf, _ in node.next_functions if hasattr(leaf, "variable")]
        if leaves:
            return NanOrigin(_plain(first.grad_fn), names.module_of(name_of(leaves[0])))
    return NanOrigin(_plain(first.grad_fn), "")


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
