"""Notes what goes into a graph for Session.run as it is built: where each op was made, gradients and updates."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.probes.patch import Original, Patch, bind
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


@dataclass(frozen=True)
class Application:
    """One optimizer's update."""

    op: Any
    optimizer: Any
    gradients: dict[Entry, Any]
    site: Site | None


class Graphs:
    def __init__(self, places: Places, variables: Variables, gradient_factor: float) -> None:
        self._gradient_factor = gradient_factor
        self.places: dict[Any, Place] = {}
        self.derivations: list[Derivation] = []
        self.applications: list[Application] = []
        self._places = places
        self._variables = variables

    def patches(self) -> list[Patch]:
        return [
            Patch(*compat.GRAPH_GRADIENTS, self._derive),
            Patch(*compat.GRAPH_APPLY, self._apply),
            *(Patch(*where, self._apply_in_keras) for where in compat.UPDATES),
        ]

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
            result = scale_gradients(result, self._gradient_factor)
        if found := self._named(zip(result, tf.nest.flatten(given["xs"]))):
            added = set(list(self.places)[before:])
            self.derivations.append(Derivation(losses, found, self._places.here(), added))
        return result

    def _apply(self, original: Original, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        return self._note(optimizer, pairs, original(optimizer, pairs, *args, **kwargs))

    def _apply_in_keras(
        self, original: Original, optimizer: Any, scope: Any, pairs: Any, *args: Any, **more: Any
    ) -> Any:
        pairs = list(pairs)
        return self._note(optimizer, pairs, original(optimizer, scope, pairs, *args, **more))

    def _note(self, optimizer: Any, pairs: list[Any], result: Any) -> Any:
        if compat.in_session_graph() and result is not None:
            op = result if isinstance(result, tf.Operation) else result.op
            self.applications.append(Application(op, optimizer, self._named(pairs), self._places.here().site))
        return result
