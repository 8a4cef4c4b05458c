"""Finds the folders that the user may write to and that are another owner's or group's, such as a project's.

A user namespace knows one user and one group, so its overlay cannot copy those for itself.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

MAX_ENTRIES = 20_000  # below each root, which may hold a dataset


def below(roots: Iterable[Path]) -> list[Path]:
    return sorted({folder for root in roots for folder in _nearest_first(root) if _is_shared(folder)})


def _is_shared(folder: Path) -> bool:
    if not os.access(folder, os.W_OK):
        return False
    info = folder.stat()
    return (info.st_uid, info.st_gid) != (os.getuid(), os.getgid())


def _nearest_first(root: Path) -> Iterator[Path]:
    """A root that is a file, or that is yet to be made, stands for the folder that will list it."""
    root = Path(os.path.realpath(root))
    if not os.path.isdir(root):
        yield next(parent for parent in root.parents if os.path.isdir(parent))
        return
    pending, num_left = deque([root]), MAX_ENTRIES
    while pending:
        yield (folder := pending.popleft())
        with suppress(PermissionError), os.scandir(folder) as listing:
            entries = list(islice(listing, num_left))
            num_left -= len(entries)
            pending.extend(Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False))
