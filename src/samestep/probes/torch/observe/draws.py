"""Records what each random op returned."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch

from samestep.engines.lifecycle import LiveEngines
from samestep.probes.pacing import Pacer
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.tensors import blob_of
from samestep.recording.events import Draw, Match
from samestep.recording.store import describe

NUMPY_DRAWS = ("randn", "normal", "standard_normal", "rand", "random", "uniform", "randint", "binomial")
Kind = Literal["dropout", "noise", "order"]
# Changes a draw in place, given its key, kind and possible values, and says how it relates to the recording.
Feed = Callable[[str, Kind, torch.Tensor, range | None], Match]


class Draws:
    def __init__(self, session: Session, engines: LiveEngines, pacer: Pacer, feed: Feed | None) -> None:
        self._session = session
        self._engines = engines
        self._pacer = pacer
        self._feed = feed

    @property
    def _training_began(self) -> bool:
        """A script that updates its weights by hand has no optimizer to show it."""
        return len(self._engines) > 0 or self._has_stepped or self._pacer.latest is not None

    @property
    def _has_stepped(self) -> bool:
        return self._session.step > self._session.plan.start_step

    def patches(self) -> list[Patch]:
        return [Patch("numpy.random", name, self._numpy) for name in NUMPY_DRAWS]

    def _numpy(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """NumPy's global draws are not replayed, but ranks that share them can be told."""
        session = self._session
        result = original(*args, **kwargs)
        if isinstance(result, np.ndarray) and result.size > 1 and session.observing and self._training_began:
            site = session.sites.here()
            constant = bool((result == result.flat[0]).all())
            session.emit(
                Draw(session.step, f"{site}|numpy", describe(result), site, "noise", "", constant, session.tower)
            )
        return result

    def drawn(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        session = self._session
        name = compat.op_name(op)
        # Earlier draws initialise weights and build data, and both are replayed by other means.
        initialises = not len(self._engines) and not self._has_stepped and name.endswith("_")
        if not session.modules and (initialises or not self._training_began):
            return result
        if name == "native_dropout":  # CUDA's dropout returns the output and the mask
            output, mask = result
            self._record(name, "dropout", mask)
            if self._feed and args[2] is not False and args[1] < 1:
                with compat.unobserved():
                    output.copy_(args[0] * mask / (1 - args[1]))
        elif isinstance(result, torch.Tensor) and not result.is_meta and compat.local(result) is result:
            self._record(name, self._kind(name, result), result, _possible_values(name, args))
        return result

    def _kind(self, name: str, draw: torch.Tensor) -> Kind:
        if name == "randperm":
            return "order"
        # Stochastic depth keeps or drops each sample's whole branch.
        one_for_each_sample = self._session.modules and draw.dim() > 1 and draw.numel() == len(draw)
        if name == "bernoulli_" or (one_for_each_sample and name in ("rand", "bernoulli")):
            return "dropout"
        return "noise"

    def _record(self, name: str, kind: Kind, draw: torch.Tensor, possible: range | None = None) -> None:
        session = self._session
        site = session.sites.here()
        # One rank alone may sample from the model, through the same line of the user's as training goes through.
        key = f"{site}|{name}" if torch.is_grad_enabled() else f"{site}|no_grad|{name}"
        match = self._feed(key, kind, draw, possible) if self._feed else ""
        blob, array = blob_of(draw)
        if not session.replaying:
            session.store.put(array, blob.digest)
        constant = not array.size or bool((array == array.flat[0]).all())
        module = session.modules[-1] if session.modules else ""
        session.emit(Draw(session.step, key, blob, site, kind, module, constant, session.tower, match))


def _possible_values(name: str, args: tuple[Any, ...]) -> range | None:
    bounds = [value for value in args if isinstance(value, int)]
    return range(*bounds) if bounds and name in ("randint", "randint_like") else None
