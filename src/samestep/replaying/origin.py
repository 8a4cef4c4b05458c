"""Reads a traced step: the op that made the NaN, the samples that it came from, and its way to the loss."""

import json
import math
from collections import deque
from dataclasses import dataclass
from typing import Any

from samestep.analysis import gradients, non_finite
from samestep.recording import replay_facts
from samestep.recording.events import Backward, Op, Setting, Update
from samestep.recording.reader import Process

MAX_SAMPLES = 8  # that a note lists


def facts(process: Process, name: str) -> list[str]:
    return [entry.value for entry in process.of(Setting) if entry.name == name]


def _parsed(process: Process, name: str) -> list[Any]:
    return [json.loads(text) for text in facts(process, name)]


def losses(process: Process, step: int) -> list[float]:
    return [event.loss for event in process.of(Backward, step) if event.loss is not None]


def has_fault(process: Process, step: int, loss_scaled: bool) -> bool:
    """Under a loss scaler, gradients overflow by design."""
    if not all(map(math.isfinite, losses(process, step))) or spoilt_buffer(process):
        return True
    applied = (gradients.own_gradient(update) for update in process.of(Update, step))
    return not loss_scaled and not all(map(gradients.is_finite, applied))


def spoilt_buffer(process: Process) -> dict[str, Any] | None:
    """One that was finite before the step."""
    before = facts(process, replay_facts.HELD_BEFORE)
    return next((entry for entry in _parsed(process, replay_facts.BUFFER) if entry["name"] not in before), None)


@dataclass(frozen=True)
class Origin:
    rank: int  # of the replay
    process: Process
    op: Op
    end: int  # the op that made the loss, or else the last that it spoilt
    buffer: str = ""  # which it spoilt, if the loss and the gradients are still finite

    def path(self) -> list[Op]:
        """A shortest way from the op to the end, through results that are not finite."""
        ops = {op.number: op for op in self.process.of(Op, self.op.step)}
        towards_end: dict[int, int | None] = {self.end: None}
        pending = deque([self.end])
        while pending:
            number = pending.popleft()
            for earlier in ops[number].inputs:
                output = ops[earlier].output
                if earlier not in towards_end and (output.num_nan or output.num_inf):
                    towards_end[earlier] = number
                    pending.append(earlier)
        found = [self.op]
        while (following := towards_end.get(found[-1].number)) is not None:
            found.append(ops[following])
        return found

    def samples(self) -> tuple[list[int], list[str]] | None:
        """The rows of the batch that are not finite in the op's result, and their indices in the dataset if known."""
        entry = next(
            (entry for entry in _parsed(self.process, replay_facts.ROWS) if entry["op"] == self.op.number), None
        )
        batches = _parsed(self.process, replay_facts.SAMPLES)
        if entry is None or entry["batch"] >= len(batches):
            return None
        size, indices = batches[entry["batch"]]["size"], batches[entry["batch"]]["indices"]
        if not size or entry["size"] % size:
            return None
        rows = sorted({row // (entry["size"] // size) for row in entry["rows"]})
        return (rows, [indices[row] for row in rows] if indices else []) if len(rows) < size or size == 1 else None

    def whole_batch(self) -> list[str]:
        return [index for batch in _parsed(self.process, replay_facts.SAMPLES) for index in batch["indices"]]


def find(ranks: list[Process], step: int) -> Origin | None:
    """A rank that was only handed the NaN has it in its first op's inputs already."""
    found = [origin for rank, process in enumerate(ranks) if (origin := _on_rank(rank, process, step))]
    return min(
        found,
        key=lambda origin: (any(operand.num_nan for operand in origin.op.operands), origin.op.number),
        default=None,
    )


def _on_rank(rank: int, process: Process, step: int) -> Origin | None:
    end, buffer = non_finite.last_reached(process, step), None
    if end is None and (buffer := spoilt_buffer(process)):
        end = buffer["op"]
    op = non_finite.origin(process, step, end) if end else None
    return Origin(rank, process, op, end, buffer["name"] if buffer else "") if op and end else None


def describe_samples(origin: Origin, rank: int) -> str:
    def listed(items: list[Any]) -> str:
        return ", ".join([*map(str, items[:MAX_SAMPLES]), *["..."] * (len(items) > MAX_SAMPLES)])

    if found := origin.samples():
        rows, indices = found
        where = f"{'row' if len(rows) == 1 else 'rows'} {listed(rows)} of rank {rank}'s batch"
        return f"the samples: dataset index {listed(indices)}, in {where}" if indices else f"the samples: {where}"
    indices = origin.whole_batch()
    return "no single sample stands out" + (
        f"; rank {rank}'s batch has dataset indices {listed(indices)}" if indices else ""
    )
