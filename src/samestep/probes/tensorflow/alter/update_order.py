"""Makes a graph's update wait for all its gradients.

A reference variable is updated in place, and the backward pass may still be reading it. One device has that race too,
and it would make any two runs differ by chance.
"""

from typing import Any

import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.tensorflow import compat

WAITED = "each update waited for all its gradients, so that it could not overwrite a weight that was still being read"


def updates_after_gradients(session: Session) -> list[Patch]:
    def apply_gradients(original: Original, optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = list(grads_and_vars)
        if not compat.in_session_graph() or not any(_is_a_reference(variable) for _, variable in pairs):
            return original(optimizer, pairs, *args, **kwargs)
        session.note("altered", WAITED)
        with tf.control_dependencies([gradient.op for gradient, _ in pairs if hasattr(gradient, "op")]):
            return original(optimizer, pairs, *args, **kwargs)

    return [Patch(*compat.GRAPH_APPLY, apply_gradients)]


def _is_a_reference(variable: Any) -> bool:
    return variable.dtype != variable.dtype.base_dtype
