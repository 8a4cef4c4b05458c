"""Makes a rename that only our protection refuses, by copying.

An overlay in a user namespace renames no folder of the user's, and Landlock 1 moves nothing between folders.
"""

import errno
import os
import shutil
import threading
from pathlib import Path
from typing import Any

from samestep.probes.patch import Original, Patch

REFUSALS = (errno.EXDEV, errno.EOVERFLOW)
# Python 3.10's pathlib keeps its own references.
OWNERS = (("os", ""), ("pathlib", "_NormalAccessor."))


def renames() -> list[Patch]:
    return [
        Patch(module, owner + name, _rename, optional=True)
        for module, owner in OWNERS
        for name in ("rename", "replace")
    ]


def _rename(original: Original, src: Any, dst: Any, **descriptors: int | None) -> None:
    try:
        original(src, dst, **descriptors)
    except OSError as error:
        if error.errno not in REFUSALS or any(value is not None for value in descriptors.values()):
            raise
        _move_by_copying(original, Path(os.fsdecode(src)), Path(os.fsdecode(dst)))


def _move_by_copying(rename: Original, source: Path, target: Path) -> None:
    """The target appears whole, as it would from a rename."""
    copy = target.with_name(f".samestep-{os.getpid()}-{threading.get_ident()}")
    _copy(source, copy)
    try:
        rename(copy, target)
    except OSError:
        _remove(copy)
        raise
    _remove(source)


def _copy(source: Path, copy: Path) -> None:
    """shutil would set a link's times, which passes for a write through it."""
    if source.is_symlink():
        copy.symlink_to(source.readlink())
    elif source.is_dir():
        copy.mkdir()
        for child in source.iterdir():
            _copy(child, copy / child.name)
    else:
        shutil.copy2(source, copy)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
