"""Raises the batch size in the reference, where the script gives one device only one replica's share."""

import sys
from typing import Any

from samestep.analysis.user_code import Parameter
from samestep.probes import constants
from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.tensorflow import compat
from samestep.recording.events import Input
from samestep.recording.reader import Process

BATCH_SIZE = Parameter("batch", "batch_size", 0)


class Widener:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._first_step_seen = False
        self._raised: dict[int, int] = {}
        self._given_to_datasets: set[str] = set()

    @property
    def _may_widen(self) -> bool:
        session = self._session
        return session.is_reference and not self._first_step_seen and not session.changes.first_shard

    def patches(self) -> list[Patch]:
        return [
            Patch("tensorflow", "nn.compute_average_loss", self._average_loss),
            # A graph's shapes are fixed as it is built, long before the first step.
            Patch(*compat.PLACEHOLDER, self._placeholder),
            *(Patch(*where, self._batch) for where in compat.BATCHING),
        ]

    def _average_loss(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Here the global batch is known by its place, whatever the script calls it."""
        call = bind(original, args, kwargs)
        if isinstance(size := call.arguments.get("global_batch_size"), int):
            call.arguments["global_batch_size"] = self._raised.get(size, size)
        return original(*call.args, **call.kwargs)

    def widen(self, own: int, whole: int, owner: Any = None) -> None:
        """Once, at the first step: the dataset and the learning rate must be those of a real one-device run."""
        if self._may_widen and whole > own:
            self._raised[own] = whole
            self._rewrite(own, whole, owner)
        self._first_step_seen = True

    def _rewrite(self, own: int, whole: int, owner: Any = None, certain: bool = True) -> None:
        names = constants.raise_batch_size(self._session, own, whole, self._given_to_datasets, [owner])
        flags = getattr(sys.modules.get("absl.flags"), "FLAGS", {})
        for name in flags:
            value = flags[name].value
            if type(value) is int and value == own and constants.may_rewrite(self._session, "batch-size", name):
                flags[name].value = whole
                self._session.guess("batch-size", name)
                names.append(name)
        if names or certain:
            what = ", ".join(names) or "the batch"
            self._session.note("widened", f"{what} went from {own} to {whole} in the reference")

    def _grown(self, size: Any) -> Any:
        if not self._may_widen or not compat.in_session_graph():
            return size
        shards = [_first_input(rank) for rank in self._session.source.ranks]
        blobs = [shard.blob for shard in shards if shard]
        if len(blobs) < len(shards) or len({blob.digest for blob in blobs}) < 2:
            return size
        own = blobs[0].shape[0]
        whole = sum(blob.shape[0] for blob in blobs)
        matches = isinstance(size, int) and size == own
        self._rewrite(own, whole, certain=matches)
        return whole if matches else size

    def _placeholder(self, original: Original, dtype: Any, shape: Any = None, name: Any = None) -> Any:
        if isinstance(shape, (list, tuple)) and shape:
            shape = [self._grown(shape[0]), *shape[1:]]
        return original(dtype, shape, name)

    def _batch(self, original: Original, dataset: Any, batch_size: Any, *args: Any, **kwargs: Any) -> Any:
        self._given_to_datasets |= constants.names_given_as(self._session.sites, BATCH_SIZE)
        return original(dataset, self._grown(batch_size), *args, **kwargs)


def _first_input(rank: Process) -> Input | None:
    return next((entry for entry in rank.of(Input) if entry.to_model and entry.blob.shape), None)
