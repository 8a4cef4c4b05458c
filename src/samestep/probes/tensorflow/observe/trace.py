"""Summarises ops: every one in a traced step, and otherwise only those that make the loss from many values."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from samestep.probes.tensorflow.arrays import summarise
from samestep.probes.tensorflow.ledger import Ledger
from samestep.probes.tensorflow.places import Place
from samestep.recording.events import MAX_REDUCTIONS_PER_STEP, Op

SCALING = ("RealDiv", "Div", "DivNoNan", "Mul")
COPIES = ("Identity", "StopGradient", "Snapshot", "CheckNumerics", "EnsureShape", "PreventGradient")
SIZES = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")  # they say nothing of their operand's values


class Operand(NamedTuple):
    identity: Hashable
    array: np.ndarray
    differentiable: bool
    from_data: bool


def plain_name(op_type: str) -> str:
    name = re.sub(r"V\d$", "", op_type).replace("RealDiv", "Div").replace("MatMul", "Matmul")
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def makes_the_loss(op_type: str, is_scalar: bool, operand_is_scalar: Sequence[bool]) -> bool:
    """Of an op that depends on the weights: whether it reduces a batch to a number, or scales the result."""
    if op_type in SCALING and any(operand_is_scalar):
        return is_scalar or op_type != "Mul"
    return is_scalar and not all(operand_is_scalar) and op_type not in SIZES


def _count(op_type: str, operand: np.ndarray) -> int:
    """How many values go into a reduction. A mask leaves zeros in a sum."""
    return int(np.count_nonzero(operand)) if op_type == "Sum" else operand.size


class Tracer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._number = 0
        self._producers: dict[tuple[int, Hashable], Op] = {}
        ledger.session.at_step_end.append(self._producers.clear)

    @property
    def tracing(self) -> bool:
        return self._ledger.session.step == self._ledger.session.changes.trace_step

    def producer(self, rank: int, identity: Hashable) -> int | None:
        op = self._producers.get((rank, identity))
        return op.number if op else None

    def alias(self, rank: int, copy: Hashable, original: Hashable) -> None:
        if (rank, original) in self._producers:
            self._producers[rank, copy] = self._producers[rank, original]

    def op(
        self, rank: int, op_type: str, place: Place, operands: list[Operand], outputs: list[Operand], backward: bool
    ) -> None:
        ledger, name = self._ledger, plain_name(op_type)
        if outputs[0].array.dtype.kind != "f" and not outputs[0].from_data:
            return  # arithmetic on shapes
        if not self.tracing and ledger.count("reduction", rank) >= MAX_REDUCTIONS_PER_STEP:
            return
        makers = [op for entry in operands if (op := self._producers.get((rank, entry.identity)))]
        site, layer = place.site, place.layer
        if backward and makers:  # the forward op whose values it uses, or else whatever came before
            origin = max(makers, key=lambda op: (not op.backward, op.number))
            site, layer = origin.site, origin.module
        values = [entry for entry in operands if entry.array.dtype.kind == "f" or entry.from_data]
        fixed = [entry.array for entry in values if not (entry.differentiable or entry.from_data or entry.array.ndim)]
        # A partition has several outputs, and the last is the one that scripts keep.
        output = outputs[-1 if op_type == "DynamicPartition" else 0].array
        self._number += 1
        op = Op(
            ledger.session.step,
            self._number,
            f"{place.key}|{name}",
            name,
            site,
            layer,
            summarise(output),
            backward,
            inputs=tuple(dict.fromkeys(op.number for op in makers)),
            operands=tuple(summarise(entry.array) for entry in values[:4]) if self.tracing else (),
            constants=tuple(map(float, fixed)),
            differentiable=any(entry.differentiable for entry in operands),
            count=_count(op_type, operands[0].array) if output.size == 1 and operands else None,
            recomputable=False,
        )
        ledger.add(rank, op)
        self._producers.update({(rank, entry.identity): op for entry in outputs})
