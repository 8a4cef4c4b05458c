"""Follows a NaN or Inf back to the op that made it."""

import math

from samestep.analysis.divergence import ancestors
from samestep.recording.events import Backward, Op
from samestep.recording.reader import Process


def last_reached(process: Process, step: int) -> int | None:
    """The op that made a loss which is not finite, or else the last such op of the backward pass."""
    ops = {op.number: op for op in process.of(Op, step)}
    tainted = _tainted(list(ops.values()))
    losses = [event.op for event in process.of(Backward, step) if event.op and event.op in tainted]
    return next(iter(losses), None) or max((number for number in tainted if ops[number].backward), default=None)


def origin(process: Process, step: int, end: int | None = None) -> Op | None:
    """The op that made the NaN or Inf which reached `end`, or else the loss or the gradient."""
    ops = {op.number: op for op in process.of(Op, step)}
    end = end or last_reached(process, step)
    found = ancestors(
        [end] if end else [], lambda number: ops[number].inputs, _tainted(list(ops.values())).__contains__
    )
    return ops[found[0]] if found else None


def _tainted(ops: list[Op]) -> set[int]:
    """The ops with a NaN in their output, or with an Inf that no mask of -inf put there."""
    found: set[int] = set()
    for op in ops:
        given_no_inf = all(map(math.isfinite, op.constants)) and not any(operand.num_inf for operand in op.operands)
        if op.output.num_nan or (op.output.num_inf and (given_no_inf or found.intersection(op.inputs))):
            found.add(op.number)
    return found
