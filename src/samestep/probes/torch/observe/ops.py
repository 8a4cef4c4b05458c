"""The dispatch mode: it sees every op, forward and backward, and hands each to the probes that care."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from samestep.probes.session import Session
from samestep.probes.sites import caller
from samestep.probes.torch import compat
from samestep.probes.torch.collective_ops import TRANSFERS, kind_of, sent_tensors
from samestep.probes.torch.observe.collectives import Collectives
from samestep.probes.torch.observe.cuts import Cuts
from samestep.probes.torch.observe.draws import Draws
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.hand_updates import HandUpdates
from samestep.probes.torch.observe.lineage import Lineage
from samestep.probes.torch.observe.origins import Origins
from samestep.probes.torch.observe.races import Races
from samestep.probes.torch.observe.state import States
from samestep.probes.torch.observe.trace import Tracer
from samestep.probes.torch.observe.transfers import Transfers
from samestep.probes.torch.observe.usage import Usages
from samestep.probes.torch.tensors import tensors_in

HALF_TYPES = (torch.float16, torch.bfloat16)
SCALING = {"mul_", "div_", "clamp_", "_foreach_mul_", "_foreach_div_"}


@cache
def _classify(op: Any) -> tuple[str, str, bool, bool]:
    random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace, compat.op_name(op), random, compat.mutates(op)


class Ops(compat.DispatchMode):
    def __init__(
        self,
        session: Session,
        *,
        states: States,
        gradients: Gradients,
        draws: Draws,
        collectives: Collectives,
        lineage: Lineage,
        cuts: Cuts,
        tracer: Tracer,
        races: Races,
        origins: Origins,
        hand_updates: HandUpdates,
        transfers: Transfers,
        usages: Usages,
        on_distributed_tensors: Callable[[str, tuple[Any, ...]], Any],
    ) -> None:
        super().__init__()
        self._session = session
        self._states = states
        self._gradients = gradients
        self._draws = draws
        self._collectives = collectives
        self._lineage = lineage
        self._cuts = cuts
        self._tracer = tracer
        self._races = races
        self._origins = origins
        self._hand_updates = hand_updates
        self._transfers = transfers
        self._usages = usages
        self._on_distributed_tensors = on_distributed_tensors

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        session = self._session
        if types and (session.modules or session.in_backward) and compat.communicates(types):
            # Given NotImplemented, the tensor's own class runs it, and we see the local ops and collectives of that.
            return self._on_distributed_tensors(compat.op_name(op), args)
        if compat.is_pretending():
            return op(*args, **kwargs)
        namespace, name = _classify(op)[:2]
        if namespace == "c10d":
            return self._communicate(op, name, args, kwargs)
        if namespace == "_c10d_functional" and not types:
            result = self._collectives.run_functional(op, args, kwargs, lambda: op(*args, **kwargs))
            self._tracer.passed_on(tensors_in(args), tensors_in(result))
            return result
        return self._compute(op, args, kwargs)

    def _compute(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self._session
        namespace, name, random, mutates = _classify(op)
        if namespace == "aten":
            self._before(op, args, kwargs, random, mutates)
        elif namespace not in ("prim", "profiler") and session.modules:  # a custom kernel
            self._states.used(map(compat.address, tensors_in(args)))
        if namespace != "aten" or session.in_optimizer or not session.observing:
            return op(*args, **kwargs)

        def call() -> Any:
            result = op(*args, **kwargs)
            return self._draws.drawn(op, args, kwargs, result) if random else result

        with compat.without_function_modes():
            result = self._tracer.run(op, args, kwargs, call) if self._tracer.tracing else call()
            if not session.in_backward:
                self._after_forward(name, mutates, op.is_view, args, result)
                if session.step == 1 and not session.modules and not op.is_view:
                    self._origins.follow(name, random, tensors_in(args), tensors_in(result))
        return result

    def _before(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], random: bool, mutates: bool) -> None:
        """What matters in any step, compared or not, and inside the optimizer too."""
        if self._races.in_flight:
            self._races.used(op, args, kwargs)
        if mutates and self._hand_updates.awaiting:
            self._hand_updates.before_writing(compat.written_arguments(op, args, kwargs))
        if self._session.in_optimizer:
            self._gradients.optimizer_draws |= random
            self._gradients.optimizer_in_half |= kwargs.get("dtype") in HALF_TYPES

    def _communicate(self, op: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        probe = self._transfers if name in TRANSFERS else self._collectives
        result = probe.run(op, args, kwargs, lambda: op(*args, **kwargs))
        self._lineage.shared(tensors := tensors_in(args), is_reduced="broadcast" not in name)
        self._tracer.passed_on(sent_tensors(compat.op_arguments(op, args, kwargs)), tensors_in(args[0]))
        if self._usages.following and kind_of(name) in ("all_gather", "all_to_all"):
            self._usages.gathered(tensors)
        for tensor in tensors:
            self._states.changed(tensor)
        return result

    def _after_forward(self, name: str, mutates: bool, is_view: bool, args: tuple[Any, ...], result: Any) -> None:
        session = self._session
        if name == "_local_scalar_dense":
            self._lineage.read(args[0], result)
            if session.modules:
                self._states.used([compat.address(args[0])])
            return
        if mutates and caller().f_globals.get("__name__") != "torch.nn.parallel.distributed":  # not DDP's broadcast
            site = session.sites.here()
            for tensor in tensors_in(args[0]):
                self._states.wrote(tensor, site)
            if name in SCALING and site and not session.modules:
                self._gradients.edits[site] = None
        operands, outputs = tensors_in(args), tensors_in(result)
        if not outputs or outputs[0].is_meta:
            return
        self._note_use(name, mutates, is_view, operands, outputs)
        if outputs[0].numel() == 1:
            self._tracer.scaling(name, args)
            if not self._tracer.tracing:
                self._tracer.reduction(name, operands, outputs)
        self._follow(name, args, operands, outputs)

    def _follow(self, name: str, args: tuple[Any, ...], operands: list[Any], outputs: list[Any]) -> None:
        if self._usages.following:
            self._usages.follow(name, args, operands, outputs)
        if self._session.modules:
            self._transfers.note_activation(operands)
        else:
            self._lineage.follow(name, args, operands, outputs)
            self._transfers.follow(operands, outputs)

    def _note_use(self, name: str, mutates: bool, is_view: bool, operands: list[Any], outputs: list[Any]) -> None:
        differentiable = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in operands)
        if differentiable:
            self._states.note_precision(outputs[0])
            if self._session.plan.precision == "autocast":
                self._gradients.note_precision(outputs[0])
        leaves = {compat.address(tensor): tensor for tensor in operands if tensor.grad_fn is None}
        # Outside a model, an average is updated in place or without gradients, and data is prepared in neither way.
        prepares = not mutates and (torch.is_grad_enabled() or self._cuts.holds_data(leaves))
        if differentiable or (not is_view and (self._session.modules or prepares)):
            self._states.used(leaves, name, operands[0] if mutates and operands else None)
        self._cuts.used(name, is_view, leaves, outputs)
