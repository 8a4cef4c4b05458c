"""Summarises ops: every one in a traced step, and otherwise only those that reduce a batch to a number."""

import io
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.cpu_forms import is_repeatable
from samestep.probes.torch.tensors import from_array, summarise, tensors_in, to_array
from samestep.recording import names
from samestep.recording.events import MAX_REDUCTIONS_PER_STEP, Blob, Op, Scaling, Site

MAX_STORED_SIZE = 4096  # outputs that a later replay may put in place are small, such as a batch's mean
MAX_OPERANDS = 4  # that are summarised; an op such as cat may have hundreds
UNINITIALISED = ("empty", "new_empty", "resize")


class Origin(NamedTuple):
    """Where an op comes from. A backward op has the line and module of its forward op."""

    key: str
    site: Site | None
    module: str
    backward: bool = False


class Tracer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._number = 0
        # Given each op's number, its operands, its result, and whether that is finite.
        self.on_op: Callable[[int, list[torch.Tensor], torch.Tensor, bool], None] | None = None
        self._producers: dict[Any, int] = {}
        self._nodes: dict[int, tuple[Site | None, str]] = {}
        session.at_step_end += [self._producers.clear, self._nodes.clear]

    @property
    def tracing(self) -> bool:
        return self._session.changes.traces(self._session.step)

    def producer(self, tensor: torch.Tensor) -> int | None:
        return self._producers.get(compat.storage_key(tensor))

    def forget(self, weights: Iterable[torch.Tensor]) -> None:
        """A replay replaces a model's weights, so the ops that made them lead nowhere."""
        for weight in weights if self.tracing else ():
            self._producers.pop(compat.storage_key(weight), None)

    def passed_on(self, sent: list[torch.Tensor], received: list[torch.Tensor]) -> None:
        """What a collective inside a model gives follows from what it was given."""
        if self.tracing and self._session.modules and sent and (number := self.producer(sent[0])) is not None:
            self._producers.update(dict.fromkeys(map(compat.storage_key, received), number))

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
            self._emit(name, Origin(f"{_place(site)}|{name}", site, self._module()), operands, outputs)

    def scaling(self, name: str, args: tuple[Any, ...]) -> None:
        session = self._session
        name = name.rstrip("_")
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
        session = self._session
        name = compat.op_name(op)
        operands = tensors_in((args, kwargs))
        if op.is_view or name.startswith(UNINITIALISED) or any(tensor.is_meta for tensor in operands):
            return call()
        origin = self._origin(name)
        instance = f"{origin.key}|{session.count('op', origin.key, session.tower)}"
        inputs = tuple(dict.fromkeys(number for number in map(self.producer, operands) if number is not None))
        summaries = tuple(map(summarise, operands[:MAX_OPERANDS]))
        saved_call = _frozen((str(op), args, kwargs)) if instance == session.changes.suspect else None
        result = call()
        outputs = _outputs(op, args, result)
        if not outputs:
            return result
        self._emit(
            name,
            origin,
            operands,
            outputs,
            inputs=inputs,
            operands=summaries,
            constants=tuple(value for value in args if isinstance(value, float)),
            stored=self._store(origin, saved_call, outputs[0]),
            recomputable=is_repeatable(op, args, kwargs),
        )
        # After the summary, which is to show what the op itself made of operands that were replaced.
        replaced = session.changes.replaced_by_step.get(str(session.step), session.changes.replaced_outputs)
        if instance in replaced:
            self._replace_output(outputs[0], replaced[instance], session.changes.replaced_divided_by.get(instance, 1))
        for output in outputs:
            self._producers[compat.storage_key(output)] = self._number
        return result

    def _origin(self, name: str) -> Origin:
        site, module = self._session.sites.here(), self._module()
        # Activation checkpointing runs forward ops, with gradients on, inside the backward pass.
        if self._session.in_backward and (node := compat.running_node()) and not torch.is_grad_enabled():
            number, node_name = node
            site, module = self._nodes.get(number, (site, module))
            return Origin(f"{_place(site)}|{names.path_of(module)}|{node_name}|{name}", site, module, backward=True)
        self._nodes.setdefault(compat.latest_node(), (site, module))
        return Origin(f"{_place(site)}|{names.path_of(module)}|{name}", site, module)

    def _store(self, origin: Origin, saved_call: bytes | None, output: torch.Tensor) -> str | None:
        session = self._session
        if saved_call is not None:
            return session.store.put(_frozen((saved_call, output)))
        if session.is_reference and not origin.backward and output.numel() <= MAX_STORED_SIZE:
            return session.store.put(to_array(output))
        return None

    def _replace_output(self, output: torch.Tensor, stored: str, divisor: int) -> None:
        session = self._session
        shape = (-1, *output.shape) if session.changes.replace_by_rank else tuple(output.shape)
        array = session.store.get(Blob(stored, to_array(output).dtype.name, shape))
        if session.changes.replace_by_rank:
            array = array[session.rank]
        with compat.unobserved():
            output.copy_(from_array(array, output))
            if divisor > 1:
                output.copy_(output / divisor if output.is_floating_point() else (output / divisor).round())

    def _module(self) -> str:
        return self._session.modules[-1] if self._session.modules else ""

    def _emit(
        self, name: str, origin: Origin, given: list[torch.Tensor], outputs: list[torch.Tensor], **more: Any
    ) -> None:
        self._number += 1
        session = self._session
        summary = summarise(outputs[0])
        if self.on_op:
            self.on_op(self._number, given, outputs[0], not (summary.num_nan or summary.num_inf))
        session.emit(
            Op(
                session.step,
                self._number,
                origin.key,
                name,
                origin.site,
                origin.module,
                summary,
                backward=origin.backward,
                differentiable=any(tensor.requires_grad for tensor in given),
                count=_count(name, given, outputs),
                tower=session.tower,
                **more,
            )
        )


def _outputs(op: Any, args: tuple[Any, ...], result: Any) -> list[torch.Tensor]:
    """Empty if they hold no values."""
    outputs = tensors_in(result)
    if not outputs and compat.mutates(op):
        outputs = tensors_in(args[0])
    return [] if outputs and outputs[0].is_meta else outputs


def _count(name: str, operands: list[torch.Tensor], outputs: list[torch.Tensor]) -> float | None:
    """How many values went into a single number."""
    if outputs[0].numel() != 1 or not operands:
        return None
    if name.startswith("nll_loss") and len(outputs) > 1:  # it returns the weight of the targets that it did not ignore
        return summarise(outputs[1]).total
    return operands[0].numel()


def _frozen(value: Any) -> bytes:
    buffer = io.BytesIO()
    with compat.unobserved():
        torch.save(value, buffer)
    return buffer.getvalue()


def _place(site: Site | None) -> str:
    """With the library's line, since under a trainer all ops have the same line of the user's."""
    return f"{site} {site.library.line}" if site and site.library else str(site)
