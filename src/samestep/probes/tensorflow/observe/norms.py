"""Records the layers that normalise over one replica's rows."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.alter.replay import Replay
from samestep.probes.tensorflow.ledger import Ledger
from samestep.probes.tensorflow.places import Places
from samestep.recording.events import Normalise, Site


@dataclass(frozen=True)
class GraphNorm:
    """A layer in a graph: its rows are known only when `shape` is fetched."""

    output: Any
    shape: Any
    key: str
    name: str
    sites: tuple[Site, ...]


class Norms:
    def __init__(self, ledger: Ledger, places: Places, replay: Replay | None) -> None:
        self.in_graphs: list[GraphNorm] = []
        self._ledger, self._session = ledger, ledger.session
        self._places = places
        self._replay = replay

    def patches(self) -> list[Patch]:
        return [Patch(*where, self._call) for where in compat.BATCH_NORMS]

    def _call(self, original: Original, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        eager, in_graph = tf.executing_eagerly(), compat.in_session_graph()
        # Keras 3 ignores `synchronized` where there is a mask.
        ignored = mask is not None and any(kind.__module__.startswith("keras.") for kind in type(layer).__mro__)
        training_now = bool(training) if eager or not tf.is_tensor(training) else True
        if not (training_now and layer.trainable and (eager or in_graph)) or (layer.synchronized and not ignored):
            return original(layer, inputs, training, mask)
        sites = tuple(filter(None, (self._places.made_at(layer), self._places.here().site)))
        key, rank = str(sites[:1]) + (layer.name if eager else ""), compat.replica() or 0
        pieces: Any = 1
        if self._replay and self._session.changes.shard_statistics:
            pieces = self._replay.shard_rows(key, len(inputs)) if eager else len(self._session.source.ranks)
        if pieces == 1:
            output = original(layer, inputs, training, mask)
        else:
            shards = tf.split(inputs, pieces)
            masks = [None] * len(shards) if mask is None else tf.split(mask, pieces)
            output = tf.concat([original(layer, shard, training, own) for shard, own in zip(shards, masks)], 0)
        if in_graph:
            self.in_graphs.append(GraphNorm(output, tf.shape(inputs), key, layer.name, sites))
        elif self._session.observing:
            self._ledger.add(rank, Normalise(self._session.step, key, layer.name, len(inputs), sites))
        return output
