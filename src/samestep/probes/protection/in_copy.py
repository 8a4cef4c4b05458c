"""Where the script runs in a copy: lets it write to whatever it reaches from there, and refuses the rest."""

import errno
import json
import os
from pathlib import Path
from typing import Any

from samestep.probes.patch import Original, Patch
from samestep.probes.protection.writes import Change
from samestep.recording import files
from samestep.recording.mirror import Mirror


class CopyGuard:
    def __init__(self, view: Path, writable: Path) -> None:
        self._view = view
        self._mirror = Mirror(view / files.COPY_ROOT)
        self._allowed = (writable.resolve(), Path("/dev"), Path("/proc"))
        self._users_shared_memory = set(json.loads((view / files.USERS_SHARED_MEMORY).read_text()))

    def patches(self) -> list[Patch]:
        return [Patch("filelock", "BaseFileLock.__init__", self._lock_in_copy, optional=True)]

    def before_write(self, path: Path, change: Change) -> None:
        if change == "entry":
            self._mirror.make_own(path.parent)
            real = Path(os.path.realpath(path.parent), path.name)
        else:
            self._mirror.make_own(path, keep_content=change == "content")
            real = Path(os.path.realpath(path))
        if not self._may_change(real):
            raise PermissionError(errno.EACCES, "samestep refused a write outside the working folder", str(path))

    def _may_change(self, real: Path) -> bool:
        if files.SHARED_MEMORY not in real.parents:
            return any(real.is_relative_to(folder) for folder in self._allowed)
        # Workers pass tensors through shared memory, so new files have to go to the real one.
        name = real.relative_to(files.SHARED_MEMORY).parts[0]
        if not os.path.lexists(files.SHARED_MEMORY / name):
            (self._view / files.OWN_SHARED_MEMORY / name).touch()
        return name not in self._users_shared_memory

    def _lock_in_copy(self, original: Original, lock: Any, lock_file: Any, *args: Any, **kwargs: Any) -> None:
        """A library locks its cache even to read it."""
        path = Path(lock_file).absolute()
        if not any(path.is_relative_to(folder) for folder in self._allowed):
            lock_file = path = self._mirror.place_of(path)
        self._mirror.make_own(path)  # now, since it follows links before it opens the file
        original(lock, lock_file, *args, **kwargs)
