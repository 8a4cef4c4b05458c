"""Which steps are checked: the first ones, and then as many as the time budget allows."""

from samestep.watching.post import BEAT_SECONDS_PER_RANK

ALWAYS_CHECKED = 20  # most faults of a script show in its first steps
BUDGET = 0.01  # of the time that the steps take
MAX_INTERVAL = 256  # whatever a check costs, a drift is seen within this many steps
MAX_GROWTH = 1.25  # of an estimated time, since one slow step says little about the next


class Cadence:
    def __init__(self, every: int | None) -> None:
        self._every = every
        self.world_size = 1
        self._interval = 1
        self._spent = 0.0
        self._cost = float("inf")  # of a check
        self._seconds = float("inf")  # of a step without one

    def spent(self, seconds: float) -> None:
        self._spent += seconds

    def next_is_checked(self, step: int, was_checked: bool, seconds: float) -> bool:
        """Intervals are powers of two, so ranks that choose differently still share most of their checks."""
        self._seconds = min(seconds - self._spent, MAX_GROWTH * self._seconds)
        if was_checked:
            self._cost = min(self._spent, MAX_GROWTH * self._cost)
            self._interval = 1
            # Rank 0 has to judge each rank's check, so a large job has one in a beat.
            wanted_seconds = max(self._cost / BUDGET, BEAT_SECONDS_PER_RANK * (self.world_size - 1))
            while wanted_seconds > self._seconds * self._interval and self._interval < MAX_INTERVAL:
                self._interval *= 2
        self._spent = 0.0
        # The checks shift by a step now and then, or one of two optimizers that take turns would never be seen.
        phase = (step + 1) // MAX_INTERVAL % 2
        return step < ALWAYS_CHECKED or (step + 1 + phase) % (self._every or self._interval) == 0
