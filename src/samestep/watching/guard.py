"""Runs our own work inside a job. After one failure we stay out of the job's way for good."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from samestep.watching.cadence import Cadence


class Guard:
    def __init__(
        self,
        cadence: Cadence,
        unrecorded: Callable[[], AbstractContextManager[Any]],
        on_failure: Callable[[], None],
        must_pause: Callable[[], bool] = lambda: False,
    ) -> None:
        self.working = True
        self._cadence = cadence
        self._unrecorded = unrecorded
        self._on_failure = on_failure
        self._must_pause = must_pause

    def __call__(self, task: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = self.untimed(task, *args)
        self._cadence.spent(time.perf_counter() - start)
        return result

    def untimed(self, task: Callable[..., Any], *args: Any) -> Any:
        """For work that checking less often would not save."""
        if not self.working:
            return None
        try:
            with self._unrecorded():
                return None if self._must_pause() else task(*args)
        except Exception as error:
            self.working = False
            print(f"samestep: no longer watching, after an error of its own: {error!r}", file=sys.stderr)
            with suppress(Exception):
                self._on_failure()
            return None
