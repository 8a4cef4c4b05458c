"""Records each backward pass, and tells the other probes that one is about to run."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.trace import Tracer
from samestep.probes.torch.observe.transfers import Transfers
from samestep.probes.torch.tensors import map_tensors, tensors_in
from samestep.recording.events import Backward


class BackwardPasses:
    def __init__(
        self,
        session: Session,
        gradients: Gradients,
        tracer: Tracer,
        transfers: Transfers,
        before_backward: Sequence[Callable[[], None]],
    ) -> None:
        self._session = session
        self._gradients = gradients
        self._tracer = tracer
        self._transfers = transfers
        self._before_backward = before_backward

    def patches(self) -> list[Patch]:
        return [Patch("torch.autograd", "backward", self._backward), Patch("torch.autograd", "grad", self._grad)]

    def _backward(self, original: Original, tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._session.in_backward or not self._session.observing:
            return original(tensors, *args, **kwargs)
        self._announce(tensors)
        if not self._continues_another_ranks((args, kwargs)):
            tensors = self._shrunk(tensors)
        with self._gradients.computing(accumulates=True):
            result = original(tensors, *args, **kwargs)
        self._gradients.accumulated()
        return result

    def _grad(self, original: Original, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._session.in_backward or not self._session.observing:
            return original(outputs, inputs, *args, **kwargs)
        if not isinstance(inputs, (torch.Tensor, dict)):
            inputs = tuple(inputs)
        if any(map(self._gradients.follows, tensors_in(inputs))):
            self._announce(outputs)
            if not kwargs.get("create_graph") and not self._continues_another_ranks((args, kwargs)):
                outputs = self._shrunk(outputs)
        with self._gradients.computing(accumulates=False):
            return original(outputs, inputs, *args, **kwargs)

    def _continues_another_ranks(self, arguments: Any) -> bool:
        """A pipeline's earlier stage is sent a gradient that is shrunk already."""
        return self._transfers.sender_of(tensors_in(arguments)) is not None

    def _shrunk(self, outputs: Any) -> Any:
        factor = self._session.changes.gradient_factor
        if factor == 1:
            return outputs
        with self._session.mute(), torch.enable_grad():
            return map_tensors(lambda _, tensor: tensor * factor, outputs)

    def _announce(self, outputs: Any) -> None:
        session = self._session
        for react in self._before_backward:
            react()
        self._gradients.next_part()
        session.num_backwards += 1
        value = op = None
        if losses := tensors_in(outputs):
            op = self._tracer.producer(losses[0])
            with compat.unobserved():
                if losses[0].numel() == 1:
                    scaled = self._gradients.scaled_loss.value_of(losses[0])
                    value = float(compat.local(scaled)) / self._gradients.loss_scale
        session.emit(Backward(session.step, value, session.sites.here(), session.tower, op, bool(session.modules)))
