"""Records the layers that normalise over one replica's rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.observe.variables import Variables
from samestep.probes.tensorflow.places import Places
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import Normalise, Site

if TYPE_CHECKING:
    from samestep.probes.tensorflow.alter.replay import Replay


@dataclass(frozen=True)
class GraphNorm:
    """A layer in a graph: its rows are known only when `shape` is fetched."""

    output: Any
    shape: Any
    key: str
    name: str
    sites: tuple[Site, ...]


class Norms:
    def __init__(self, recorder: Recorder, places: Places, variables: Variables, replay: "Replay | None") -> None:
        self.in_graphs: list[GraphNorm] = []
        self._recorder = recorder
        self._session = recorder.session
        self._variables = variables
        self._places = places
        self._replay = replay

    def patches(self) -> list[Patch]:
        return [
            Patch(*where, self._call, serves="the statistics of BatchNormalization") for where in compat.BATCH_NORMS
        ]

    def _call(self, original: Original, layer: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        for entry in self._variables.entries_of(compat.running_statistics(layer)):
            entry.is_running_statistic = True
        eager = tf.executing_eagerly()
        if not (eager or compat.in_session_graph()) or not _uses_own_rows(layer, training, mask):
            return original(layer, inputs, training, mask)
        sites = tuple(filter(None, (self._places.made_at(layer), self._places.here().site)))
        key = str(sites[:1]) + (layer.name if eager else "")  # each tower may have a layer of its own
        pieces = self._pieces(key, inputs)
        if pieces == 1:
            output = original(layer, inputs, training, mask)
        else:
            shards = tf.split(inputs, pieces)
            masks = [None] * len(shards) if mask is None else tf.split(mask, pieces)
            output = tf.concat([original(layer, shard, training, own) for shard, own in zip(shards, masks)], 0)
        if not eager:
            self.in_graphs.append(GraphNorm(output, tf.shape(inputs), key, layer.name, sites))
        elif self._session.observing:
            event = Normalise(self._session.step, key, layer.name, len(inputs), sites)
            self._recorder.add(compat.replica() or 0, event)
        return output

    def _pieces(self, key: str, inputs: Any) -> list[int] | int:
        """How to split the rows, so that each part is normalised by itself: their sizes, or their number."""
        if not self._replay or not self._session.changes.shard_statistics:
            return 1
        if tf.executing_eagerly():
            return self._replay.shard_rows(key, len(inputs))
        return len(self._session.source.ranks)


def _uses_own_rows(layer: Any, training: Any, mask: Any) -> bool:
    may_train = (tf.is_tensor(training) and not tf.executing_eagerly()) or bool(training)
    if not may_train or not layer.trainable:
        return False
    # Keras 3 ignores `synchronized` where there is a mask.
    ignored = mask is not None and any(
        kind.__module__.partition(".")[0] in compat.KERAS_3 for kind in type(layer).__mro__
    )
    return ignored or not layer.synchronized
