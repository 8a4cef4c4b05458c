"""Makes randomness that cannot be replayed the same on every rank and in the reference."""

from typing import Any

import torch

from samestep.probes.chance import Generators
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.draws import Feed, Kind
from samestep.recording import names
from samestep.recording.events import Match

ALMOST_ONE = 0.999  # a uniform draw that keeps every path, and still lies below 1


class FixedRandomness:
    def __init__(self, session: Session, generators: Generators, then: Feed | None) -> None:
        self._session = session
        self._generators = generators
        self._then = then
        session.note(
            "altered",
            "dropout was off, and NumPy's, Python's and single torch draws were equal on all ranks, "
            "because they could not be replayed",
        )

    def reseed(self, *_: Any) -> None:
        """Only after a loader's batch: with no loader, equal seeds would give every rank the same data."""
        self._generators.seed(self._session.step)

    def draw(self, key: str, kind: Kind, draw: torch.Tensor, possible: range | None) -> Match:
        with compat.unobserved():
            if kind == "dropout":
                draw.fill_(ALMOST_ONE if names.op_of(key) == "rand" else 1)
                return "equal"
            if draw.numel() == 1:
                lowest = possible.start if possible else 0
                draw.fill_(0.5 if draw.is_floating_point() else lowest)
                return "equal"
        return self._then(key, kind, draw, possible) if self._then else ""
