"""Records the steps of a script that trains through Session.run, by fetching more than it asked for."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import blob_of, is_plain, to_array, to_feed
from samestep.probes.tensorflow.observe import trace
from samestep.probes.tensorflow.observe.draws import Draws
from samestep.probes.tensorflow.observe.graph_run import ROUTING, GraphRun
from samestep.probes.tensorflow.observe.graphs import Derivation, Graphs
from samestep.probes.tensorflow.observe.norms import Norms
from samestep.probes.tensorflow.observe.trace import Operand, Tracer
from samestep.probes.tensorflow.observe.variables import Entry, Variables
from samestep.probes.tensorflow.places import Places
from samestep.probes.tensorflow.recorder import Held, Recorder
from samestep.recording.events import HALF_EPSILONS, Blob, Input, Moment, Normalise, Site
from samestep.recording.store import rows_of_input

if TYPE_CHECKING:
    from samestep.probes.tensorflow.alter.replay import Replay

BACKEND = "Session.run"
SILENT = ("Const", "VariableV2", "ReadVariableOp", "Switch", "RefSwitch", *trace.COPIES, *trace.SIZES)


class Sessions:
    def __init__(
        self,
        recorder: Recorder,
        places: Places,
        variables: Variables,
        graphs: Graphs,
        draws: Draws,
        norms: Norms,
        tracer: Tracer,
        replay: "Replay | None",
    ) -> None:
        self._recorder = recorder
        self._session = recorder.session
        self._places = places
        self._variables = variables
        self._graphs = graphs
        self._draws = draws
        self._norms = norms
        self._tracer = tracer
        self._replay = replay
        self._runs: dict[Any, GraphRun] = {}
        self._state: dict[Entry, Site | None] = {}

    def patches(self) -> list[Patch]:
        return [Patch(*compat.SESSION_RUN, self._run)]

    def _run(
        self, original: Original, client: Any, fetches: Any, feed_dict: Any = None, *args: Any, **more: Any
    ) -> Any:
        run = self._read(client.graph, fetches, feed_dict) if self._graphs.applications else None
        if run is None or not (run.derivations or run.applications):
            return original(client, fetches, feed_dict, *args, **more)
        recorder = self._recorder
        session = self._session
        session.note("library", "tensorflow-towers")
        if session.is_reference and run.world_size > 1:
            session.refuse(f"it still builds {run.world_size} towers")
        recorder.host(run.world_size, BACKEND)

        def evaluate(wanted: Any, feeds: Any = None) -> Any:
            return original(client, wanted, feeds)

        feeds = dict(feed_dict or {})
        wanted: list[Any] = []
        before: dict[str, Held] = {}
        if session.observing:
            self._learn_state(run)
            before = {} if recorder.began else self._variables_now(evaluate, "train")
            feeds, readers = self._feed(run, feeds)
            wanted = self._wanted(run) + readers
        try:
            self._aim_taps(run)
            result, fetched = original(client, [fetches, wanted], feeds, *args, **more)
            if session.observing:
                self._record(run, {id(item): value for item, value in zip(wanted, fetched)})
            else:
                for application in run.applications:
                    recorder.note_update(application.engine, None, application.site)
            return result
        finally:
            for tap in self._draws.taps:
                tap.rank = None
            recorder.close_run(lambda: before, lambda: self._variables_now(evaluate, "updated"))

    def _read(self, graph: Any, fetches: Any, feeds: Any) -> GraphRun:
        def op_of(item: Any) -> Any:
            element = graph.as_graph_element(item)
            return element if isinstance(element, tf.Operation) else element.op

        with graph.as_default():
            wanted = frozenset(map(op_of, compat.fetched(fetches)))
        fed = frozenset(op_of(key) for key in feeds or () if isinstance(key, (str, tf.Tensor)))
        if (wanted, fed) not in self._runs:
            draws = {tap.op for tap in self._draws.taps}
            self._runs[wanted, fed] = GraphRun(self._graphs, self._variables.by_op, draws, wanted, set(fed))
        return self._runs[wanted, fed]

    def _learn_state(self, run: GraphRun) -> None:
        for application in run.applications:
            for entry in application.trained:
                entry.is_trained = True
        for entry, site in run.state.items():
            self._state[entry] = site or self._state.get(entry) or entry.written_at

    def _variables_now(self, evaluate: Callable[..., Any], moment: Moment) -> dict[str, Held]:
        """In a run of its own, or the values would race with the update. A replay then gets the recorded ones."""
        variables = [entry.variable() for entry in self._state]
        held = {
            entry.name: Held([to_array(value).copy()], entry.kind, site)
            for (entry, site), value in zip(self._state.items(), evaluate(variables))
        }
        recorded = [
            (variable, array)
            for entry, variable in zip(self._state, variables)
            if self._replay and (array := self._replay.weights(0, entry.name, moment, variable.shape)) is not None
        ]
        # Feeding the initializer adds no op, so a finalized graph allows it.
        evaluate([v.initializer for v, _ in recorded], {v.initializer.inputs[1]: array for v, array in recorded})
        return held

    def _feed(self, run: GraphRun, feeds: dict[Any, Any]) -> tuple[dict[Any, Any], list[Any]]:
        """A replay's feeds, and the readers that must run all the same, so that epochs end where they would."""
        if not self._replay or not run.sources:
            return feeds, []
        graph = run.sources[0][0].graph
        readers = []
        feeds = {graph.as_graph_element(key) if isinstance(key, str) else key: value for key, value in feeds.items()}
        for tensor, rank, key in run.sources:
            own = to_array(feeds[tensor]) if tensor in feeds else None
            array = self._replay.source(rank, key, self._recorder.count("fed", rank, key), own, tensor.shape)
            if array is not None:
                if own is None:
                    readers.append(tensor.op)
                feeds[tensor] = to_feed(array)
        return feeds, readers

    def _aim_taps(self, run: GraphRun) -> None:
        members = set(run.forward)
        taps = [tap for tap in self._draws.taps if tap.op in members and self._session.observing]
        for tap, rank, key in run.keyed((tap, tap.op, tap.place.key) for tap in taps):
            tap.rank, tap.key = rank, key

    def _entrances(self, run: GraphRun) -> list[tuple[tuple[Any, Any], int, str]]:
        """One device has no towers to enter, so the reference looks where the ranks did."""
        if self._replay and self._session.is_reference:
            return [use for use in run.uses_of_data if self._replay.knows(use[2])]
        return [use for use in run.uses_of_data if run.enters_a_tower(use[0][1])]

    def _traced(self, run: GraphRun) -> list[Any]:
        """Every op in a traced step, and otherwise those that make the loss."""
        if not self._tracer.tracing:
            return [op for op in run.forward if op in run.differentiable and _is_readable(op) and _makes_the_loss(op)]
        backward = [op for op in run.ops if run.derivation_of(op)]
        readable = filter(_is_readable, run.forward + backward)
        # Cutting the batch is no difference.
        return [op for op in readable if op in run.differentiable or op.type not in ROUTING]

    def _wanted(self, run: GraphRun) -> list[Any]:
        members = set(run.forward)
        wanted = [tensor for tensor, _, _ in run.sources] + [use[0][1] for use in self._entrances(run)]
        wanted += [norm.shape for norm in self._norms.in_graphs if norm.output.op in members]
        wanted += [t for op in self._traced(run) for t in [*op.inputs, *op.outputs] if _can_fetch(t)]
        for derivation in run.derivations:
            wanted += [*derivation.losses, *derivation.gradients.values()]
        for application in run.applications:
            wanted += application.engine.needs()
        return list({id(item): item for item in wanted}.values())

    def _record(self, run: GraphRun, fetched: dict[int, Any]) -> None:
        self._record_inputs(run, fetched)
        self._record_norms(run, fetched)
        self._record_ops(run, fetched)
        for derivation in run.derivations:
            self._record_backward(run, derivation, fetched)
        for application in run.applications:
            engine = application.engine.as_run(lambda tensor: fetched.get(id(tensor), tensor))
            self._recorder.note_update(engine, self._places.made_at(engine.optimizer), application.site)
            self._recorder.note_gradients(engine)

    def _record_norms(self, run: GraphRun, fetched: dict[int, Any]) -> None:
        members = set(run.forward)
        for norm in self._norms.in_graphs:
            if norm.output.op in members:
                rows = int(fetched[id(norm.shape)][0])
                event = Normalise(self._session.step, norm.key, norm.name, rows, norm.sites)
                self._recorder.add(run.rank(norm.output.op) or 0, event)

    def _record_backward(self, run: GraphRun, derivation: Derivation, fetched: dict[int, Any]) -> None:
        first = derivation.losses[0]
        ranks = run.ranks(first.op)
        loss = float(sum(to_array(fetched[id(tensor)]).sum() for tensor in derivation.losses))
        found = {}
        if len(ranks) == 1:  # a loss of all the towers together has no part that is one rank's own
            found = {entry.name: to_array(fetched[id(gradient)]) for entry, gradient in derivation.gradients.items()}
            self._recorder.shares[ranks[0]].clip_site = run.clip_site(derivation)
        for rank in ranks:
            op = self._tracer.producer(rank, _origin(first).name)
            self._recorder.backward(rank, loss, derivation.place.site, op, found)

    def _record_inputs(self, run: GraphRun, fetched: dict[int, Any]) -> None:
        recorder = self._recorder
        step = self._session.step
        for (op, tensor), rank, key in self._entrances(run):
            array = to_array(fetched[id(tensor)])
            index = recorder.count(Input, rank, key)
            match = self._replay.verify(rank, key, index, array) if self._replay else ""
            site, rows = run.place(op).site, rows_of_input(array)
            recorder.add(rank, Input(step, key, self._keep(array), site, True, match=match, rows=rows))
        for tensor, rank, key in run.sources:
            array = to_array(fetched[id(tensor)])
            index = recorder.count(Input, rank, key)
            # A plain number is never replaced: it may be a count of the script's own data, or of its towers.
            unmatched = self._replay and not array.ndim and self._replay.may_matter(rank, key, index, array)
            site = run.place(tensor.op).site
            recorder.add(
                rank, Input(step, key, self._keep(array), site, bool(unmatched), match="differs" if unmatched else "")
            )

    def _keep(self, array: np.ndarray) -> Blob:
        if not self._replay:
            self._session.store.put(array)
        return blob_of(array)

    def _record_ops(self, run: GraphRun, fetched: dict[int, Any]) -> None:
        def operands(tensors: Any) -> list[Operand]:
            return [
                Operand(_origin(t).name, to_array(fetched[id(t)]), t.op in run.differentiable, t.op in run.from_data)
                for t in tensors
                if id(t) in fetched and is_plain(t)
            ]

        for op in self._traced(run):
            place = run.place(op)._replace(layer=op.name)
            backward = run.derivation_of(op) is not None
            for rank in run.ranks(op):
                self._tracer.op(rank, op.type, place, operands(op.inputs), operands(op.outputs), backward)
        halves = (
            HALF_EPSILONS.get(t.dtype.name, 0) for op in run.forward if op in run.differentiable for t in op.outputs
        )
        self._recorder.epsilon = max([self._recorder.epsilon, *halves])


def _is_readable(op: Any) -> bool:
    if not op.outputs or not is_plain(op.outputs[0]) or op.type in SILENT or not op.graph.is_fetchable(op):
        return False
    return op.type == "Merge" or all(op.graph.is_fetchable(tensor) for tensor in op.inputs)


def _makes_the_loss(op: Any) -> bool:
    return trace.makes_the_loss(op.type, op.outputs[0].shape.rank == 0, [t.shape.rank == 0 for t in op.inputs])


def _can_fetch(tensor: Any) -> bool:
    return is_plain(tensor) and tensor.graph.is_fetchable(tensor) and not tensor.op.type.endswith("Switch")


def _origin(tensor: Any) -> Any:
    while tensor.op.type in trace.COPIES:
        tensor = tensor.op.inputs[0]
    return tensor
