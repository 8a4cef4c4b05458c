"""Notes what goes into a graph for Session.run as it is built: where each op was made, gradients and updates."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.engines.tensorflow.optimizer import GraphOptimizer
from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import scale_gradients
from samestep.probes.tensorflow.observe.variables import Entry, Variables
from samestep.probes.tensorflow.places import Place, Places
from samestep.recording.events import Site


@dataclass(frozen=True)
class Derivation:
    """One call that adds a backward pass to the graph."""

    losses: list[Any]
    gradients: dict[Entry, Any]
    place: Place
    ops: set[Any]  # those that it added

    @property
    def outputs(self) -> list[Any]:
        """The gradients as plain tensors: of a sparse one, its values."""
        return [getattr(gradient, "values", gradient) for gradient in self.gradients.values()]


@dataclass(frozen=True)
class Application:
    """One optimizer's update."""

    engine: GraphOptimizer
    trained: list[Entry]
    site: Site | None


class Graphs:
    def __init__(self, session: Session, places: Places, variables: Variables) -> None:
        self._session = session
        self.places: dict[Any, Place] = {}
        self.derivations: list[Derivation] = []
        self.applications: list[Application] = []
        self._places = places
        self._variables = variables

    def patches(self) -> list[Patch]:
        return [Patch(*compat.GRAPH_GRADIENTS, self._derive)]

    def __call__(self, op_type: str, inputs: Any, attrs: Any, outputs: Any, op_name: Any, graph: Any = None) -> None:
        if graph is not None and compat.in_session_graph():
            self.places[outputs[0].op if outputs else graph.get_operation_by_name(op_name)] = self._places.here()

    def _named(self, pairs: Any) -> dict[Entry, Any]:
        found = ((self._variables.find(variable), gradient) for gradient, variable in pairs)
        return {entry: gradient for entry, gradient in found if entry and gradient is not None}

    def _derive(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if not compat.in_session_graph():
            return original(*args, **kwargs)
        given = bind(original, args, kwargs).arguments
        losses = tf.nest.flatten(given["ys"])
        before = len(self.places)
        result = original(*args, **kwargs)
        if self._named(zip(result, tf.nest.flatten(given["xs"]))):
            result = scale_gradients(result, self._session.changes.gradient_factor)
        if found := self._named(zip(result, tf.nest.flatten(given["xs"]))):
            added = set(list(self.places)[before:])
            self.derivations.append(Derivation(losses, found, self._places.here(), added))
        return result

    def add_update(self, engine: GraphOptimizer) -> None:
        trained = self._variables.entries_of(engine.parameters())
        self.applications.append(Application(engine, trained, self._places.here().site))
