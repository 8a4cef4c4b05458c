"""Where the script runs in a copy: lets it write to whatever it reaches from there, and refuses the rest."""

import errno
import json
import os
from pathlib import Path
from typing import Any

import xxhash

from samestep.probes.patch import Original, Patch
from samestep.probes.protection.writes import CREATING, OF_THE_FOLDER, Change
from samestep.recording import files
from samestep.recording.mirror import Mirror


class CopyGuard:
    def __init__(self, view: Path, writable: Path) -> None:
        self._view = view
        self._mirror = Mirror(view / files.COPY_ROOT)
        self._writable = writable.resolve()
        self._users_shared_memory = set(json.loads((view / files.USERS_SHARED_MEMORY).read_text()))

    def patches(self) -> list[Patch]:
        return [Patch("filelock", "BaseFileLock.__init__", self._lock_in_copy, optional=True)]

    def before_write(self, path: Path, change: Change) -> None:
        if change in OF_THE_FOLDER:
            self._mirror.make_own(path.parent)
            real = Path(os.path.realpath(path.parent), path.name)
        else:
            self._mirror.make_own(path, keep_content=change != "replace")
            real = Path(os.path.realpath(path))
        if not self._may_change(real, change):
            raise PermissionError(errno.EACCES, "samestep refused a write outside the working folder", str(path))

    def _may_change(self, real: Path, change: Change) -> bool:
        if real.is_relative_to(self._writable):
            return True
        if not real.is_relative_to(files.SHARED_MEMORY):
            return real.is_relative_to("/dev") or real.is_relative_to("/proc")
        # Workers pass tensors through shared memory, so new files have to go to the real one.
        names = real.relative_to(files.SHARED_MEMORY).parts
        if not names or names[0] in self._users_shared_memory:
            return False
        if len(names) == 1 and change in CREATING and not os.path.lexists(real):
            (self._view / files.OWN_SHARED_MEMORY / names[0]).touch()
        return True

    def _lock_in_copy(self, original: Original, lock: Any, lock_file: Any, *args: Any, **kwargs: Any) -> Any:
        """A library locks its cache even to read it."""
        if Path(os.path.realpath(lock_file)).is_relative_to(self._writable):
            return original(lock, lock_file, *args, **kwargs)
        name = xxhash.xxh3_64_hexdigest(os.fsencode(os.path.abspath(lock_file)))
        return original(lock, self._view / f"{name}.lock", *args, **kwargs)
