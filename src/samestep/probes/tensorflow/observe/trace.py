"""Summarises ops: every one in a traced step, and otherwise only those that make the loss from many values."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from samestep.probes.tensorflow.arrays import summarise
from samestep.probes.tensorflow.places import Place
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import MAX_REDUCTIONS_PER_STEP, Op

SCALING = ("RealDiv", "Div", "DivNoNan", "Mul")
COPIES = ("Identity", "StopGradient", "Snapshot", "CheckNumerics", "EnsureShape", "PreventGradient")
SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")  # they say nothing of their operand's values
MAX_OPERANDS = 4  # that are summarised; an op such as concat may have hundreds


class Operand(NamedTuple):
    identity: Hashable
    array: np.ndarray
    differentiable: bool
    from_data: bool

    @property
    def holds_values(self) -> bool:
        """As opposed to a shape or an axis."""
        return self.array.dtype.kind == "f" or self.from_data

    @property
    def is_constant(self) -> bool:
        return not (self.differentiable or self.from_data or self.array.ndim)


def plain_name(op_type: str) -> str:
    name = re.sub(r"V\d$", "", op_type).replace("RealDiv", "Div").replace("MatMul", "Matmul")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def makes_the_loss(op_type: str, is_scalar: bool, operand_is_scalar: Sequence[bool]) -> bool:
    """Of an op that depends on the weights: whether it reduces a batch to a number, or scales the result."""
    if op_type in SCALING and any(operand_is_scalar):
        return is_scalar or op_type != "Mul"
    return is_scalar and not all(operand_is_scalar) and op_type not in SIZES


def _count(op_type: str, operands: list[Operand], output: np.ndarray) -> int | None:
    """How many values go into a single number. A mask leaves zeros in a sum."""
    if output.size != 1 or not operands:
        return None
    values = operands[0].array
    return int(np.count_nonzero(values)) if op_type == "Sum" else values.size


class Tracer:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._number = 0
        self._producers: dict[tuple[int, Hashable], Op] = {}
        recorder.session.at_step_end.append(self._producers.clear)

    @property
    def tracing(self) -> bool:
        return self._recorder.session.changes.traces(self._recorder.session.step)

    def producer(self, rank: int, identity: Hashable) -> int | None:
        op = self._producers.get((rank, identity))
        return op.number if op else None

    def alias(self, rank: int, copy: Hashable, original: Hashable) -> None:
        if (rank, original) in self._producers:
            self._producers[rank, copy] = self._producers[rank, original]

    def op(
        self, rank: int, op_type: str, place: Place, operands: list[Operand], outputs: list[Operand], backward: bool
    ) -> None:
        recorder = self._recorder
        if not outputs[0].holds_values:
            return
        if not self.tracing and recorder.count("reduction", rank) >= MAX_REDUCTIONS_PER_STEP:
            return
        op = self._describe(rank, op_type, place, operands, outputs, backward)
        recorder.add(rank, op)
        self._producers.update({(rank, entry.identity): op for entry in outputs})

    def _makers(self, rank: int, operands: list[Operand]) -> list[Op]:
        return [op for entry in operands if (op := self._producers.get((rank, entry.identity)))]

    def _describe(
        self, rank: int, op_type: str, place: Place, operands: list[Operand], outputs: list[Operand], backward: bool
    ) -> Op:
        name = plain_name(op_type)
        makers = self._makers(rank, operands)
        site, layer = place.site, place.layer
        if backward and makers:  # the forward op whose values it uses, or else whatever came before
            origin = max(makers, key=lambda op: (not op.backward, op.number))
            site, layer = origin.site, origin.module
        values = [entry for entry in operands if entry.holds_values]
        # A partition has several outputs, and the last is the one that scripts keep.
        output = outputs[-1 if op_type == "DynamicPartition" else 0].array
        self._number += 1
        return Op(
            self._recorder.session.step,
            self._number,
            f"{place.key}|{name}",
            name,
            site,
            layer,
            summarise(output),
            backward,
            inputs=tuple(dict.fromkeys(op.number for op in makers)),
            operands=tuple(summarise(entry.array) for entry in values[:MAX_OPERANDS]) if self.tracing else (),
            constants=tuple(float(entry.array) for entry in values if entry.is_constant),
            differentiable=any(entry.differentiable for entry in operands),
            count=_count(op_type, operands, output),
            recomputable=False,
        )
