"""Dropout on a DTensor keeps every value. Its ranks' masks fit together only through CUDA's generator."""

from typing import Any

import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat


def without_dropout(session: Session, name: str, args: tuple[Any, ...]) -> Any:
    """What an op on DTensors returns, or NotImplemented if it is no dropout."""
    if name not in ("bernoulli_", "native_dropout"):
        return NotImplemented
    session.note("altered", "dropout on DTensors kept every value, since its masks cannot be replayed")
    if name == "bernoulli_":
        compat.local(args[0]).fill_(1)
        return args[0]
    values, rate, is_training = args
    kept = 1 - rate if is_training is not False and rate < 1 else 1
    return values / kept, torch.ones_like(values, dtype=torch.bool)
