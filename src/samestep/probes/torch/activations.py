"""Tells a collective that joins the slices of a layer from one that reduces a statistic, or gathers for a loss."""

import sys

import torch
import torch.distributed as dist

FORWARD = "torch.nn.modules.module", "_call_impl"
OWN_FUNCTION = "torch.autograd.function", "apply"


def joins_slices(sent: list[torch.Tensor]) -> bool:
    """Such a call carries gradients, and is made by a module with weights that DDP does not keep equal everywhere."""
    if not any(tensor.is_floating_point() and tensor.dim() > 1 for tensor in sent):
        return False
    carries_gradient, modules = any(tensor.requires_grad for tensor in sent), []
    frame = sys._getframe()
    while frame.f_back:
        frame = frame.f_back
        function = frame.f_globals.get("__name__"), frame.f_code.co_name
        carries_gradient |= function == OWN_FUNCTION
        if function == FORWARD:
            modules.append(frame.f_locals["self"])
    if not carries_gradient or not modules or any(map(_replicates_everything, modules)):
        return False
    return any(weight.requires_grad and weight.dim() > 1 for weight in modules[0].parameters())


def _replicates_everything(module: torch.nn.Module) -> bool:
    if not isinstance(module, torch.nn.parallel.DistributedDataParallel) or module.parameters_to_ignore:
        return False
    return module.process_group.size() == dist.get_world_size()
