"""Ending a process tree, by process id."""

import time
from contextlib import suppress

import psutil


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_descendants(pid: int, patience: float = 30) -> None:
    """Kills outright: a signal that can be caught would let the script save or upload."""
    deadline = time.monotonic() + patience
    with suppress(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            alive = [child for child in psutil.Process(pid).children(recursive=True) if is_alive(child.pid)]
            if not alive:
                return
            for child in alive:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            time.sleep(0.01)


class Idleness:
    """Measures how long a process's descendants have been using next to no processor time."""

    BUSY_SHARE = 0.1

    def __init__(self) -> None:
        self._since = self._measured_at = time.monotonic()
        self._used = 0.0

    def seconds(self, pid: int) -> float:
        now = time.monotonic()
        if now - self._measured_at > 1:
            used = 0.0
            with suppress(psutil.NoSuchProcess):
                used = sum(sum(child.cpu_times()[:2]) for child in psutil.Process(pid).children(recursive=True))
            if abs(used - self._used) > self.BUSY_SHARE * (now - self._measured_at):
                self._since = now
            self._used, self._measured_at = used, now
        return now - self._since
