"""Reads the towers out of the part of a graph that one Session.run executes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import tensorflow as tf

from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import is_plain
from samestep.probes.tensorflow.observe import trace
from samestep.probes.tensorflow.observe.graphs import Derivation, Graphs
from samestep.probes.tensorflow.observe.variables import Entry
from samestep.probes.tensorflow.places import Place
from samestep.recording.events import Site

SOURCES = ("Placeholder", "IteratorGetNext", "MultiDeviceIteratorGetNext", "QueueDequeue", "Unstage", "ReaderRead")
CALLBACKS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
ROUTING = ("Split", "SplitV", "StridedSlice", "Slice", "Unpack", "Identity")
WRITES = ("Assign", "Scatter", "ResourceScatter", "StridedSliceAssign", "ResourceStridedSliceAssign")


def upstream(starts: Iterable[Any], parents: Callable[[Any], Iterable[Any]]) -> list[Any]:
    """The ops that `starts` need, in the order in which they were made."""
    found = set()
    pending = list(starts)
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += parents(op)
    return sorted(found, key=compat.number_of)


class GraphRun:
    """The ops of one Session.run, and the rank that each works for.

    A rank is a device that computes with the weights or, with no devices named, one turn of a loop of gradients.
    """

    def __init__(
        self, graphs: Graphs, variables: dict[Any, Entry], draws: set[Any], wanted: Any, fed: set[Any]
    ) -> None:
        self._graphs = graphs
        self._variables = variables
        self._draws = draws
        self._fed = fed
        self.ops = upstream(wanted, lambda op: [*self._operands(op), *op.control_inputs])
        members = set(self.ops)
        self._cached_batches = self._find_cached_batches()
        self.applications = [entry for entry in graphs.applications if entry.engine.op in members]
        self.derivations = [entry for entry in graphs.derivations if any(t.op in members for t in entry.outputs)]
        losses = [loss.op for entry in self.derivations for loss in entry.losses]
        self.forward = upstream(losses, lambda op: [] if self._is_source(op) else self._operands(op))
        self.differentiable = self._downstream(lambda op: op in variables and variables[op].trainable, "StopGradient")
        self.from_data = self._downstream(lambda op: self._is_source(op) or op in draws)

    def _find_cached_batches(self) -> set[Any]:
        """Some scripts load their data into local variables, and read each batch from there."""
        if not self.ops:
            return set()
        local = {variable.op for variable in self.ops[0].graph.get_collection("local_variables")}
        return {op for op in local if op in self._variables and not self._variables[op].trainable}

    def place(self, op: Any) -> Place:
        return self._graphs.places.get(op, Place())

    def _operands(self, op: Any) -> list[Any]:
        return [] if op in self._fed else [tensor.op for tensor in op.inputs]

    def _is_source(self, op: Any) -> bool:
        if len(op.inputs) == 1 and op.inputs[0].op in self._cached_batches:
            return op.type in ("Identity", "ReadVariableOp")
        if op.type in CALLBACKS and op not in self._draws:
            return not any(parent in self._variables for parent in upstream([op], self._operands))
        return op in self._fed or (op.type.startswith(SOURCES) and op.type != "PlaceholderWithDefault")

    def _downstream(self, begins: Callable[[Any], bool], *barriers: str) -> set[Any]:
        found: set[Any] = set()
        for op in sorted({*self.ops, *self.forward}, key=compat.number_of):  # a gradient need not use its loss
            passes = op.type not in trace.SIZES + barriers and self.derivation_of(op) is None
            if begins(op) or (passes and any(tensor.op in found for tensor in op.inputs)):
                found.add(op)
        return found

    def derivation_of(self, op: Any) -> Derivation | None:
        return next((entry for entry in self.derivations if op in entry.ops), None)

    @cached_property
    def _anchors(self) -> dict[Any, int]:
        """The ops whose rank is given outright."""
        return self._anchors_by_device() or self._anchors_by_turn()

    def _anchors_by_device(self) -> dict[Any, int]:
        busy = [op for op in self.forward if op in self.differentiable and op in self.from_data]
        # An embedding's lookup is placed beside its table, whichever tower it works for.
        placed = [op for op in busy if not compat.is_colocated(op) and op.type not in trace.COPIES]
        specs = {op: tf.DeviceSpec.from_string(op.device) for op in placed}
        for kind in ("GPU", "CPU"):
            indices = {op: spec.device_index or 0 for op, spec in specs.items() if spec.device_type == kind}
            if len(devices := sorted(set(indices.values()))) > 1:
                return {op: devices.index(index) for op, index in indices.items()}
        return {}

    def _anchors_by_turn(self) -> dict[Any, int]:
        turns: Counter[str] = Counter()
        anchors = {}
        for entry in self.derivations:
            anchors[entry.losses[0].op] = turns[entry.place.key]
            turns[entry.place.key] += 1
        return anchors

    @cached_property
    def world_size(self) -> int:
        return max(self._anchors.values(), default=0) + 1

    @cached_property
    def _served(self) -> dict[Any, set[int]]:
        served: dict[Any, set[int]] = defaultdict(set)
        for op in reversed(self.forward):
            if op in self._anchors:
                served[op] = {self._anchors[op]}
            for parent in self._operands(op):
                served[parent] |= served[op]
        return served

    def rank(self, op: Any) -> int | None:
        """The one rank that an op works for, if there is one."""
        if (derivation := self.derivation_of(op)) is not None:
            op = derivation.losses[0].op
        if self.world_size == 1:
            return 0
        served = self._served.get(op, ())
        return next(iter(served)) if len(served) == 1 else None

    def ranks(self, op: Any) -> list[int]:
        rank = self.rank(op)
        return list(range(self.world_size)) if rank is None else [rank]

    def keyed(self, items: Iterable[tuple[Any, Any, str]]) -> list[tuple[Any, int, str]]:
        """For (item, op, key): the item, its rank, and the key made unique within the rank. Rank 0 has shared ones."""
        counts: Counter[tuple[int, str]] = Counter()
        found = []
        for item, op, key in items:
            rank = self.rank(op) or 0
            found.append((item, rank, f"{key}|{counts[rank, key]}"))
            counts[rank, key] += 1
        return found

    @cached_property
    def sources(self) -> list[tuple[Any, int, str]]:
        """The tensors through which data enters the graph."""
        tensors = [t for op in self.forward if self._is_source(op) for t in op.outputs]
        usable = [t for t in tensors if (is_plain(t) or t.dtype == tf.string) and t.graph.is_feedable(t)]
        return self.keyed((t, t.op, f"{self.place(t.op).site}|source") for t in usable if t.graph.is_fetchable(t))

    @cached_property
    def uses_of_data(self) -> list[tuple[tuple[Any, Any], int, str]]:
        """Each (op, tensor) where a rank computes with data that the weights have not touched."""
        return self.keyed(
            ((op, tensor), op, f"{self.place(op).key}|{op.type}")
            for op in self.forward
            if op.type not in ROUTING + trace.SIZES and self.rank(op) is not None and op not in self._draws
            for tensor in op.inputs
            if tensor.op in self.from_data and tensor.op not in self.differentiable and tensor.shape.rank != 0
            if is_plain(tensor) and tensor.graph.is_fetchable(tensor)
        )

    def enters_a_tower(self, tensor: Any) -> bool:
        while tensor.op.type in ROUTING and self.rank(tensor.op) is not None:
            tensor = tensor.op.inputs[1 if tensor.op.type == "Split" else 0]  # Split takes its axis first
        return self._is_source(tensor.op) or self.rank(tensor.op) is None

    @cached_property
    def state(self) -> dict[Entry, Site | None]:
        """The variables that a loss depends on, or that the data flows into, with the line that last writes each."""
        found: dict[Entry, Site | None] = {self._variables[op]: None for op in self.forward if op in self._variables}
        found.update({entry: None for application in self.applications for entry in application.trained})
        for op in self.ops:
            entry = self._variables.get(op.inputs[0].op) if op.type.startswith(WRITES) and op.inputs else None
            if entry and (entry in found or (op in self.from_data and entry.variable().shape.rank)):
                found[entry] = self.place(op).site
        return found

    def clip_site(self, derivation: Derivation) -> Site | None:
        """Where a tower's own gradient is clipped, before it meets any other's."""
        pending = derivation.outputs
        members = set(self.ops)
        while pending:
            for op in members.intersection(pending.pop().consumers()):
                if self.place(op).purpose == "clip":
                    return self.place(op).site
                if op.type in trace.SCALING + trace.COPIES:
                    pending += op.outputs
        return None
