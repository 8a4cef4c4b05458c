"""Records the steps of a script that runs eagerly: each `strategy.run` and tape."""

from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import blob_of, is_plain, scale_gradients, to_array, to_feed, to_tensor
from samestep.probes.tensorflow.observe.ops import DATA, GRADIENT, Ops
from samestep.probes.tensorflow.observe.state import States
from samestep.probes.tensorflow.observe.trace import Tracer
from samestep.probes.tensorflow.observe.variables import Entry, Variables
from samestep.probes.tensorflow.places import Places
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import Input, Match
from samestep.recording.store import rows_of_input

if TYPE_CHECKING:
    from samestep.probes.tensorflow.alter.replay import Replay

BACKEND = "MirroredStrategy"
SHARD, WHOLE = "shard", "whole"  # an argument of which each replica gets its own part, or all of it


class Replicas:
    def __init__(
        self,
        recorder: Recorder,
        places: Places,
        variables: Variables,
        states: States,
        ops: Ops,
        tracer: Tracer,
        replay: "Replay | None",
    ) -> None:
        self._recorder = recorder
        self._session = recorder.session
        self._places = places
        self._variables = variables
        self._states = states
        self._ops = ops
        self._tracer = tracer
        self._replay = replay
        self._in_run = False

    def patches(self) -> list[Patch]:
        return [
            Patch(*compat.STRATEGY_RUN, self._run),
            Patch(*compat.TAPE_ENTER, self._enter_tape),
            Patch(*compat.TAPE_GRADIENT, self._gradient),
        ]

    def _open(self, world_size: int, name: str) -> None:
        self._recorder.host(world_size, BACKEND)
        self._session.note("altered", "tf.function ran eagerly, without XLA")
        compat.listen(self._ops)
        self._recorder.in_eager_run = True
        self._states.before_run(name, self._variables.live())

    def _close(self) -> None:
        recorder = self._recorder
        recorder.in_eager_run = False
        if recorder.updated or not (recorder.trains or recorder.began):
            self._ops.forget()
        recorder.close_run(self._states.as_found, lambda: self._states.after_update(self._variables.live()))

    def open_unless_in_run(self) -> None:
        """With no strategy, a step begins at its first tape, or else at its update."""
        if not self._recorder.in_eager_run:
            self._open(1, "")

    def close_unless_in_run(self) -> None:
        if not self._in_run:
            self._close()

    def _run(self, original: Original, strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, **more: Any) -> Any:
        if self._in_run or not tf.executing_eagerly() or not isinstance(args, (list, tuple)):
            return original(strategy, fn, args, kwargs, **more)
        function = fn.python_function if isinstance(fn, compat.Function) else fn

        def in_replica(*own: Any, **named: Any) -> Any:
            self._places.replica_begins()
            return function(*own, **named)

        name = getattr(function, "__qualname__", type(function).__name__)
        self._places.run_begins(in_replica.__code__)
        self._open(strategy.num_replicas_in_sync, name)
        self._in_run = True
        try:
            if self._session.observing:
                leaves = enumerate(tf.nest.flatten((args, kwargs)))
                fed = [self._input(f"{name}|{index}", leaf, strategy, function) for index, leaf in leaves]
                args, kwargs = tf.nest.pack_sequence_as((args, kwargs), fed)
            return original(strategy, in_replica, args, kwargs, **more)
        finally:
            self._in_run = False
            self._places.run_ends()
            self._close()

    def _input(self, key: str, leaf: Any, strategy: Any, function: Any) -> Any:
        """Records one argument of a run, and gives the replicas the recorded one in a replay."""
        recorder = self._recorder
        step = self._session.step
        site = self._places.run_site
        sharded = isinstance(leaf, compat.PerReplica)
        shards = list(leaf.values) if sharded else [leaf] * strategy.num_replicas_in_sync
        if isinstance(shards[0], (tf.RaggedTensor, tf.SparseTensor)):
            recorder.add(0, Input(step, key, blob_of(np.zeros(1)), site, True, match="differs"))
        if not isinstance(shards[0], (compat.EagerTensor, np.ndarray)) or not shards[0].ndim:
            return leaf
        with self._session.mute():
            tensors = [tf.convert_to_tensor(shard) for shard in shards]
        if not is_plain(tensors[0]) and tensors[0].dtype != tf.string:
            return leaf
        index = recorder.count(Input, key)
        own_key = f"{key}|{SHARD if sharded or len(shards) == 1 else WHOLE}"
        for rank, tensor in enumerate(tensors):
            array = to_array(tensor)
            rows = rows_of_input(array)
            match: Match = ""
            if self._replay:
                keys = f"{key}|{SHARD}", f"{key}|{WHOLE}"
                array, match = self._replay.argument(rank, keys, index, array, getattr(function, "__self__", None))
                with self._session.mute():
                    shards[rank] = to_tensor(array, tensor) if isinstance(shards[rank], tf.Tensor) else to_feed(array)
            else:
                self._session.store.put(array)
            if isinstance(shards[rank], compat.EagerTensor):
                self._ops.mark(shards[rank], DATA)
            recorder.add(rank, Input(step, own_key, blob_of(array), site, True, match=match, rows=rows))
        return compat.PerReplica(shards) if sharded else shards[0]

    def _enter_tape(self, original: Original, tape: Any) -> Any:
        if tf.executing_eagerly():
            self.open_unless_in_run()
        return original(tape)

    def _gradient(self, original: Original, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or getattr(self._ops.thread, "in_backward", False):
            return original(tape, target, sources, *args, **kwargs)
        entries = [self._variables.find(source) for source in tf.nest.flatten(sources)]
        # A gradient with respect to the inputs, as for a penalty, is part of the forward pass.
        self._ops.thread.in_backward = any(entries)
        try:
            result = original(tape, target, sources, *args, **kwargs)
        finally:
            self._ops.thread.in_backward = False
        if any(entries):
            with self._session.mute():
                result = scale_gradients(result, self._session.changes.gradient_factor)
        gradients = {e: g for e, g in zip(entries, tf.nest.flatten(result)) if e and g is not None}
        if gradients and self._session.observing:
            self._record_backward(tf.nest.flatten(target), gradients)
        return result

    def _record_backward(self, losses: list[Any], gradients: dict[Entry, Any]) -> None:
        rank = compat.replica() or 0
        for loss in losses:
            self._ops.note_state_behind(loss)
        for entry, gradient in gradients.items():
            entry.is_state = entry.is_trained = True
            self._ops.mark(getattr(gradient, "values", gradient), GRADIENT)
        self._recorder.backward(
            rank,
            float(sum(to_array(loss).sum() for loss in losses)),
            self._places.here().site,
            self._tracer.producer(rank, compat.number_of(losses[0])),
            {entry.name: to_array(gradient) for entry, gradient in gradients.items()},
        )
