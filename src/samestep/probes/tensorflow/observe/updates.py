"""Hears the engines' updates, and hands each to the probe for its way of running."""

from contextlib import ExitStack

import numpy as np
import tensorflow as tf

from samestep.engines.protocol import Engine, Listener, Tensor
from samestep.engines.tensorflow.optimizer import GraphOptimizer
from samestep.probes.optimizer_state import OptimizerStates
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import blob_of, to_array
from samestep.probes.tensorflow.observe.graphs import Graphs
from samestep.probes.tensorflow.observe.replicas import Replicas
from samestep.probes.tensorflow.observe.variables import Variables
from samestep.probes.tensorflow.places import Places
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import Event, Value
from samestep.recording.sketch import sketch


class Updates(Listener):
    """An update that is traced into a function is left alone: in a check, the functions that train run eagerly."""

    def __init__(
        self, recorder: Recorder, places: Places, variables: Variables, replicas: Replicas, graphs: Graphs
    ) -> None:
        self._recorder = recorder
        self._places = places
        self._variables = variables
        self._replicas = replicas
        self._graphs = graphs
        self._optimizer_states = OptimizerStates(recorder.session, _slot, self._add_to_each_rank)
        self._muted = ExitStack()  # the optimizer's own ops are no part of what is compared

    def _add_to_each_rank(self, event: Event) -> None:
        """A mirrored optimizer is one object."""
        for rank in range(self._recorder.world_size):
            self._recorder.add(rank, event)

    def created(self, engine: Engine) -> None:
        if isinstance(engine, GraphOptimizer):
            self._graphs.add_update(engine)

    def update_begins(self, engine: Engine) -> None:
        if tf.executing_eagerly():
            self._replicas.open_unless_in_run()
        for fault in compat.faults_of_keras(engine.optimizer):
            self._recorder.session.note("library", fault, even_muted=True)

    def gradients_ready(self, engine: Engine) -> None:
        if not tf.executing_eagerly():
            return
        session = self._recorder.session
        observing = session.observing
        self._muted.enter_context(session.mute())
        if observing:
            self._variables.note_trained(engine)
            self._optimizer_states.before_update(engine)
        self._recorder.note_update(engine, self._places.made_at(engine.optimizer), self._places.here().site)
        if observing:
            self._recorder.note_gradients(engine)

    def update_fails(self, engine: Engine) -> None:
        self._muted.close()

    def update_ends(self, engine: Engine) -> None:
        self._muted.close()
        if tf.executing_eagerly():
            self._replicas.close_unless_in_run()


def _slot(variable: Tensor) -> tuple[Value, np.ndarray]:
    array = to_array(variable.numpy())
    return Value(blob_of(array), sketch(array), "slot"), array
