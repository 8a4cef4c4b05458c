"""Metrics over a whole dataset, with each sample counted once."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samestep.towers import collectives
from samestep.towers.forward import Forward, Function, add_pair, sum_and_count

UNNAMED = ""

Pairs = dict[tuple[str, int], list[float]]  # a sum and its count, by the metric's name and the tower


@torch.no_grad()
def evaluate(forward: Forward, metric: Function, loader: Iterable[Any], seed: int) -> Any:
    with _in_eval_mode(forward.model):
        local_totals = _local_totals(forward, metric, loader, seed)
    pairs_by_name: dict[str, list[list[float]]] = defaultdict(list)
    for totals in _from_every_rank(local_totals):
        for (name, _), pair in totals.items():
            pairs_by_name[name].append(pair)
    if not pairs_by_name:
        raise ValueError("the loader gave no samples to evaluate")
    means = {name: _mean(pairs) for name, pairs in pairs_by_name.items()}
    return means.get(UNNAMED, means)


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Each module gets its own mode back, since the script may have frozen some."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _local_totals(forward: Forward, metric: Function, loader: Iterable[Any], seed: int) -> Pairs:
    totals: dict[tuple[str, int], torch.Tensor] = defaultdict(
        lambda: torch.zeros(2, dtype=torch.float64, device=forward.device)
    )
    for number, batch in enumerate(loader):
        for tower in forward.placement.own:
            with closing(forward.tower(metric, batch, tower, (seed, "evaluate", number))) as pieces:
                for piece in pieces:
                    if not piece.counts:
                        continue
                    named = piece.result if isinstance(piece.result, dict) else {UNNAMED: piece.result}
                    for name, pair in named.items():
                        add_pair(totals[name, tower], *sum_and_count(pair, "metric"))
    return {key: total.tolist() for key, total in totals.items()}


def _from_every_rank(local_totals: Pairs) -> list[Pairs]:
    by_rank = [local_totals] * collectives.world_size()
    if len(by_rank) > 1:
        dist.all_gather_object(by_rank, local_totals)
    return by_rank


def _mean(pairs: list[list[float]]) -> float:
    total, count = map(math.fsum, zip(*pairs))
    return total / count if count else math.nan
