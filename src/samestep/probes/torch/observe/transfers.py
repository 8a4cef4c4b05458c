"""Records sends and receives, and follows what was received as far as a model."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from samestep.probes.session import Session
from samestep.probes.torch import c10d, compat
from samestep.probes.torch.tensors import dtype_name, tensors_in
from samestep.recording.events import Activation, Awaits, Transfer


class Transfers:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._numbers: Counter[tuple[str, int | None, bool]] = Counter()
        self._unfinished: dict[int, tuple[Any, int]] = {}  # by the id of a handle: it, and its Transfer's index
        self.senders: dict[Any, int] = {}  # by storage
        session.at_step_end += [self.senders.clear, self._unfinished.clear]
        c10d.around_waiting(self._wait)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """Unlike a collective it is not waited for here, since two ranks may each post a send first."""
        session, arguments = self._session, compat.op_arguments(op, args, kwargs)
        group, members = c10d.describe_group(arguments["process_group"])
        sends, tensors = "dst" in arguments, tensors_in(args[0])
        place = arguments.get("dst", arguments.get("src"))
        peer = None if place is None else members[place]
        index, number = self._numbers.total(), self._numbers[group, peer, sends]
        self._numbers[group, peer, sends] += 1
        size, dtype = sum(tensor.numel() for tensor in tensors), dtype_name(tensors[0])
        site, in_forward = session.sites.here(), bool(session.modules)
        session.emit(Transfer(session.step, group, peer, sends, number, size, dtype, site, in_forward))
        if peer is not None and not sends and not in_forward:
            self.senders.update(dict.fromkeys(map(compat.storage_key, tensors), peer))
        result = call()
        if (work := c10d.work_of(result)) is not None:
            self._unfinished[id(work)] = work, index
        return result

    def _wait(self, work: Any, wait: Callable[[], Any]) -> Any:
        if id(work) not in self._unfinished:
            return wait()
        session = self._session
        session.emit(Awaits(session.step, self._unfinished.pop(id(work))[1], session.sites.here()))
        session.in_collective = True
        result = wait()
        session.in_collective = False
        session.emit(Awaits(session.step, None))
        return result

    def follow(self, operands: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """For an op outside a model."""
        if (sender := self.sender_of(operands)) is not None:
            self.senders.update(dict.fromkeys(map(compat.storage_key, outputs), sender))

    def forget(self, weights: Iterable[torch.Tensor]) -> None:
        """A script may send its weights around, and those are no activations."""
        for weight in weights if self.senders else ():
            self.senders.pop(compat.storage_key(weight), None)

    def note_activation(self, tensors: list[torch.Tensor]) -> bool:
        """For tensors that a model is given or uses. Says whether another rank sent one, and awaits its gradient."""
        session = self._session
        sender = self.sender_of([tensor for tensor in tensors if tensor.requires_grad]) if self.senders else None
        if sender is not None and not session.count(Activation, sender):
            session.emit(Activation(session.step, sender, session.sites.here()))
        return sender is not None

    def sender_of(self, tensors: list[torch.Tensor]) -> int | None:
        keys = map(compat.storage_key, tensors) if self.senders else ()
        return next((self.senders[key] for key in keys if key in self.senders), None)
