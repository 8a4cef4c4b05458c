"""Runs each tf.function eagerly and in float32, so that any value can be read or replaced at any point."""

import itertools
import threading
from typing import Any

import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.tensorflow import compat


class Functions:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread = threading.local()

    def patches(self) -> list[Patch]:
        tf.config.run_functions_eagerly(True)
        return [
            Patch(*compat.FUNCTION_CALL, self._call),
            Patch(*compat.GET_SEED, self._seed, serves="seeds that the replicas share"),
            *(Patch(*where, self._policy) for where in compat.POLICIES),
        ]

    def _call(self, original: Original, function: Any, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly() or not tf.distribute.has_strategy() or compat.replica() is None:
            return original(function, *args, **kwargs)
        outer = getattr(self._thread, "op_seeds", None)
        self._thread.op_seeds = itertools.count()
        try:
            return original(function, *args, **kwargs)
        finally:
            self._thread.op_seeds = outer

    def _seed(self, original: Original, op_seed: int | None) -> Any:
        """A function called inside a replica is a graph of its own, which numbers its random ops from zero.

        So with a global seed, every replica draws the same values there. Running eagerly must not hide that.
        """
        numbers = getattr(self._thread, "op_seeds", None)
        if op_seed is None and numbers and tf.executing_eagerly() and original(None) != (None, None):
            op_seed = next(numbers)
        return original(op_seed)

    def _policy(self, original: Original, policy: Any, name: Any) -> Any:
        if not str(name).endswith("float16"):
            return original(policy, name)
        self._session.note(
            "altered", f"{'mixed' if str(name).startswith('mixed_') else 'half'} precision ran in float32"
        )
        return original(policy, "float32")
