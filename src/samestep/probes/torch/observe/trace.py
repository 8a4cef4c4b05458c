"""Summarises ops: every one in a traced step, and otherwise only those that reduce a batch to a number."""

import io
from collections.abc import Callable
from typing import Any

import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.tensors import from_array, summarise, tensors_in, to_array
from samestep.recording.events import MAX_REDUCTIONS_PER_STEP, Blob, Op, Scaling, Site

MAX_STORED_SIZE = 4096
UNINITIALISED = ("empty", "new_empty", "resize")


class Tracer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = 0
        self._producers: dict[Any, int] = {}
        self._nodes: dict[int, tuple[Site | None, str]] = {}
        session.at_step_end += [self._producers.clear, self._nodes.clear]

    @property
    def tracing(self) -> bool:
        return self._session.step == self._session.changes.trace_step

    def producer(self, tensor: torch.Tensor) -> int | None:
        return self._producers.get(compat.storage_key(tensor))

    def reduction(self, name: str, operands: list[torch.Tensor], outputs: list[torch.Tensor]) -> None:
        """The ops that end in a loss are cheap to keep, and give most findings their line."""
        session = self._session
        if (
            outputs[0].numel() == 1
            and outputs[0].is_floating_point()
            and any(operand.requires_grad and operand.numel() != 1 for operand in operands)
            and torch.is_grad_enabled()
            and session.count("reduction") < MAX_REDUCTIONS_PER_STEP
        ):
            site = session.sites.here()
            self._emit(name, f"{_place(site)}|{name}", site, self._module(), operands, outputs)

    def scaling(self, name: str, args: tuple[Any, ...]) -> None:
        session, name = self._session, name.rstrip("_")
        if name not in ("mul", "div") or not torch.is_grad_enabled():
            return
        carries = [getattr(operand, "requires_grad", False) for operand in args[:2]]
        if carries == [True, False] or (carries == [False, True] and name == "mul"):
            with compat.unobserved():
                other = args[carries.index(False)]
                number = compat.local(other).item() if isinstance(other, torch.Tensor) else other
            if number and not isinstance(number, complex) and session.count(Scaling) < MAX_REDUCTIONS_PER_STEP:
                session.emit(
                    Scaling(session.step, session.sites.here(), float(number if name == "mul" else 1 / number))
                )

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        session, name = self._session, compat.op_name(op)
        operands = tensors_in((args, kwargs))
        if op.is_view or name.startswith(UNINITIALISED) or any(tensor.is_meta for tensor in operands):
            return call()
        site, module, backward = session.sites.here(), self._module(), False
        # Activation checkpointing runs forward ops, with gradients on, inside the backward pass.
        if session.in_backward and (node := compat.running_node()) and not torch.is_grad_enabled():
            (site, module), backward = self._nodes.get(node[0], (site, module)), True
            key = f"{_place(site)}|{module.partition(':')[2]}|{node[1]}|{name}"
        else:
            self._nodes.setdefault(compat.latest_node(), (site, module))
            key = f"{_place(site)}|{module.partition(':')[2]}|{name}"
        instance = f"{key}|{session.count('op', key, session.tower)}"
        inputs = tuple(dict.fromkeys(n for tensor in operands if (n := self.producer(tensor)) is not None))
        summaries = tuple(summarise(tensor) for tensor in operands[:4])
        before = _frozen((str(op), args, kwargs)) if instance == session.changes.suspect else None
        result = call()
        outputs = tensors_in(result) or (tensors_in(args[0]) if compat.mutates(op) else [])
        if not outputs or outputs[0].is_meta:
            return result
        if instance in session.changes.replaced_outputs:
            self._graft(outputs[0], session.changes.replaced_outputs[instance])
        stored = None
        if before is not None:
            stored = session.store.put(_frozen((before, outputs[0])))
        elif session.is_reference and not backward and outputs[0].numel() <= MAX_STORED_SIZE:
            stored = session.store.put(to_array(outputs[0]))
        self._emit(
            name,
            key,
            site,
            module,
            operands,
            outputs,
            backward=backward,
            inputs=inputs,
            operands=summaries,
            constants=tuple(value for value in args if isinstance(value, float)),
            stored=stored,
            recomputable=torch.Tag.nondeterministic_seeded not in op.tags,
        )
        for output in outputs:
            self._producers[compat.storage_key(output)] = self._number
        return result

    def _graft(self, output: torch.Tensor, stored: str) -> None:
        session = self._session
        shape = (-1, *output.shape) if session.changes.replace_by_rank else tuple(output.shape)
        array = session.store.get(Blob(stored, to_array(output).dtype.name, shape))
        if session.changes.replace_by_rank:
            array = array[session.rank]
        with compat.unobserved():
            output.copy_(from_array(array, output))

    def _module(self) -> str:
        return self._session.modules[-1] if self._session.modules else ""

    def _emit(
        self, name: str, key: str, site: Site | None, module: str, given: list[Any], outputs: list[Any], **more: Any
    ) -> None:
        self._number += 1
        count = None
        if outputs[0].numel() == 1 and given:
            count = summarise(outputs[1]).total if name.startswith("nll_loss") and outputs[1:] else given[0].numel()
        session = self._session
        session.emit(
            Op(
                session.step,
                self._number,
                key,
                name,
                site,
                module,
                summarise(outputs[0]),
                differentiable=any(tensor.requires_grad for tensor in given),
                count=count,
                tower=session.tower,
                **more,
            )
        )


def _frozen(value: Any) -> bytes:
    buffer = io.BytesIO()
    with compat.unobserved():
        torch.save(value, buffer)
    return buffer.getvalue()


def _place(site: Site | None) -> str:
    """With the library's line, since under a trainer all ops have the same line of the user's."""
    return f"{site} {site.library.line}" if site and site.library else str(site)
