"""What the workers of both frameworks share: how they report, and how they judge an op."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TextIO

import numpy as np

from samestep.doctor.messages import Attempt, Done, Kind, Message, Trying, encode

# How far an op's result may lie from the CPU's in float64, relative to its size.
LIMITS = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}


class Reporter:
    def __init__(self, output: TextIO) -> None:
        self._output = output
        self.rank = int(os.environ.get("RANK", "0"))

    def say(self, message: Message) -> None:
        print(encode(message), file=self._output, flush=True)

    def attempt(self, kind: Kind, name: str, where: str, test: Callable[[], Iterable[str]]) -> None:
        trial = Attempt(kind, name, where)
        self.say(Trying(self.rank, trial))
        self.say(Done(self.rank, trial, list(test())))


def op_problem(
    layout: str,
    dtype: str,
    run: Callable[[], Sequence[np.ndarray]],
    expected: Sequence[np.ndarray],
    errors: type[Exception],
) -> list[str]:
    """What is wrong with an op's output and gradients, which come in that order."""
    case = f"with {layout} {dtype} input"
    try:
        found = run()
    except errors as error:
        if re.search(r"out of memory|\bOOM\b|ALLOC_FAILED", str(error)):
            raise  # a busy device is not a faulty one
        return [f"{case}, it fails: {str(error).strip().splitlines()[0]}"]
    for index, (own, right) in enumerate(zip(found, expected)):
        if own.size == right.size == 0:
            continue  # no value can be wrong, and oneDNN gives an empty result the shape of its input
        error_size = float(np.linalg.norm((own - right).ravel())) if own.shape == right.shape else float("inf")
        size = float(np.linalg.norm(right.ravel()))
        if not error_size <= LIMITS[dtype] * size:  # written so that a NaN fails
            direction = "backward" if index else "forward"
            return [f"{case}, the {direction} result is off by {error_size / (size or 1):.2%}"]
    return []
