"""What one rank measures in one step, and the two forms in which it tells rank 0."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samestep.recording.events import Site
from samestep.recording.store import digest
from samestep.watching.messages import (
    Checksum,
    NanOrigin,
    Part,
    ReductionFigures,
    StepDetails,
    StepFacts,
    StepSummary,
    TensorFigures,
)

ROW = np.dtype([("hash", np.uint64), ("total", np.float64), ("squares", np.float64), ("non_finite", np.float64)])
# Returns one ROW for each tensor. It may wait for the device, so the step itself never calls it.
Scan = Callable[[], np.ndarray]
_NO_ROWS = np.zeros(0, ROW)
_NO_FACTS = StepFacts()


class Table(NamedTuple):
    names: list[str]
    scan: Scan
    place: int = 0

    def figures(self) -> tuple[TensorFigures, ...]:
        rows = zip(self.names, self.scan())
        return tuple(TensorFigures(name, int(row["hash"]), _norm(row), self.place) for name, row in rows)


@dataclass(frozen=True)
class Reduction:
    number: int
    size: int
    dtype: str
    reduction: str
    site: Site | None
    before: Scan
    after: Scan

    def figures(self) -> ReductionFigures:
        sent, received = self.before()[0], self.after()[0]
        return ReductionFigures(
            self.number,
            self.size,
            self.dtype,
            self.reduction,
            self.site,
            sent_total=float(sent["total"]),
            sent_norm=_norm(sent),
            received_total=float(received["total"]),
            received_digest=int(received["hash"]),
        )


@dataclass
class Measure:
    step: int
    checked: bool
    losses: list[Scan] = field(default_factory=list)
    inputs: Scan | None = None
    reductions: list[Reduction] = field(default_factory=list)
    tables: dict[Part, Table] = field(default_factory=dict)
    loss_scale: Scan | None = None
    sent_nan: bool = False  # the `local` table shows the gradients as they were then
    nan_origin: NanOrigin | None = None
    facts: StepFacts = _NO_FACTS

    def summary(self) -> StepSummary:
        rows: dict[str, np.ndarray] = {part: table.scan() for part, table in self.tables.items()}
        sent = np.concatenate([_NO_ROWS, *(entry.before() for entry in self.reductions)])
        rows["received"] = np.concatenate([_NO_ROWS, *(entry.after() for entry in self.reductions)])
        scale = _number(self.loss_scale) if self.loss_scale else 1.0
        return StepSummary(
            self.step,
            self.facts,
            loss=sum(map(_number, self.losses)) / scale if self.losses else None,
            grad_norm=_norm(rows["gradients"]) if len(rows.get("gradients", _NO_ROWS)) else None,
            local_grad_norm=_norm(rows["local"]) / scale if "local" in rows else None,
            digests={part: digest(found["hash"]) for part, found in rows.items()},
            checksum=self._checksum(sent, rows["received"]),
            inputs=digest(self.inputs()["hash"]) if self.inputs else None,
            loss_scaled=self.loss_scale is not None,
            sent_non_finite=bool(sent["non_finite"].any()),
            last_loss=_number(self.losses[-1]) / scale if len(self.losses) > 1 else None,
        )

    def _checksum(self, sent: np.ndarray, received: np.ndarray) -> Checksum:
        divisors = [self.facts.world_size if entry.reduction == "avg" else 1 for entry in self.reductions]
        # The names of the floating types sort from coarse to fine.
        coarsest = min((entry.dtype for entry in self.reductions), default="float32")
        return Checksum(float((sent["total"] / divisors).sum()), float(received["total"].sum()), _norm(sent), coarsest)

    def details(self) -> StepDetails:
        return StepDetails(
            self.summary(),
            {part: table.figures() for part, table in self.tables.items()},
            tuple(entry.figures() for entry in self.reductions),
            self.nan_origin,
        )


def _number(scan: Scan) -> float:
    return float(scan()["total"][0])


def _norm(rows: np.ndarray) -> float:
    return math.sqrt(abs(rows["squares"].sum()))
