"""Raises the batch size in the reference, where the script gives one device only one replica's share."""

import sys
from typing import Any

from samestep.probes import constants
from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.tensorflow import compat
from samestep.recording.events import Input


class Widener:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._done = not session.is_reference or session.changes.first_shard
        self._raised: dict[int, int] = {}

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
        if not self._done and whole > own:
            self._raised[own] = whole
            self._rewrite(own, whole, owner)
        self._done = True

    def _rewrite(self, own: int, whole: int, owner: Any = None, certain: bool = True) -> None:
        names = constants.raise_batch_size(self._session, own, whole, (), [owner])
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
        ranks = self._session.source.ranks if not self._done and compat.in_session_graph() else []
        inputs = [[entry for entry in rank.of(Input) if entry.to_model and entry.blob.shape][:1] for rank in ranks]
        if len(inputs) < 2 or not all(inputs) or len({found[0].blob.digest for found in inputs}) == 1:
            return size
        own, whole = inputs[0][0].blob.shape[0], sum(found[0].blob.shape[0] for found in inputs)
        matches = isinstance(size, int) and size == own
        self._rewrite(own, whole, certain=matches)
        return whole if matches else size

    def _placeholder(self, original: Original, dtype: Any, shape: Any = None, name: Any = None) -> Any:
        if isinstance(shape, (list, tuple)) and shape:
            shape = [self._grown(shape[0]), *shape[1:]]
        return original(dtype, shape, name)

    def _batch(self, original: Original, dataset: Any, batch_size: Any, *args: Any, **kwargs: Any) -> Any:
        return original(dataset, self._grown(batch_size), *args, **kwargs)
