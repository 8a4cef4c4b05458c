"""Follows a NaN or Inf back to the op that made it."""

import math

from samestep.analysis.divergence import ancestors
from samestep.recording.events import Backward, Op
from samestep.recording.reader import Process


def origin(process: Process, step: int) -> Op | None:
    """The op that made the NaN or Inf which reached the loss, or else the gradient."""
    ops = {op.number: op for op in process.of(Op, step)}
    tainted = _tainted(list(ops.values()))
    losses = [event.op for event in process.of(Backward, step) if event.op and event.op in tainted]
    starts = losses[:1] or [number for number in sorted(tainted) if ops[number].backward][-1:]
    found = ancestors(starts, lambda number: ops[number].inputs, tainted.__contains__)
    return ops[found[0]] if found else None


def _tainted(ops: list[Op]) -> set[int]:
    """The ops with a NaN in their output, or with an Inf that no mask of -inf put there."""
    found: set[int] = set()
    for op in ops:
        given_no_inf = all(map(math.isfinite, op.constants)) and not any(operand.num_inf for operand in op.operands)
        if op.output.num_nan or (op.output.num_inf and (given_no_inf or found.intersection(op.inputs))):
            found.add(op.number)
    return found
