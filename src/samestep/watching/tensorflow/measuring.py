"""Turns the gauges and the mirrored variables into each replica's Measure."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import tensorflow as tf
import xxhash

from samestep.engines.protocol import Engine, Tensor
from samestep.instances import instances_of
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.names import Namer
from samestep.recording.store import raw_bytes
from samestep.watching.measure import ROW, Measure, Scan, Table
from samestep.watching.messages import Part
from samestep.watching.tensorflow.gauges import Gauge, Reading


def _scan(hashes: Any, totals: Any = 0, squares: Any = 0) -> Scan:
    rows = np.zeros(len(hashes), ROW)
    rows["hash"], rows["total"], rows["squares"] = hashes, totals, squares
    return lambda: rows


def number(value: float) -> Scan:
    return _scan([0], value)


def fill(measure: Measure, part: Part, readings: list[tuple[Gauge, Reading]]) -> None:
    """A gradient's norm stands in for its hash: equal gradients have equal norms, to the bit."""
    if readings:
        squares = np.concatenate([reading.squares for _, reading in readings])
        hashes = [xxhash.xxh3_64_intdigest(value.tobytes()) for value in squares]
        measure.tables[part] = Table([name for gauge, _ in readings for name in gauge.names], _scan(hashes, 0, squares))
    if part == "local":
        measure.losses = [number(reading.loss) for _, reading in readings]


class Names:
    """The variables that should be equal on all replicas. They are held weakly: a script may train many models."""

    def __init__(self) -> None:
        self.trained: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._known: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._names: dict[int, str] = {}
        self._per_replica: set[str] = set()
        self._namer = Namer()
        self._searched = False

    def _of(self, variable: Any) -> str:
        if self._known.get(self._names.get(id(variable), "")) is not variable:
            self._names[id(variable)] = self._namer.new_name(variable)
            self._known[self._names[id(variable)]] = variable
        return self._names[id(variable)]

    def train(self, variable: Any) -> str:
        if (name := self._of(variable)) not in self.trained:
            self.trained[name] = variable
            self._searched = False
        return name

    def weights_of(self, engine: Engine) -> dict[str, Tensor]:
        plain = [(compat.plain_variable(variable), variable) for variable in engine.parameters()]
        return {self.train(inner): variable for inner, variable in plain if inner is not None}

    def others(self) -> dict[str, Any]:
        """Each replica rightly keeps its own figures for batch normalisation and metrics, so those are left out."""
        if not self._searched:
            self._search()
        left_out = self._per_replica.union(self.trained)
        return {name: variable for name, variable in self._known.items() if name not in left_out}

    def _search(self) -> None:
        """A model may have been built before watching began."""
        self._searched = True
        batch_norms, metrics = compat.batch_norm_classes(), compat.metric_classes()
        for item in instances_of(compat.MirroredVariable, *batch_norms, *metrics):
            if type(item) is compat.MirroredVariable:
                self._of(item)
            elif issubclass(type(item), batch_norms):
                self._per_replica.update(map(self._of, compat.running_statistics(item)))
            elif issubclass(type(item), metrics):
                self._per_replica.update(self._of(compat.plain_variable(variable)) for variable in item.variables)


def hash_copies(variables: Mapping[str, Any], world_size: int) -> list[Table]:
    """For each replica. One replica has nothing to be compared with."""
    copies = {name: found for name, v in variables.items() if len(found := compat.copies_of(v)) == world_size > 1}
    with tf.init_scope():
        return [
            Table(list(copies), _scan([xxhash.xxh3_64_intdigest(_bytes(found[rank])) for found in copies.values()]))
            for rank in range(world_size)
        ]


def _bytes(variable: Any) -> Any:
    return raw_bytes(np.asarray(variable.read_value())).data
