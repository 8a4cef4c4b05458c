"""Records each call of a model without gradients, so that the scores which follow can be compared."""

from typing import Any

import numpy as np
import torch

from samestep.probes.pacing import Pacer
from samestep.probes.reports import Reports
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.batches import batch_tensors
from samestep.probes.torch.observe.cuts import Cuts
from samestep.probes.torch.tensors import to_array
from samestep.recording.events import Scored
from samestep.recording.store import row_digests


class Evaluations:
    def __init__(self, session: Session, pacer: Pacer, cuts: Cuts, reports: Reports) -> None:
        self._session = session
        self._pacer = pacer
        self._cuts = cuts
        self._reports = reports

    def entered(self, model: str, arguments: Any) -> Scored:
        session = self._session
        source = self._cuts.source_of(arguments)
        latest = source or self._pacer.latest
        rows = np.zeros(0, np.uint64) if source else _first_rows(arguments)
        event = Scored(session.step, model, latest.key if latest else "", bool(source), rows, session.sites.here())
        session.emit(event)
        self._reports.listening = True
        if session.step > 1 and not (latest and latest.trained_on and source):
            self._pacer.saw(Scored)
        return event

    def before_backward(self) -> None:
        self._reports.listening = False


def as_number(value: Any) -> float | None:
    if not isinstance(value, torch.Tensor):
        return float(value) if isinstance(value, np.floating) else None
    with compat.unobserved():
        return float(compat.local(value)) if value.numel() == 1 and value.is_floating_point() else None


def _first_rows(arguments: Any) -> np.ndarray:
    with compat.unobserved():
        for tensor in batch_tensors(arguments):
            if tensor.dim() and tensor.layout == torch.strided and not tensor.is_nested and compat.has_values(tensor):
                return row_digests(to_array(tensor))
    return np.zeros(0, np.uint64)
