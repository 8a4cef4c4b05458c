"""Lets the ranks of an unbroken run agree on the save that a restart begins from, and sets its files aside."""

import glob
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from samestep.probes.session import Session
from samestep.recording import files

POLL_SECONDS = 0.002
CLOCK_TICK_NS = 10_000_000  # files are stamped by a coarser clock
MEETING_SECONDS = 30  # a rank that is later than this does not take the same steps
QUIET_SECONDS = 0.2
WRITER_SECONDS = 30  # for a checkpoint that a thread is writing


class SavePoint:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._marker = session.folder / "saved-before"
        self._has_saved = False
        self._in_memory = self._last_look = 0
        self._ranks_meet = True

    def saved(self, in_memory: int | None) -> None:
        """`in_memory` is the number of values, if they went to no known file. They may be on their way to a rank."""
        if self._session.step == 1:
            return  # no checkpoint of training
        if in_memory is None:
            self._has_saved = True
        elif in_memory:
            self._in_memory = max(self._in_memory, in_memory)

    def _look_for_their_files(self) -> None:
        if self._in_memory:
            written = files.status(self._session.folder).values()
            num_bytes = sum(info.st_size for info in written if info.st_ctime_ns >= self._last_look)
            self._has_saved |= num_bytes >= self._in_memory
        self._in_memory, self._last_look = 0, time.time_ns() - CLOCK_TICK_NS

    def is_reached(self) -> bool:
        """Before each update until then. Every rank has finished saving by now, so it gives all the same answer."""
        session = self._session
        is_first = False
        self._look_for_their_files()
        found = {pattern: self._fresh(pattern) for pattern in session.plan.needed_files} if self._has_saved else {}
        if self._has_saved and all(found.values()):
            with suppress(FileExistsError):
                self._marker.symlink_to(str(session.step))
                is_first = True
        self._meet()
        if not self._marker.is_symlink() or int(os.readlink(self._marker)) > session.step:
            return False
        if is_first:
            for pattern, name in found.items():
                session.state(pattern, name)
            _wait_until(self._files_are_quiet, WRITER_SECONDS)
            files.set_aside(session.folder)
        _wait_until((session.folder / files.REMOVED).exists, float("inf"))
        return True

    def _fresh(self, pattern: str) -> str:
        """A path that matches, and that this run has written."""
        root = self._session.plan.root
        began = (self._session.folder / files.BEGAN).stat().st_ctime_ns
        for name in sorted(glob.glob(pattern, root_dir=root)):
            path = Path(root, name)
            if any(entry.lstat().st_ctime_ns >= began for entry in [path, *path.glob("*")]):
                return name
        return ""

    def _files_are_quiet(self) -> bool:
        def sizes() -> dict[Path, int]:
            return {path: info.st_size for path, info in files.status(self._session.folder).items()}

        before = sizes()
        time.sleep(QUIET_SECONDS)
        return sizes() == before

    def _meet(self) -> None:
        """Through files, since an observer issues no collective."""
        session = self._session

        def place(rank: int, step: int) -> Path:
            return session.folder / f"at-{rank}-{step}"

        def all_came() -> bool:
            return all(place(rank, session.step).exists() for rank in range(session.world_size))

        if self._ranks_meet:
            place(session.rank, session.step).touch()
            self._ranks_meet = _wait_until(all_came, MEETING_SECONDS)
            place(session.rank, session.step - 1).unlink(missing_ok=True)


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (holds := condition()) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    return holds
