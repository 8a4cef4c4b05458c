"""Notes which parts of a loader's batch a step uses, since ranks may rightly load the same one and share it out."""

from collections.abc import Iterable
from typing import Any

import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.batches import batch_tensors
from samestep.probes.torch.tensors import to_array
from samestep.recording.events import Site, Windows
from samestep.recording.store import digest

CUTS = {"slice", "select", "split", "split_with_sizes", "narrow", "chunk", "tensor_split", "unbind"}
PICKS = {"index", "index_select"}
COPIES = {"_to_copy", "clone", "cat", "constant_pad_nd", "masked_fill", *PICKS}
MAX_FOLLOWED = 512


class Cuts:
    def __init__(self, session: Session) -> None:
        self._session = session
        # By address: what keeps that address from being used again, and the line that last cut the tensor.
        self._followed: dict[int, tuple[Any, Site | None]] = {}
        self._parts: set[str] = set()
        self._shapes: set[str] = set()
        session.at_step_end += [self._parts.clear, self._shapes.clear]

    def fetched(self, batch: Any) -> None:
        with compat.unobserved():
            for tensor in batch_tensors(batch):
                if not tensor.is_nested:
                    self._follow(tensor, None)
                    self._shapes.add(str(tensor.shape))

    def _follow(self, tensor: torch.Tensor, cut_at: Site | None) -> None:
        self._followed[compat.address(tensor)] = compat.storage_key(tensor), cut_at
        if len(self._followed) > MAX_FOLLOWED:
            self._followed.pop(next(iter(self._followed)), None)

    def used(self, name: str, is_view: bool, operands: dict[int, torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """`operands` are those of an op that carry no gradient, by address."""
        if not self._session.modules and not torch.is_grad_enabled():
            return
        data = [address for address in operands if address in self._followed]
        if not data or not outputs:
            return
        cut_at = self._followed[data[0]][1]
        if name in CUTS or name in PICKS:
            cut_at = self._session.sites.here()
        if name in CUTS or name in COPIES:
            self._follow(outputs[0], cut_at)
        if not is_view:
            self._parts.update(str(operands[address].storage_offset()) for address in data)
        if name in PICKS:
            self._parts.update(digest(to_array(index)) for address, index in operands.items() if address not in data)

    def holds_data(self, addresses: Iterable[int]) -> bool:
        return any(address in self._followed for address in addresses)

    def cut_at(self, tensor: torch.Tensor) -> Site | None:
        return self._followed.get(compat.address(tensor), (None, None))[1]

    def before_backward(self) -> None:
        """What comes later is logging, which one rank may do alone."""
        session = self._session
        if self._parts and session.num_backwards == 0:
            parts, shapes = (digest(" ".join(sorted(texts)).encode()) for texts in (self._parts, self._shapes))
            session.emit(Windows(session.step, parts, shapes))
