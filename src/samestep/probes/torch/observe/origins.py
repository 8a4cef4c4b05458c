"""Follows random draws while the script sets up, to tell a random start from weights that were loaded."""

from typing import Any

import numpy as np
import torch

from samestep.probes.session import Session
from samestep.probes.sites import caller
from samestep.probes.torch import compat
from samestep.recording.events import Origin

FILLS = {"fill_", "zero_"}
WRAPPERS = ("torch.distributed.utils", "torch.nn.parallel")  # they broadcast the weights, and copy them back


class Origins:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._random: dict[Any, Origin] = {}  # by storage
        session.at_step_end.append(self._random.clear)

    def follow(self, name: str, is_random: bool, operands: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """For an op outside any forward pass."""
        if self._session.step > 1 or self._session.num_backwards or not (is_random or self._random):
            return
        origin = "drawn" if is_random else self._passed_on(name, operands)
        for key in map(compat.storage_key, outputs):
            if origin:
                self._random[key] = origin
            else:
                self._random.pop(key, None)

    def _passed_on(self, name: str, operands: list[torch.Tensor]) -> Origin | None:
        found = [self._random.get(compat.storage_key(tensor)) for tensor in operands]
        if name.endswith("_like") or name.startswith("new_"):
            return None
        if name == "copy_" and caller().f_globals.get("__name__", "").startswith(WRAPPERS):
            return found[0]
        if (name in FILLS or name == "copy_") and compat.fills_its_storage(operands[0]):
            source = found[1] if name == "copy_" else None
            return "copied" if source and found[0] else source
        if name == "copy_" and not found[1] and operands[0].numel() > 1:
            return None  # part of it was loaded, as the old rows of a grown embedding are
        return next(filter(None, found), None)

    def of(self, tensor: torch.Tensor, array: np.ndarray) -> Origin:
        if origin := self._random.get(compat.storage_key(tensor)):
            return origin
        flat = array.reshape(-1)
        is_constant = not flat.size or (flat[0] == flat[-1] and (flat == flat[0]).all())
        return "constant" if is_constant else "loaded"
