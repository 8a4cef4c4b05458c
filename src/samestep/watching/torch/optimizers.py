"""Tells the job's optimizers from those that a rank uses on the side, as for a linear probe."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from samestep.engines.lifecycle import LiveEngines
from samestep.engines.protocol import Engine, Naming
from samestep.engines.torch.optimizer import existing
from samestep.recording.store import digest
from samestep.watching.torch.scan import LEFT_OUT


class Standing(NamedTuple):
    is_the_jobs: bool
    first_step: int
    place: int  # among those that the script had made by then


class Optimizers:
    def __init__(self, naming: Naming) -> None:
        self._naming = naming
        self._live = LiveEngines()
        self._searched = False  # for optimizers that were made before watching began
        self._standings: weakref.WeakKeyDictionary[Any, Standing] = weakref.WeakKeyDictionary()
        self._late: weakref.WeakSet[Any] = weakref.WeakSet()  # made once the job was training
        self._votes: Counter[str] = Counter()

    def created(self, engine: Engine) -> None:
        if self.num_trained and not any(engine.optimizer is other.optimizer for other in self._live):
            self._late.add(engine.optimizer)
        self._live.add(engine)

    def _all(self) -> list[Engine]:
        if not self._searched:
            self._searched = True
            for engine in existing(self._naming):
                self._live.add(engine)
        return list(self._live)

    def __iter__(self) -> Iterator[Engine]:
        """Without those that are known to be on the side."""
        standings = ((engine, self._standings.get(engine.optimizer)) for engine in self._all())
        return (engine for engine, standing in standings if standing is None or standing.is_the_jobs)

    @property
    def num_trained(self) -> int:
        return sum(standing.is_the_jobs for standing in self._standings.values())

    def known(self, engine: Engine) -> Standing | None:
        return self._standings.get(engine.optimizer)

    def meet(
        self, engine: Engine, step: int, is_reduced: bool, all_arrive: Callable[[str], bool], is_split: bool = False
    ) -> Standing:
        """At its first update. `is_reduced`: a collective came between the last backward pass's start and now.

        The ranks of a split model have tensors of other shapes, so their first optimizer is taken for the job's.
        """
        self._live.add(engine)
        engines = self._all()
        is_the_jobs = (is_split and not self.num_trained) or self._is_the_jobs(engine, engines, is_reduced, all_arrive)
        if not is_the_jobs:
            LEFT_OUT["optimizers that only some ranks use, or that came late and share no gradient"] = None
        place = next(place for place, other in enumerate(engines) if other.optimizer is engine.optimizer)
        standing = self._standings[engine.optimizer] = Standing(is_the_jobs, step, place)
        return standing

    def _is_the_jobs(
        self, engine: Engine, engines: list[Engine], is_reduced: bool, all_arrive: Callable[[str], bool]
    ) -> bool:
        own = set(map(id, engine.parameters()))
        trained = [other for other in engines if (standing := self.known(other)) and standing.is_the_jobs]
        if any(id(parameter) in own for other in trained for parameter in other.parameters()):
            return True
        if trained and engine.optimizer in self._late and not is_reduced:
            return False
        shapes = str([tuple(parameter.shape) for parameter in engine.parameters()])
        self._votes[shapes] += 1
        # A rank that is sure votes too: another may have a side optimizer, and wait for it.
        is_sure = is_reduced and len(engines) == 1
        return all_arrive(f"{digest(shapes.encode())}/{self._votes[shapes]}") or is_sure
