"""Follows a loader's batch on its way to the model: which pass it came from, and which parts of it are used.

Ranks may rightly load the same batch and share it out, and the batch fetched last need not be the one that trains.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from samestep.probes.pacing import Pass
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.batches import batch_tensors
from samestep.probes.torch.tensors import to_array
from samestep.recording.events import Site, Windows
from samestep.recording.store import digest

CUTS = {"slice", "select", "split", "split_with_sizes", "narrow", "chunk", "tensor_split", "unbind"}
PICKS = {"index", "index_select"}
COPIES = {"_to_copy", "clone", "cat", "constant_pad_nd", "masked_fill", *PICKS}
MAX_FOLLOWED = 2048  # bounds the memory of a long run; the oldest tensors are forgotten


class Followed(NamedTuple):
    storage: Any  # keeps the address from being used again
    source: Pass
    cut_at: Site | None


class Cuts:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._followed: dict[int, Followed] = {}  # by address
        self._taken: dict[int, Site | None] = {}  # by address: the lines that cut a tensor which no loader gave
        self._parts: set[str] = set()
        self._shapes: set[str] = set()
        session.at_step_end += [self._parts.clear, self._shapes.clear, self._taken.clear]

    def fetched(self, source: Pass, batch: Any) -> None:
        with compat.unobserved():
            for tensor in batch_tensors(batch):
                if not tensor.is_nested:
                    self._follow(tensor, source, None)
                    self._shapes.add(str(tensor.shape))

    def _follow(self, tensor: torch.Tensor, source: Pass, cut_at: Site | None) -> None:
        self._followed[compat.address(tensor)] = Followed(compat.storage_key(tensor), source, cut_at)
        if len(self._followed) > MAX_FOLLOWED:
            self._followed.pop(next(iter(self._followed)), None)

    def used(self, name: str, is_view: bool, operands: dict[int, torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """`operands` are those of an op that carry no gradient, by address."""
        data = {address: entry for address in operands if (entry := self._followed.get(address))}
        if not data:
            self._note_taking(name, operands, outputs[0])
            return
        _, source, cut_at = next(iter(data.values()))
        if name in CUTS or name in PICKS:
            cut_at = self._session.sites.here()
        if name in CUTS or name in COPIES:
            self._follow(outputs[0], source, cut_at)
        if not torch.is_grad_enabled():  # an evaluation, which one rank may make alone
            return
        if not is_view:
            self._parts.update(str(operands[address].storage_offset()) for address in data)
        if name in PICKS:
            self._parts.update(digest(to_array(index)) for address, index in operands.items() if address not in data)

    def _note_taking(self, name: str, operands: dict[int, torch.Tensor], output: torch.Tensor) -> None:
        if self._session.modules or not operands:
            return
        if name in CUTS or name in PICKS:
            self._taken[compat.address(output)] = self._session.sites.here()
        elif name in COPIES and (site := self._taken.get(next(iter(operands)))):
            self._taken[compat.address(output)] = site

    def taken_at(self, tensor: torch.Tensor) -> Site | None:
        return self._taken.get(compat.address(tensor))

    def holds_data(self, addresses: Iterable[int]) -> bool:
        return any(address in self._followed for address in addresses)

    def source_of(self, arguments: Any) -> Pass | None:
        """The pass that a model's arguments came from, if they came straight from one."""
        with compat.unobserved():
            found = (self._followed.get(compat.address(t)) for t in batch_tensors(arguments) if compat.has_values(t))
            return next((entry.source for entry in found if entry), None)

    def cut_at(self, tensor: torch.Tensor) -> Site | None:
        entry = self._followed.get(compat.address(tensor))
        return entry.cut_at if entry else None

    def before_backward(self) -> None:
        """What comes later is logging, which one rank may do alone."""
        session = self._session
        if self._parts and session.num_backwards == 0:
            parts, shapes = (digest(" ".join(sorted(texts)).encode()) for texts in (self._parts, self._shapes))
            session.emit(Windows(session.step, parts, shapes))
