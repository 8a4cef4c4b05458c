"""Randomness that no probe can record: Python's and NumPy's."""

import random
from collections import deque
from typing import Any

import numpy as np

from samestep.probes.patch import Original, Patch

MAX_GENERATORS = 16


class Generators:
    """The global generators, and the last few that the script made."""

    def __init__(self) -> None:
        self._made: deque[Any] = deque(maxlen=MAX_GENERATORS)
        self._num_made = 0

    def patches(self) -> list[Patch]:
        def default_rng(original: Original, *args: Any, **kwargs: Any) -> Any:
            return self._keep(original(*args, **kwargs))

        def seed(original: Original, generator: random.Random, *args: Any, **kwargs: Any) -> None:
            original(self._keep(generator), *args, **kwargs)

        return [Patch("numpy.random", "default_rng", default_rng), Patch("random", "Random.__init__", seed)]

    def _keep(self, generator: Any) -> Any:
        if not isinstance(generator, random.SystemRandom):
            self._made.append(generator)
            self._num_made += 1
        return generator

    def fingerprint(self) -> int:
        """Changes whenever one of them is used."""
        _, keys, position, *_ = np.random.get_state()
        made = [
            rng.getstate()[1] if isinstance(rng, random.Random) else repr(rng.bit_generator.state) for rng in self._made
        ]
        return hash((random.getstate()[1], np.asarray(keys).tobytes(), position, self._num_made, *made))

    def seed(self, seed: int) -> None:
        random.seed(seed)
        np.random.seed(seed)
        for rng in list(self._made):
            if isinstance(rng, random.Random):
                rng.seed(seed)
            else:
                rng.bit_generator.state = type(rng.bit_generator)(seed).state
