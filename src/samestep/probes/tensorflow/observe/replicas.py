"""Records the steps of a script that runs eagerly: each `strategy.run`, tape and update."""

import threading
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.alter.replay import Replay
from samestep.probes.tensorflow.arrays import blob_of, is_plain, scale_gradients, to_array, to_feed, to_tensor
from samestep.probes.tensorflow.ledger import Held, Ledger
from samestep.probes.tensorflow.observe.ops import DATA, GRADIENT, Ops
from samestep.probes.tensorflow.observe.trace import Tracer
from samestep.probes.tensorflow.observe.variables import Entry, Variables
from samestep.probes.tensorflow.places import Places
from samestep.recording.events import Input, Match

BACKEND = "MirroredStrategy"
SHARD, WHOLE = "shard", "whole"  # an argument of which each replica gets its own part, or all of it


class Replicas:
    def __init__(
        self, ledger: Ledger, places: Places, variables: Variables, ops: Ops, tracer: Tracer, replay: Replay | None
    ) -> None:
        self._ledger, self._session = ledger, ledger.session
        self._places = places
        self._variables = variables
        self._ops = ops
        self._tracer = tracer
        self._replay = replay
        self._in_run = False
        self._found: dict[Entry, list[Any]] = {}  # the variables as this step found them
        self._found_for: tuple[int, str] | None = None
        variables.after_creation.append(lambda entry: self._take(entry) if ops.active else None)

    def patches(self) -> list[Patch]:
        return [
            Patch(*compat.STRATEGY_RUN, self._run),
            Patch(*compat.TAPE_ENTER, self._enter_tape),
            Patch(*compat.TAPE_GRADIENT, self._gradient),
            *(Patch(*where, self._update) for where in compat.UPDATES),
        ]

    def _open(self, world_size: int, name: str) -> None:
        self._ledger.host(world_size, BACKEND)
        self._session.note("altered", "tf.function ran eagerly, without XLA")
        compat.listen(self._ops)
        self._ops.active = True
        # A long evaluation takes the variables once.
        if not self._ledger.began and self._session.observing and self._found_for != (self._session.step, name):
            self._found, self._found_for = {}, (self._session.step, name)
            for entry, _ in self._variables.live():
                self._take(entry)

    def _take(self, entry: Entry) -> None:
        if self._session.observing:
            with self._session.mute(), compat.stop_recording():
                self._found[entry] = [copy.read_value() for copy in compat.copies_of(entry.variable())]
                self._force(entry, "train")

    def _force(self, entry: Entry, moment: str) -> None:
        for rank, copy in enumerate(compat.copies_of(entry.variable())) if self._replay else ():
            if self._replay and (array := self._replay.weights(rank, entry.name, moment, copy.shape)) is not None:
                copy.assign(to_tensor(array, copy))

    def _close(self) -> None:
        def held(found: dict[Entry, list[Any]]) -> dict[str, Held]:
            return {
                entry.name: Held([to_array(copy) for copy in copies], entry.kind, entry.written_at)
                for entry, copies in found.items()
                if entry.is_state
            }

        def now() -> dict[str, Held]:
            with self._session.mute():
                state = [(entry, variable) for entry, variable in self._variables.live() if entry.is_state]
                found = held({entry: [c.read_value() for c in compat.copies_of(variable)] for entry, variable in state})
                for entry, _ in state:
                    if not entry.is_trained:
                        self._force(entry, "updated")
            return found

        self._ops.active = False
        if self._ledger.updated or not (self._ledger.trains or self._ledger.began):
            self._ops.forget()
        self._ledger.close_run(lambda: held(self._found), now)

    def _run(self, original: Original, strategy: Any, fn: Any, args: Any = (), kwargs: Any = None, **more: Any) -> Any:
        if self._in_run or not tf.executing_eagerly() or not isinstance(args, (list, tuple)):
            return original(strategy, fn, args, kwargs, **more)
        function, places = fn.python_function if isinstance(fn, compat.Function) else fn, self._places

        def in_replica(*own: Any, **named: Any) -> Any:
            if compat.replica() == 0:
                places.replica_thread = threading.get_ident()
            return function(*own, **named)

        name = getattr(function, "__qualname__", type(function).__name__)
        places.boundary, places.run_site = in_replica.__code__, self._session.sites.here()
        self._open(strategy.num_replicas_in_sync, name)
        self._in_run = True
        try:
            if self._session.observing:
                leaves = enumerate(tf.nest.flatten((args, kwargs)))
                fed = [self._input(f"{name}|{index}", leaf, strategy, function) for index, leaf in leaves]
                args, kwargs = tf.nest.pack_sequence_as((args, kwargs), fed)
            return original(strategy, in_replica, args, kwargs, **more)
        finally:
            self._in_run, places.replica_thread = False, None
            self._close()

    def _input(self, key: str, leaf: Any, strategy: Any, function: Any) -> Any:
        """Records one argument of a run, and gives the replicas the recorded one in a replay."""
        sharded, ledger, step = isinstance(leaf, compat.PerReplica), self._ledger, self._session.step
        shards = list(leaf.values) if sharded else [leaf] * strategy.num_replicas_in_sync
        if isinstance(shards[0], (tf.RaggedTensor, tf.SparseTensor)):
            ledger.add(0, Input(step, key, blob_of(np.zeros(1)), self._places.run_site, True, match="differs"))
        if not isinstance(shards[0], (compat.EagerTensor, np.ndarray)) or not shards[0].ndim:
            return leaf
        with self._session.mute():
            tensors = [tf.convert_to_tensor(shard) for shard in shards]
        if not is_plain(tensors[0]) and tensors[0].dtype != tf.string:
            return leaf
        index = ledger.count(Input, key)
        for rank, tensor in enumerate(tensors):
            array, padded = to_array(tensor), False
            match: Match = ""
            if self._replay:
                keys, owner = (f"{key}|{SHARD}", f"{key}|{WHOLE}"), getattr(function, "__self__", None)
                array, match, padded = self._replay.argument(rank, keys, index, array, owner)
                with self._session.mute():
                    shards[rank] = to_tensor(array, tensor) if isinstance(shards[rank], tf.Tensor) else to_feed(array)
            else:
                self._session.store.put(array)
            if isinstance(shards[rank], compat.EagerTensor):
                self._ops.mark(shards[rank], DATA)
            own_key = f"{key}|{SHARD if sharded or len(shards) == 1 else WHOLE}"
            site = self._places.run_site
            ledger.add(rank, Input(step, own_key, blob_of(array), site, True, match=match, padded=padded))
        return compat.PerReplica(shards) if sharded else shards[0]

    def _enter_tape(self, original: Original, tape: Any) -> Any:
        """With no strategy, a step begins here."""
        if not self._ops.active and tf.executing_eagerly():
            self._open(1, "")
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
        pairs = [(e, g) for e, g in zip(entries, tf.nest.flatten(result)) if e and g is not None]
        if pairs and self._session.observing:
            losses, rank = tf.nest.flatten(target), compat.replica() or 0
            for loss in losses:
                self._ops.note_state_behind(loss)
            for entry, gradient in pairs:
                entry.is_state = entry.is_trained = True
                self._ops.mark(getattr(gradient, "values", gradient), GRADIENT)
            self._ledger.backward(
                rank,
                float(sum(to_array(loss).sum() for loss in losses)),
                self._places.here().site,
                self._tracer.producer(rank, compat.number_of(losses[0])),
                {entry.name: to_array(gradient) for entry, gradient in pairs},
            )
        return result

    def _update(self, original: Original, optimizer: Any, strategy: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return original(optimizer, strategy, pairs, *args, **kwargs)
        if not self._ops.active:
            self._open(1, "")
        pairs, observing, ledger = list(pairs), self._session.observing, self._ledger
        with self._session.mute():
            rate = compat.learning_rate(optimizer)
            made_at, site = self._places.made_at(optimizer), self._places.here().site
            ledger.optimizer(optimizer, made_at, site, None if rate is None else float(tf.convert_to_tensor(rate)))
            for gradient, variable in pairs if observing else ():
                if gradient is not None and (entry := self._variables.find(variable)):
                    entry.is_state = entry.is_trained = True
                    ledger.apply(entry.name, [to_array(g) for g in strategy.experimental_local_results(gradient)])
            result = original(optimizer, strategy, pairs, *args, **kwargs)
        if not self._in_run:
            self._close()
        return result
