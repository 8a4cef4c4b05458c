"""Holds one case of an op against the CPU in float64, for either framework."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samestep.doctor.protocol import Flaw, is_lacking

Run = Callable[[], Sequence[np.ndarray]]  # gives the op's output, and then its gradients

# How far an op's result may lie from the CPU's in float64, relative to its size.
LIMITS = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
TF32_LIMIT = LIMITS["float16"]  # it has as many bits of mantissa
AS_WRONG = 4  # a device that is further off than this many times the CPU has a fault of its own
DEVICE_FAULT = re.compile(r"illegal|launch failure|ECC")
OUT_OF_MEMORY = re.compile(r"out of memory|\bOOM\b|ALLOC_FAILED")


@dataclass(frozen=True)
class Difference:
    direction: str
    share: float

    def __str__(self) -> str:
        return f"the {self.direction} result is off by {self.share:.2%}"


@dataclass(frozen=True)
class OpCase:
    layout: str
    dtype: str
    limit: float
    on_device: Run
    exactly: Run
    on_cpu: Run | None  # in the same type. None if the CPU is the device under test
    errors: type[Exception]  # what the framework raises

    def flaws(self) -> Iterator[Flaw]:
        case = f"with {self.layout} {self.dtype} input"
        try:
            expected = self.exactly()
        except self.errors as error:
            yield Flaw("quirk", f"{case}, it fails on the CPU: {_first_line(error)}")
            if self.layout != "empty":  # there is nothing to hold the device against
                yield Flaw("lacking", self.dtype)
            return
        try:
            difference = self._difference(self.on_device(), expected)
        except self.errors as error:
            yield self._failure(case, error)
            return
        if difference and self._is_as_wrong_on_cpu(difference, expected):
            yield Flaw("quirk", f"{case}, {difference}, and it is wrong on the CPU too")
        elif difference:
            yield Flaw("wrong", f"{case}, {difference}")

    def _failure(self, case: str, error: Exception) -> Flaw:
        if OUT_OF_MEMORY.search(str(error)):
            raise error  # a busy device is not a faulty one
        if self.layout == "empty" and not DEVICE_FAULT.search(str(error)):  # many kernels refuse to launch on nothing
            return Flaw("quirk", f"{case}, it fails: {_first_line(error)}")
        if is_lacking(error):
            return Flaw("lacking", self.dtype)
        return Flaw("wrong", f"{case}, it fails: {_first_line(error)}")

    def _is_as_wrong_on_cpu(self, difference: Difference, expected: Sequence[np.ndarray]) -> bool:
        try:
            on_cpu = self._difference(self.on_cpu(), expected) if self.on_cpu else None
        except self.errors:
            return False  # the CPU has few kernels for half precision
        return on_cpu is not None and (not math.isfinite(on_cpu.share) or difference.share <= AS_WRONG * on_cpu.share)

    def _difference(self, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> Difference | None:
        for index, (own, right) in enumerate(zip(found, expected)):
            if own.size == right.size == 0:
                continue  # no value can be wrong, and oneDNN gives an empty result the shape of its input
            error_size = float(np.linalg.norm((own - right).ravel())) if own.shape == right.shape else math.inf
            size = float(np.linalg.norm(right.ravel()))
            if not error_size <= self.limit * size:  # written so that a NaN fails
                return Difference("backward" if index else "forward", error_size / (size or 1))
        return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
