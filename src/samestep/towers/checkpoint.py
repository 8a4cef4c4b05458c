"""One file that holds a whole run. It is replaced in a single rename, so a kill never leaves half of one."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep.towers import compat
from samestep.towers.collectives import from_first_rank

FORMAT_VERSION = 1
# Schedules are often computed with NumPy, and leave its numbers in the optimizer's state.
NUMPY = [np.dtype, np.ndarray, np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]]
NUMPY += [type(np.dtype(code)) for code in "?ilefd"]


def save(path: Path, state: dict[str, Any]) -> None:
    """The replicas are equal, so rank 0 writes for all. Every rank returns only when the file is safe."""

    def write() -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                torch.save({"samestep_checkpoint": FORMAT_VERSION, **state}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    from_first_rank(write)


def load(path: Path) -> dict[str, Any]:
    """Rank 0 reads for all, so the machines need no shared disk."""
    data = from_first_rank(path.read_bytes)
    try:
        state = compat.load_safely(data, allowed=NUMPY)
    except Exception as error:
        raise ValueError(f"{path} cannot be read as a checkpoint: {error}") from error
    version = state.get("samestep_checkpoint") if isinstance(state, dict) else None
    if version is None:
        raise ValueError(f"{path} was not written by Towers.save")
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this samestep reads up to {FORMAT_VERSION}: upgrade it")
    return state
