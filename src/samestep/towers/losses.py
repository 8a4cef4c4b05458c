"""CUDA sums a classification loss over an image in no fixed order, and so refuses it when the bits are fixed."""

import inspect
from typing import Any

import torch
from torch.nn import functional


class LossesByRow(torch.overrides.TorchFunctionMode):
    """Gives the loss one row for each pixel, which CUDA sums in order."""

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if function not in (functional.cross_entropy, functional.nll_loss):
            return function(*args, **(kwargs or {}))
        given = inspect.signature(function).bind(*args, **(kwargs or {})).arguments
        scores, target = given["input"], given["target"]
        by_class = scores.dim() > 2 and target.shape == scores.shape[:1] + scores.shape[2:]
        if by_class and given.get("reduction") != "none" and given.get("reduce") is not False:
            given.update(input=scores.movedim(1, -1).flatten(0, -2), target=target.flatten())
        return function(**given)
