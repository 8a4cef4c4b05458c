"""Sees every op that runs eagerly, and follows what each result depends on."""

import threading
from typing import Any

import tensorflow as tf

from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import is_plain, to_array
from samestep.probes.tensorflow.observe import trace
from samestep.probes.tensorflow.observe.trace import Operand, Tracer
from samestep.probes.tensorflow.observe.variables import Entry, Variables
from samestep.probes.tensorflow.places import Places
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import HALF_EPSILONS

# What a tensor depends on is a set of bits: these, then one for each variable.
DATA, WEIGHTS, GRADIENT = 1, 2, 4
FIRST_VARIABLE = 3  # the position of its bit


class Ops:
    def __init__(self, recorder: Recorder, places: Places, variables: Variables, tracer: Tracer) -> None:
        self.thread = threading.local()
        self._recorder = recorder
        self._places = places
        self._variables = variables
        self._tracer = tracer
        self._sources: dict[int, int] = {}

    def mark(self, tensor: Any, sources: int) -> None:
        self._sources[compat.number_of(tensor)] = sources

    def sources(self, tensor: Any) -> int:
        return self._sources.get(compat.number_of(tensor), 0) if isinstance(tensor, compat.EagerTensor) else 0

    def forget(self) -> None:
        self._sources.clear()

    def note_state_behind(self, loss: Any) -> None:
        sources = self.sources(loss) >> FIRST_VARIABLE
        for entry in self._variables.entries:
            entry.is_state |= bool(sources >> entry.number & 1)

    def __call__(self, op_type: str, inputs: Any, attrs: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if not tf.executing_eagerly() or self._recorder.session.muted or self._variables.creating:
            return
        inputs, outputs = _eager(inputs), _eager(outputs or ())
        sources = 0
        for tensor in inputs:
            sources |= self.sources(tensor)
        if entry := self._variable_behind(inputs):
            if not outputs and not entry.is_trained:
                self._note_write(entry, sources)
            else:
                sources |= _as_source(entry)
        if self._recorder.in_eager_run and outputs and self._recorder.session.observing:
            self._follow(tf.compat.as_str(op_type), inputs, outputs, sources)

    def _variable_behind(self, inputs: list[Any]) -> Entry | None:
        return self._variables.behind(inputs[0]) if inputs and inputs[0].dtype == tf.resource else None

    def _note_write(self, entry: Entry, sources: int) -> None:
        """A variable that the data flows into is state, unless it is a single number or a metric's."""
        entry.written_at = self._places.here().site
        if sources & DATA and entry.variable().shape.rank and not entry.per_replica:
            entry.is_state = True

    def _follow(self, op_type: str, inputs: list[Any], outputs: list[Any], sources: int) -> None:
        recorder = self._recorder
        rank = compat.replica()
        backward = getattr(self.thread, "in_backward", False)
        if sources & GRADIENT and rank is not None:
            self._note_clipping(rank)
        sources = 0 if backward else _passed_on(op_type, sources, in_replica=rank is not None)
        if sources:
            for tensor in outputs:
                self.mark(tensor, sources & ~WEIGHTS if op_type == "StopGradient" else sources)
        if sources & WEIGHTS:
            recorder.epsilon = max(recorder.epsilon, HALF_EPSILONS.get(outputs[0].dtype.name, 0))
        if rank is not None and not recorder.updated:
            self._trace(rank, op_type, inputs, outputs, bool(sources & WEIGHTS), backward)

    def _note_clipping(self, rank: int) -> None:
        """Of an op on a replica's own gradient."""
        share = self._recorder.shares[rank]
        if not share.clip_site and (place := self._places.here()).purpose == "clip":
            share.clip_site = place.site
            if place.by_keras:
                self._recorder.session.note("library", "keras-clipping")

    def _trace(
        self, rank: int, op_type: str, inputs: list[Any], outputs: list[Any], differentiable: bool, backward: bool
    ) -> None:
        if op_type == "ReadVariableOp" or not is_plain(outputs[0]):
            return
        if op_type in trace.COPIES and inputs:
            self._tracer.alias(rank, compat.number_of(outputs[0]), compat.number_of(inputs[0]))
            return
        in_loss = differentiable and trace.makes_the_loss(op_type, not outputs[0].ndim, [not t.ndim for t in inputs])
        if self._tracer.tracing or in_loss:
            place = self._places.here()
            self._tracer.op(rank, op_type, place, self._operands(inputs), self._operands(outputs), backward)

    def _operands(self, tensors: list[Any]) -> list[Operand]:
        return [
            Operand(compat.number_of(t), to_array(t), bool(self.sources(t) & WEIGHTS), bool(self.sources(t) & DATA))
            for t in tensors
            if is_plain(t)
        ]


def _eager(tensors: Any) -> list[Any]:
    return [tensor for tensor in tensors if isinstance(tensor, compat.EagerTensor)]


def _as_source(entry: Entry) -> int:
    own_bit = 1 << (FIRST_VARIABLE + entry.number)
    return own_bit | WEIGHTS if entry.trainable else own_bit


def _passed_on(op_type: str, sources: int, in_replica: bool) -> int:
    """What a forward op's results depend on, given what its operands do."""
    if op_type in trace.SIZES or "Random" in op_type:
        return 0
    still_own_gradient = in_replica and op_type in trace.SCALING + trace.COPIES
    return sources if still_own_gradient else sources & ~GRADIENT
