"""Follows tensors outside the model, to tell data from what was computed about a shard."""

import math
from typing import Any

import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.recording.events import Read, Site

STATISTICS = {"mean", "std", "var", "std_mean", "var_mean", "sum", "max", "min", "amax", "amin", "median"}
COUNTING = {"arange", "eye"}
SEVERAL_STEPS = 2
MAX_READS_PER_LINE = 512  # in one step: a loop over a tensor's values would flood the recording


class Lineage:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._statistics: dict[Any, tuple[Site | None, int]] = {}
        self._counted: set[Any] = set()
        self._shared: set[Any] = set()
        self._reduced_since: dict[Any, int] = {}  # the first step whose reductions went into a tensor
        session.at_step_end += [self._statistics.clear, self._counted.clear, self._shared.clear, self._forget_freed]

    def follow(self, name: str, args: tuple[Any, ...], operands: list[torch.Tensor], outputs: list[Any]) -> None:
        is_following = self._statistics or self._counted or self._shared or self._reduced_since
        if not (is_following or name in STATISTICS or name in COUNTING):
            return
        keys = [compat.storage_key(tensor) for tensor in operands]
        results = [compat.storage_key(tensor) for tensor in outputs]
        if origin := self._statistic_behind(name, args, operands, keys):
            self._statistics.update(dict.fromkeys(results, origin))
        if self._shared.intersection(keys):
            self._shared.update(results)
        if name in COUNTING or (keys and self._counted.issuperset(keys)):
            self._counted.update(results)
        self._pass_on_reductions(keys, results)

    def _pass_on_reductions(self, keys: list[Any], results: list[Any]) -> None:
        if steps := [self._reduced_since[key] for key in keys if key in self._reduced_since]:
            self._reduced_since.update(dict.fromkeys(results, min(steps)))

    def _forget_freed(self) -> None:
        held = self._reduced_since.items()
        self._reduced_since = {key: step for key, step in held if not isinstance(key, int) and not key.expired()}

    def is_accumulated(self, tensor: torch.Tensor) -> bool:
        """Whether it has taken in what the ranks reduced over several steps, as a running mean does."""
        return self._reduced_since.get(compat.storage_key(tensor), math.inf) <= self._session.step - SEVERAL_STEPS

    def _statistic_behind(
        self, name: str, args: tuple[Any, ...], operands: list[torch.Tensor], keys: list[Any]
    ) -> tuple[Site | None, int] | None:
        """The line that reduced a batch's rows for this op, or is doing so now, and how many rows it had."""
        for key in keys:
            if key in self._statistics:
                return self._statistics[key]
        if name in STATISTICS and len(operands) == 1 and _reduces_rows(operands[0], args):
            return self._session.sites.here(), len(operands[0])
        return None

    def shared(self, tensors: list[torch.Tensor], is_reduced: bool) -> None:
        """A statistic that went through a collective is no longer the shard's."""
        for tensor in tensors:
            self._statistics.pop(compat.storage_key(tensor), None)
            self._shared.add(compat.storage_key(tensor))
            if is_reduced and not self._session.in_backward:
                self._reduced_since.setdefault(compat.storage_key(tensor), self._session.step)

    def read(self, tensor: torch.Tensor, *values: Any) -> None:
        """The script took these numbers out of a tensor."""
        session = self._session
        site = self._session.sites.here()
        if not isinstance(values[0], complex) and session.count("read", site) < MAX_READS_PER_LINE:
            session.emit(
                Read(session.step, site, tuple(map(float, values)), compat.storage_key(tensor) in self._shared)
            )

    def statistic(self, tensor: torch.Tensor) -> Site | None:
        """The line that reduced this batch's rows, if the tensor was computed from such a figure."""
        site, rows = self._statistics.get(compat.storage_key(tensor), (None, 0))
        return site if tensor.shape[:1] == (rows,) else None

    def is_counted(self, tensor: torch.Tensor) -> bool:
        """Whether it holds positions that the script counted out, and no data."""
        return compat.storage_key(tensor) in self._counted


def _reduces_rows(operand: torch.Tensor, args: tuple[Any, ...]) -> bool:
    if not operand.dim() or not operand.is_floating_point() or operand.requires_grad:
        return False
    dims = args[1] if len(args) > 1 else None
    if type(dims) is int:
        dims = [dims]
    if not isinstance(dims, (list, tuple)) or not dims:  # it reduces every axis
        return True
    return any(dim % operand.dim() == 0 for dim in dims)
