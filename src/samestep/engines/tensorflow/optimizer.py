"""The optimizers of Keras, tf-keras and tf.compat.v1, whether they update at once or in a graph for Session.run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.engines.lifecycle import Lifecycle
from samestep.engines.protocol import Engine, Slots, Tensor
from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.recording.events import GroupSettings

Pairs = Sequence[tuple[Tensor, Tensor]]  # a gradient, and its variable


def attach(lifecycle: Lifecycle) -> list[Patch]:
    def added_to_graph(optimizer: Any, pairs: Pairs, result: Any) -> Any:
        if compat.in_session_graph() and result is not None:
            op = result if isinstance(result, tf.Operation) else result.op
            lifecycle.created(GraphOptimizer(optimizer, lifecycle.naming, _with_gradient(pairs), op))
        return result

    def apply_gradients(original: Original, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        return added_to_graph(optimizer, pairs, original(optimizer, pairs, *args, **kwargs))

    def update(original: Original, optimizer: Any, strategy: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(pairs)
        if compat.in_session_graph():
            return added_to_graph(optimizer, pairs, original(optimizer, strategy, pairs, *args, **kwargs))
        with lifecycle.update(KerasOptimizer(optimizer, lifecycle.naming, _with_gradient(pairs))):
            return original(optimizer, strategy, pairs, *args, **kwargs)

    return [Patch(*compat.GRAPH_APPLY, apply_gradients), *(Patch(*where, update) for where in compat.UPDATES)]


def _with_gradient(pairs: Pairs) -> Pairs:
    return [(gradient, variable) for gradient, variable in pairs if gradient is not None]


@dataclass(eq=False)
class KerasOptimizer(Engine):
    """An optimizer is given its variables with each update, so this is a view of one update."""

    pairs: Pairs = ()

    def parameters(self) -> list[Tensor]:
        return [variable for _, variable in self.pairs]

    def _named_gradients(self) -> list[tuple[str, Tensor]]:
        names = {id(variable): name for name, variable in self.weights().items()}
        return [(names[id(variable)], gradient) for gradient, variable in self.pairs if id(variable) in names]

    def gradients(self) -> dict[str, list[Tensor]]:
        found: dict[str, list[Tensor]] = {}
        for name, gradient in self._named_gradients():
            copies = compat.replica_values(gradient)
            if name in found:  # a variable that is listed twice is updated twice
                copies = [tf.add(earlier, copy) for earlier, copy in zip(found[name], copies)]
            found[name] = copies
        return found

    def state(self) -> dict[str, Slots]:
        """Each weight also shows what all of them share, such as the count of steps."""
        shared = compat.shared_slots(self.optimizer)
        return {name: {**compat.slots_of(self.optimizer, weight), **shared} for name, weight in self.weights().items()}

    def settings(self) -> GroupSettings:
        rate = compat.learning_rate(self.optimizer)
        return ({} if rate is None else {"lr": float(tf.convert_to_tensor(rate))},)

    def load(self, state: Mapping[str, Slots] | None, settings: GroupSettings) -> bool:
        """Only into slots that exist. A schedule's rate cannot be set, but follows the loaded count of steps."""
        if not tf.executing_eagerly() or (state is not None and not self._load_state(state)):
            return False
        if settings != self.settings() and len(settings) == 1 and "lr" in settings[0]:
            compat.set_learning_rate(self.optimizer, settings[0]["lr"])
        return settings == self.settings()

    def _load_state(self, state: Mapping[str, Slots]) -> bool:
        held = self.state()
        if _shapes(state) != _shapes(held):
            return False
        for name, slots in held.items():
            for slot in slots:
                variable: Tensor = slots[slot]
                variable.assign(tf.cast(state[name][slot], variable.dtype))
        return True


def _shapes(state: Mapping[str, Slots]) -> dict[tuple[str, str], tuple[int, ...] | None]:
    return {
        (name, slot): None if value is None else tuple(np.shape(value))
        for name, slots in state.items()
        for slot, value in slots.items()
    }


def _itself(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(eq=False)
class GraphOptimizer(KerasOptimizer):
    """An update that happens each time Session.run executes `op`. Its tensors have values only in such a run."""

    op: Any = None
    value_of: Callable[[Tensor], Any] = _itself

    def needs(self) -> list[Tensor]:
        """What a run must fetch for `as_run`."""
        gradients = list(dict(self._named_gradients()).values())
        rate = compat.learning_rate(self.optimizer)
        return [*gradients, rate] if tf.is_tensor(rate) else gradients

    def as_run(self, value_of: Callable[[Tensor], Any]) -> "GraphOptimizer":
        return replace(self, value_of=value_of)

    def gradients(self) -> dict[str, list[Tensor]]:
        return {name: [self.value_of(gradient)] for name, gradient in dict(self._named_gradients()).items()}

    def settings(self) -> GroupSettings:
        rate = compat.learning_rate(self.optimizer)
        if tf.is_tensor(rate):
            rate = self.value_of(rate)
        return ({} if rate is None or tf.is_tensor(rate) else {"lr": float(rate)},)
