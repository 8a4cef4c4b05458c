"""Runs stored ops again on the CPU, in a process that none of the user's code has touched.

Arguments: the folder to write to, the store, and then `rank:digest` for each op.
"""

import functools
import io
import math
import sys
from pathlib import Path
from typing import Any

import torch

from samestep.probes.torch.cpu_forms import on_cpu
from samestep.probes.torch.tensors import dtype_name, map_tensors, tensors_in
from samestep.recording.events import HALF_EPSILONS, Recomputed
from samestep.recording.store import Store
from samestep.recording.writer import Writer

HALF_ROUNDINGS = 4


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def _error(output: torch.Tensor, expected: torch.Tensor) -> float:
    """Beyond what two kernels for half precision differ by."""
    if not torch.equal(output.isfinite(), expected.to(output.dtype).isfinite()):
        return math.inf
    expected = expected.double()
    wrong = (output.double() - expected).nan_to_num(0, 0, 0).norm() / expected.nan_to_num(0, 0, 0).norm()
    rounding = HALF_ROUNDINGS * HALF_EPSILONS.get(dtype_name(output), 0)
    return float(wrong) if wrong > rounding else 0.0


def main(folder: str, store: str, *jobs: str) -> None:
    writer = Writer(Path(folder))
    for rank, stored in (job.split(":") for job in jobs):
        call, output = _load(Store(Path(store)).get_bytes(stored))
        name, args, kwargs = map_tensors(lambda _, tensor: tensor.detach(), _load(call))
        try:
            result = on_cpu(functools.reduce(getattr, name.split("."), torch.ops), args, kwargs)
        except (NotImplementedError, AttributeError):  # the CPU has no kernel, or the op is an extension's
            continue
        writer.write(
            Recomputed(0, name, int(rank), _error(output.detach(), (tensors_in(result) or tensors_in(args))[0]))
        )
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
