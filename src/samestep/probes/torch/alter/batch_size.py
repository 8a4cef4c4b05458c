"""Raises a hard-coded batch size in the reference, which holds all ranks' samples at once."""

from typing import Any

from samestep.analysis.samples import is_sliced
from samestep.analysis.user_code import Parameter, UserCode
from samestep.probes import constants
from samestep.probes.pacing import Pass
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch.observe.models import Models
from samestep.recording.events import Fetch

BATCH_SIZE = Parameter("DataLoader", "batch_size", 1)


class Widener:
    def __init__(self, session: Session, models: Models) -> None:
        self._session = session
        self._models = models
        self._given_to_loaders: set[str] = set()
        self._done = False

    def patches(self) -> list[Patch]:
        def create(original: Original, *args: Any, **kwargs: Any) -> None:
            self._given_to_loaders |= constants.names_given_as(self._session.sites, BATCH_SIZE)
            original(*args, **kwargs)

        return [Patch("torch.utils.data", "DataLoader.__init__", create)]

    def at_optimizer(self) -> None:
        if not self._session.source.ranks[0].of(Fetch):
            self._widen()

    def at_fetch(self, current: Pass) -> None:
        """Not earlier: the loader's own batch size and the learning rate must be those of a real one-rank run."""
        if current.key in self._session.source.training_passes:
            self._widen()

    def _widen(self) -> None:
        session, source = self._session, self._session.source
        if self._done or session.changes.one_by_one or session.changes.first_shard:
            return
        self._done = True
        rows = source.shard_rows()
        if not rows or rows[0] == sum(rows) or any(is_sliced(source.ranks, key) for key in source.training_passes):
            return
        used = self._given_to_loaders or self._sizes_of_draws()
        if names := constants.raise_batch_size(session, rows[0], sum(rows), used, self._models.live()):
            session.note("widened", f"{', '.join(names)} went from {rows[0]} to {sum(rows)} in the reference")

    def _sizes_of_draws(self) -> set[str]:
        code = UserCode()
        return {name for site in self._session.source.lines_that_pick_samples() for name in code.names_in_shapes(site)}
