"""Rank 0's part in a snapshot. A rank writes the step of a NaN by itself; for other faults all must agree on one."""

import math
import time
from collections.abc import Collection

from samestep.findings import Finding
from samestep.recording.snapshot_folder import NON_FINITE
from samestep.watching.messages import Saved, SnapshotOrder, Status

LEAD_BEATS = 4  # that an order has to reach every rank
PATIENCE_SECONDS = 10  # and that a job which is to be stopped has to get there, besides a few steps
PATIENCE_STEPS = 4
MAX_ORDERS = 3  # for one fault. Each gives the ranks more time than the last
OF_A_HANG = ("collective-mismatch", "transport-hang", "idle-rank")  # no step follows these


class SnapshotPlan:
    def __init__(self, beat_seconds: float) -> None:
        self.order: SnapshotOrder | None = None
        self.saved: dict[tuple[int, str], Saved] = {}  # by step and cause, one that was written if any was
        self._beat_seconds = beat_seconds
        self._ordered: set[bool] = set()  # whether for a NaN
        self._num_orders = 0
        self._deadline = 0.0

    def receive(self, saved: Saved) -> bool:
        """Says whether it is news."""
        known = self.saved.get((saved.step, saved.cause))
        if known is not None and (known.folder or not saved.folder):
            return False
        self.saved[saved.step, saved.cause] = saved
        return True

    def folder_for(self, finding: Finding) -> str:
        """A buffer may have turned NaN in the step before the loss did."""
        for saved in reversed(self.saved.values()):
            is_near = finding.cause != NON_FINITE or 0 <= (finding.step or 0) - saved.step <= 1
            if saved.cause == finding.cause and saved.folder and is_near:
                return saved.folder
        return ""

    def follow(self, errors: list[Finding], statuses: Collection[Status], step_seconds: float) -> None:
        if not all(status.step for status in statuses):  # they keep no snapshots
            return
        for error in errors:
            is_nan = error.cause == NON_FINITE
            if error.cause in OF_A_HANG or is_nan in self._ordered or True in self._ordered:
                continue
            self._ordered.add(is_nan)
            step = error.step if is_nan else self._step_ahead(statuses, step_seconds)
            self._give(SnapshotOrder(step or 0, error.cause), step_seconds)
        if self.order and self._num_orders < MAX_ORDERS and _was_missed(self.order, statuses):
            self._give(SnapshotOrder(self._step_ahead(statuses, step_seconds), self.order.cause), step_seconds)

    def _step_ahead(self, statuses: Collection[Status], step_seconds: float) -> int:
        seconds = (self._num_orders + 1) * LEAD_BEATS * self._beat_seconds
        return max(status.step for status in statuses) + 1 + math.ceil(seconds / step_seconds)

    def _give(self, order: SnapshotOrder, step_seconds: float) -> None:
        self.order = order
        self._num_orders += 1
        self._deadline = time.monotonic() + PATIENCE_SECONDS + PATIENCE_STEPS * step_seconds

    def is_under_way(self, statuses: Collection[Status]) -> bool:
        if any(status.writing for status in statuses):
            return True
        order = self.order
        if order is None or time.monotonic() > self._deadline or any(status.leaving for status in statuses):
            return False
        return not all(_has_followed(order, status) for status in statuses)


def _has_followed(order: SnapshotOrder, status: Status) -> bool:
    """For a NaN, a rank may have chosen an earlier step by itself."""
    saved = status.saved
    return saved is not None and saved.cause == order.cause and (order.cause == NON_FINITE or saved.step == order.step)


def _was_missed(order: SnapshotOrder, statuses: Collection[Status]) -> bool:
    return order.cause != NON_FINITE and any(
        status.step > order.step and not _has_followed(order, status) for status in statuses
    )
