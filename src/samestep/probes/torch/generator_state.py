"""The global generators' part of a snapshot: a recording stores it, and a replay that starts from one loads it.

Torch's draws are replayed by value as well. Python's and NumPy's can be repeated only this way.
"""

import json
import random
from collections.abc import Callable

import numpy as np
import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.recording.events import GeneratorState


class GeneratorStates:
    def __init__(self, session: Session, after_loading: Callable[[], None] | None) -> None:
        self._session = session
        self._after_loading = after_loading

    def step_has_its_data(self, *_: object) -> None:
        """At a loader's batch or else on entering a model. A replay makes none of the draws that built the samples."""
        session = self._session
        if session.step == 1 or not session.observing or session.count(GeneratorState):
            return
        if not session.replaying:
            session.emit(GeneratorState(session.step, session.store.put(_saved())))
        elif session.begins_at_snapshot and (recorded := session.source.snapshot(session.step).generators):
            _load(session.store.get_bytes(recorded.stored))
            if self._after_loading:
                self._after_loading()


def _saved() -> bytes:
    with compat.unobserved():
        states = [random.getstate(), np.random.get_state(), torch.get_rng_state().numpy().tobytes().hex()]
    return json.dumps(states, default=np.ndarray.tolist).encode()


def _load(saved: bytes) -> None:
    (version, words, next_gaussian), of_numpy, of_torch = json.loads(saved)
    random.setstate((version, tuple(words), next_gaussian))
    np.random.set_state(tuple(of_numpy))
    with compat.unobserved():
        torch.set_rng_state(torch.tensor(list(bytes.fromhex(of_torch)), dtype=torch.uint8, device="cpu"))
