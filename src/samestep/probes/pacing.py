"""How far a recording runs, and which batches of a long pass it leaves out."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from samestep.probes.session import Session
from samestep.recording.events import Saved, Scored, Skip, Update
from samestep.recording.store import digest

TAIL_STEPS = 2  # kept at the end of a shortened pass, where the last, uneven batch is
MAX_EXTRA_STEPS = 40  # loader workers fetch ahead, so an epoch's tail can be this far off
MAX_STEPS_TO_HANG = 150  # bounds the wait for the shortest rank to run out of data
EVALUATION_BATCHES = 16  # kept at the start of a long evaluation, so that its metrics can still be compared


@dataclass
class Pass:
    """One pass over a loader."""

    key: str
    length: int | None = None
    fetched: int = 0
    skipped: int = 0
    fetched_at_step: int = 0
    batches_per_step: int = 0
    evaluating: bool = False
    trained_on: bool = False  # it has fed a step, or its latest batch entered a model with gradients on


class Pacer:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._updates: Counter[str] = Counter()
        self._fetching: dict[str, Pass] = {}
        self._epochs: list[Pass] = []
        self._second_epoch_began: int | None = None
        self._epoch_skip: int | None = None
        self.latest: Pass | None = None

    @property
    def _steps_left(self) -> int:
        """Steps are counted for each optimizer, so that two that take turns get as many as one."""
        plan = self._session.plan
        return plan.steps - max(self._updates.values(), default=0)

    def fetched(self, current: Pass) -> None:
        current.fetched += 1
        current.trained_on = bool(current.batches_per_step)
        self._fetching.pop(current.key, None)
        self._fetching[current.key] = self.latest = current

    def updated(self, optimizer: str) -> bool:
        """Counts an optimizer step, and says whether the run has gone far enough."""
        session = self._session
        if session.replaying:
            return session.step >= (session.plan.last_step or 0) and not self._has_a_tail()
        num_left = self._steps_left
        is_compared = session.step >= session.plan.from_step
        self._updates[optimizer] += 1 if is_compared else 0
        training = self._end_fetching()
        if is_compared and training and training[-1] not in self._epochs:
            self._epochs.append(training[-1])
        if len(self._epochs) > 1 and self._second_epoch_began is None:
            self._second_epoch_began = num_left
        # Wait for the last of several optimizers to take its turn.
        if self._steps_left > 0 or not (self._round_complete() or self._steps_left < -1):
            return False
        return self._has_waited_enough() if session.plan.awaited else self._seen_enough()

    def _has_a_tail(self) -> bool:
        """Whether the ranks went on to evaluate or save after the last step of a reference. It follows them there."""
        session = self._session
        if not session.is_reference or session.in_tail:
            return False
        after = session.step + 1
        ranks = session.source.ranks
        trains_on = any(rank.of(Update, after) for rank in ranks)
        session.in_tail = not trains_on and any(rank.of(kind, after) for rank in ranks for kind in (Scored, Saved))
        return session.in_tail

    def saw(self, kind: type) -> None:
        """The first rank to see an awaited event tells the others."""
        if kind.__name__ in self._session.plan.awaited:
            with suppress(FileExistsError):
                (self._session.folder / f"saw-{kind.__name__}").symlink_to(str(self._session.step))

    def _has_waited_enough(self) -> bool:
        """A step later, every rank has heard."""
        session = self._session
        links = [session.folder / f"saw-{name}" for name in session.plan.awaited]
        saw_all = all(link.is_symlink() and int(os.readlink(link)) < session.step for link in links)
        return saw_all or session.step >= (session.plan.last_step or 0)

    def _end_fetching(self) -> list[Pass]:
        """Notes how many batches each pass gave to this step, and returns those that gave any."""
        training = [entry for entry in self._fetching.values() if not entry.evaluating]
        self._fetching.clear()
        for entry in training:
            entry.batches_per_step = entry.fetched - entry.fetched_at_step
            entry.fetched_at_step = entry.fetched
        return training

    def _round_complete(self) -> bool:
        return max(self._updates.values()) - min(self._updates.values()) != 1

    def _seen_enough(self) -> bool:
        if not self._epochs or self._epochs[0].length is None:
            return True
        began = self._second_epoch_began
        if len(list(self._session.folder.glob(f"length-{digest(self._epochs[0].key.encode())}-*"))) > 1:
            # Epochs of unequal length may hang only when the first rank runs out of them.
            self._session.past_window = True
            return began is not None and began - self._steps_left >= MAX_STEPS_TO_HANG
        if not self._session.plan.shorten:
            self._session.past_window = True
            return began is not None
        return began is not None or self._steps_left <= -MAX_EXTRA_STEPS

    def shortened(self, current: Pass, batches: list[Any]) -> Iterator[Any]:
        """The sampler's batches, less one stretch in the middle if the pass is long."""
        current.length = len(batches)
        (self._session.folder / f"length-{digest(current.key.encode())}-{len(batches)}").touch()
        position = 0
        may_skip = self._session.plan.shorten
        while position < len(batches):
            if may_skip and (count := self._num_to_skip(current, position, len(batches))) is not None:
                may_skip = False
                if count:
                    current.skipped = min(count, len(batches) - position)
                    self._session.emit(Skip(self._session.step, current.key, current.skipped))
                position += count
                continue
            yield batches[position]
            position += 1

    def _num_to_skip(self, current: Pass, position: int, length: int) -> int | None:
        if current.evaluating and not current.batches_per_step:
            long = position >= EVALUATION_BATCHES and length > 2 * EVALUATION_BATCHES
            return self._agree(current, length - position - TAIL_STEPS) if long else None
        per_step = current.batches_per_step
        if not per_step or (position - current.fetched_at_step) // per_step < self._steps_left:
            return None
        if self._second_epoch_began is not None and not self._session.plan.awaited:
            return self._epoch_skip if self._session.past_window else None
        # Whole steps are skipped, so that an accumulation window ends where it would have.
        self._epoch_skip = self._agree(current, max(0, (length - position) // per_step - TAIL_STEPS) * per_step)
        return self._epoch_skip

    def _agree(self, current: Pass, proposal: int) -> int:
        """The first rank to ask decides. All skip as many, so epochs of unequal length stay unequal."""
        link = self._session.folder / f"skip-{digest(current.key.encode())}"
        try:
            link.symlink_to(str(proposal))
        except FileExistsError:
            return int(os.readlink(link))
        return proposal
