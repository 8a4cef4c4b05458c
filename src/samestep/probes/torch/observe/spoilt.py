"""For `samestep replay`: the samples in which an op is not finite, and the op that last wrote such a buffer."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.recording.replay_facts import BUFFER, ROWS

MAX_ROWS = 4096  # that are listed for one op


class Spoilt:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._by_sample: set[Any] = set()  # the storages whose first axis goes through the batch

    def add_data(self, tensors: list[torch.Tensor]) -> None:
        self._by_sample.update(map(compat.storage_key, tensors))

    def _leads_with_samples(self, operand: torch.Tensor) -> bool:
        """Not once it is transposed."""
        if not _has_rows(operand) or compat.storage_key(operand) not in self._by_sample:
            return False
        return len(operand) == 1 or operand.stride(0) == max(operand.stride())

    def op_ended(self, number: int, operands: list[torch.Tensor], output: torch.Tensor, is_finite: bool) -> None:
        session = self._session
        with compat.unobserved():
            result = compat.local(output)
            by_sample = list(filter(self._leads_with_samples, map(compat.local, operands)))
            if _has_rows(result) and any(len(operand) == len(result) for operand in by_sample):
                self.add_data([result])
                by_sample = [result]
            # Where the op reduces over the samples, as a loss does, an operand may still show which it was.
            values = None if is_finite else next((each for each in by_sample if not each.isfinite().all()), None)
            if values is None:
                return
            bad = values.isnan() if values.isnan().any() else ~values.isfinite()
            rows = bad.reshape(len(values), -1).any(1).nonzero()[:MAX_ROWS, 0].tolist()
        batch = session.num_backwards - session.in_backward
        session.state(ROWS, json.dumps({"op": number, "batch": batch, "size": len(values), "rows": rows}))

    def note_buffers(self, tensors: dict[str, torch.Tensor], producer: Callable[[torch.Tensor], int | None]) -> None:
        for name, tensor in tensors.items():
            if not isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                with compat.unobserved():
                    is_finite = compat.local(tensor).isfinite().all().item()
                if not is_finite and (number := producer(tensor)):
                    self._session.state(BUFFER, json.dumps({"op": number, "name": name}))


def _has_rows(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 0 and tensor.layout == torch.strided and not tensor.is_nested
