"""How long the ranks stay one model taking one step, and what ends that."""

import math
from dataclasses import dataclass
from functools import cached_property

from samestep.analysis import collectives, efforts, gradients, replicas
from samestep.analysis.replicas import Drift
from samestep.analysis.split import Split
from samestep.recording.events import Backward, Pulse, Update
from samestep.recording.reader import Recording


@dataclass(frozen=True)
class Agreement:
    ranks: Recording
    watched: bool = False  # a few steps of a real run, not all of a short one

    @cached_property
    def split(self) -> Split:
        return Split(self.ranks.ranks)

    @cached_property
    def steps(self) -> list[int]:
        return replicas.steps(self.ranks)

    @cached_property
    def finished_steps(self) -> set[int]:
        """A watched step may end in a pulse, and not in an update."""
        return {*self.steps, *(pulse.step for pulse in self.ranks.everywhere(Pulse))}

    @cached_property
    def mismatch(self) -> collectives.Mismatch | None:
        return collectives.first_mismatch(self.ranks)

    @cached_property
    def corruption(self) -> collectives.Corruption | None:
        return collectives.first_corruption(self.ranks)

    @cached_property
    def skip(self) -> efforts.Omission | None:
        return efforts.first_skip(self.ranks)

    @cached_property
    def non_finite_step(self) -> int | None:
        return replicas.first_non_finite(self.ranks)

    @cached_property
    def finite_until(self) -> float:
        """The first step whose gradient holds a NaN or Inf. A loss alone may be skipped, and harms no later step."""
        updates = (update for update in self.ranks.everywhere(Update) if not update.skipped)
        return min((u.step for u in updates if not gradients.is_finite(gradients.own_gradient(u))), default=math.inf)

    @cached_property
    def drift(self) -> Drift | None:
        """The first step that the ranks begin from different values, harmless ones aside."""
        unread = self.unread_start.names if self.unread_start else ()
        return self._first_drift(harmless=self._overwritten.union(unread))

    @cached_property
    def unread_start(self) -> Drift | None:
        """Copies that start apart and stay so, in tensors that training does not read."""
        lasting = self._never_read_apart - self._overwritten
        for drift in self._drifts:
            unread = drift.without(set(drift.names) - lasting)
            if names := replicas.apart_from_the_start(self.ranks, unread):
                return drift.without(set(drift.names) - set(names))
        return None

    @cached_property
    def sound_until(self) -> float:
        """The first step at which the ranks are no longer one model taking one step."""
        ends = (self.mismatch, self.skip, self._first_drift(harmless=self._never_read_apart), self.corruption)
        return min((end.step for end in ends if end), default=math.inf)

    @property
    def comparable_until(self) -> float:
        return min(self.finite_until, self.sound_until)

    @property
    def last_comparable_step(self) -> int:
        return int(min(self.steps[-1], self.comparable_until))

    @cached_property
    def _drifts(self) -> list[Drift]:
        # A run that ends before any backward pass may not have got to the wrapper that evens its copies out.
        trained = self.watched or bool(self.ranks.everywhere(Backward)) or bool(self.ranks.everywhere(Update))
        return list(replicas.drifts(self.ranks, *replicas.MOMENTS)) if trained else []

    @cached_property
    def _never_read_apart(self) -> set[str]:
        """The tensors whose copies differ at some step, though never at one that reads them."""
        finished = [drift for drift in self._drifts if drift.step in self.steps]
        read = {name for drift in finished for name in set(drift.names) - replicas.unread(self.ranks, drift.step)}
        return {name for drift in finished for name in drift.names} - read

    @cached_property
    def _overwritten(self) -> set[str]:
        """Those of them that end up equal."""
        last_apart = {name: drift.step for drift in self._drifts for name in drift.names}
        last_seen = {name: step for step in self.steps for name in replicas.in_use(self.ranks.ranks[0], step)}
        return {name for name in self._never_read_apart if last_seen.get(name, 0) > last_apart[name]}

    def _first_drift(self, harmless: set[str]) -> Drift | None:
        remaining = (drift.without(harmless) for drift in self._drifts)
        return next((drift for drift in remaining if drift.values), None)
