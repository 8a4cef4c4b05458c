"""A folder that stands for /, where no overlay can be had.

It begins as a copy of the working folder, among links to the rest. A link gives way to a copy before it is written to.
"""

import ctypes
import fcntl
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

KERNELS_OWN = ("/dev/", "/proc/", "/sys/")
MAX_ENTRIES = 20_000  # below a folder that is taken over, which may hold a dataset
MAX_LINKS = 40  # as in Linux, so that a loop of links ends
AT_FDCWD, RENAME_EXCHANGE = -100, 2


class _TooLarge(Exception):
    pass


@dataclass(frozen=True)
class Mirror:
    root: Path

    def place_of(self, real: Path) -> Path:
        return self.root / real.relative_to(real.anchor)

    def make_own(self, path: Path, keep_content: bool = True, may_be_walked: bool = True) -> None:
        """After this, a write to `path` stays in the mirror, if the path begins there and no folder on it is huge.

        os.walk enters no link, so a folder that `may_be_walked` is taken over with all the folders below it.
        """
        if self._first_link_out(path) is None:
            return
        lock = os.open(self.root, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the ranks may all come at once
            with suppress(_TooLarge):
                while link := self._first_link_out(path):
                    self._take_over(link, keep_content, may_be_walked)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a worker that was forked meanwhile has the descriptor too
            os.close(lock)

    def _first_link_out(self, path: Path) -> Path | None:
        reached, parts, num_links = Path("/"), list(path.parts), 0
        while parts and num_links < MAX_LINKS:
            place = Path(os.path.normpath(reached / parts.pop(0)))
            if not os.path.islink(place):
                reached = place
                continue
            target = place.readlink()
            if place.is_relative_to(self.root) and self._is_users(target):
                return place
            parts, num_links = [*target.parts, *parts], num_links + 1
        return None

    def _is_users(self, target: Path) -> bool:
        is_outside = target.is_absolute() and not target.is_relative_to(self.root)
        return is_outside and not f"{target}/".startswith(KERNELS_OWN) and (target.is_dir() or target.is_file())

    def _take_over(self, link: Path, keep_content: bool, may_be_walked: bool) -> None:
        real = link.readlink()
        own = link.with_name(f".samestep-{os.getpid()}")  # beside it, since Landlock 1 moves nothing between folders
        if real.is_symlink() and self.place_of(real.resolve()).exists():
            # The user's own link stays one. It is relative, since a resumed run has another mirror.
            own.symlink_to(os.path.relpath(self.place_of(real.resolve()), link.parent))
        elif real.is_dir():
            _link_contents(real, own, may_be_walked)
        elif keep_content:
            shutil.copy2(real, own)
        else:
            own.touch()
        _put_in_place(own, link)


def _link_contents(real: Path, own: Path, with_folders: bool) -> None:
    entries = list(islice(real.rglob("*"), MAX_ENTRIES + 1) if with_folders else real.iterdir())
    if with_folders and len(entries) > MAX_ENTRIES:
        raise _TooLarge
    own.mkdir()
    for entry in sorted(entries):
        place = own / entry.relative_to(real)
        if with_folders and os.path.isdir(entry) and not entry.is_symlink():
            place.mkdir()
        else:
            place.symlink_to(entry)


def _put_in_place(own: Path, link: Path) -> None:
    """Another rank may be reading through the link, and a plain rename puts no folder over one."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    if not exchange or exchange(AT_FDCWD, bytes(own), AT_FDCWD, bytes(link), RENAME_EXCHANGE):
        link.unlink()
        own.rename(link)
    own.unlink(missing_ok=True)
