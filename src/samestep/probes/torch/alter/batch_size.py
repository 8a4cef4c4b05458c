"""Raises a hard-coded batch size in the reference, which holds all ranks' samples at once."""

from typing import Any

from samestep.analysis.samples import is_sliced
from samestep.probes import constants
from samestep.probes.session import Session
from samestep.probes.torch.observe.models import Models
from samestep.recording.events import Fetch


class Widener:
    def __init__(self, session: Session, models: Models) -> None:
        self._session = session
        self._models = models
        self._done = session.changes.one_by_one or session.changes.first_shard

    def at_optimizer(self) -> None:
        if not self._session.source.ranks[0].of(Fetch):
            self._widen()

    def at_fetch(self, current: Any) -> None:
        """Not earlier: the loader's own batch size and the learning rate must be those of a real one-rank run."""
        if current.key in self._session.source.training_passes:
            self._widen()

    def _widen(self) -> None:
        if self._done:
            return
        self._done, session = True, self._session
        rows = session.source.shard_rows()
        sliced = any(is_sliced(session.source.ranks, key) for key in session.source.training_passes)
        if sliced or not rows or rows[0] == sum(rows):
            return
        if names := constants.rewrite(session, "batch-size", rows[0], sum(rows), self._models.live()):
            session.note("widened", f"{', '.join(names)} went from {rows[0]} to {sum(rows)} in the reference")
