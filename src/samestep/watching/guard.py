"""Runs our own work inside a job. After one failure we stay out of the job's way for good."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import Any

from samestep.watching.cadence import Cadence


class Guard:
    def __init__(
        self, cadence: Cadence, unrecorded: Callable[[], AbstractContextManager[Any]], on_failure: Callable[[], None]
    ) -> None:
        self.working = True
        self._cadence = cadence
        self._unrecorded = unrecorded
        self._on_failure = on_failure

    def __call__(self, task: Callable[..., Any], *args: Any) -> Any:
        if not self.working:
            return None
        start = time.perf_counter()
        try:
            with self._unrecorded():
                return task(*args)
        except Exception as error:
            self.working = False
            print(f"samestep: no longer watching, after an error of its own: {error!r}", file=sys.stderr)
            with suppress(Exception):
                self._on_failure()
            return None
        finally:
            self._cadence.spent(time.perf_counter() - start)
