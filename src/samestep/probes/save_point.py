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
MEETING_SECONDS = 30  # a rank that is later than this does not take the same steps
WRITER_SECONDS = 30  # for a checkpoint that a thread is writing


class SavePoint:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._marker = session.folder / "saved-before"
        self._has_saved = False
        self._ranks_meet = True

    def saved(self) -> None:
        """A save before any update is no checkpoint of training."""
        self._has_saved |= self._session.step > 1

    def is_reached(self) -> bool:
        """Before each update until then. Every rank has finished saving by now, so it gives all the same answer."""
        session = self._session
        is_first = False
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
        before = files.sizes(self._session.folder)
        time.sleep(100 * POLL_SECONDS)
        return files.sizes(self._session.folder) == before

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
