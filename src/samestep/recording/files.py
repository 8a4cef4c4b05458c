"""The files that a run has written so far, set aside so that another run can start from them."""

import json
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from samestep.recording.mirror import Mirror

BEGAN = "began"  # a file that is made once the run's view is ready. Whatever changed later is the script's doing
SET_ASIDE = "files"
REMOVED = "removed.json"
COPY_ROOT = "root"  # where there is no overlay, this folder of the view stands for /
SHARED_MEMORY = Path("/dev/shm")
# With the copy, these are in the view: a list of what the user has in shared memory, and a mark for what the run made.
USERS_SHARED_MEMORY, OWN_SHARED_MEMORY = "shm-before.json", "shm-made"
HAS_GROUP_FOLDERS = "has-group-folders"  # a mark in the view of an overlay that cannot copy the files in some folders


def set_aside(run: Path) -> None:
    """Inside the run, while no rank writes."""
    since, target, removed = (run / BEGAN).stat().st_ctime_ns, run / SET_ASIDE, []
    target.mkdir()
    for path, real in _written(run / "view"):
        with suppress(FileNotFoundError):  # a thread of the script may remove a temporary file
            info = path.lstat()
            if stat.S_ISCHR(info.st_mode):  # how an overlay marks what was removed
                removed.append(str(real))
            elif info.st_ctime_ns >= since and (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)):
                _copy(path, target / real.relative_to("/"))
    (run / REMOVED).write_text(json.dumps(removed))


def status(run: Path) -> dict[Path, os.stat_result]:
    found = {}
    for path, _ in _written(run / "view"):
        with suppress(FileNotFoundError):
            found[path] = path.lstat()
    return found


def _written(view: Path) -> Iterator[tuple[Path, Path]]:
    """Each file of the view's writable layers, and the path at which the script sees it."""
    layers = {link.with_suffix(""): link.readlink() for link in view.glob("*.real")} or {view / COPY_ROOT: Path("/")}
    for layer, real in layers.items():
        for path in _entries(layer):
            yield path, real / path.relative_to(layer)


def _entries(top: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name != "__pycache__"]
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        yield from (Path(parent, name) for name in [*files, *links])


def restore(source: Path, root: Path) -> None:
    """Inside the new run's view, whose / is `root`."""
    for name in json.loads((source / REMOVED).read_text()):
        path = root / Path(name).relative_to("/")
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
    for path in _entries(source / SET_ASIDE):
        target = root / path.relative_to(source / SET_ASIDE)
        if root != Path("/"):
            Mirror(root).make_own(target.parent)
        if target.parent.resolve().is_relative_to(root):  # a copy keeps its links to /dev
            target.unlink(missing_ok=True)
            _copy(path, target)


def _copy(path: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        target.symlink_to(path.readlink())  # with no times, since setting them would pass for a write through it
    else:
        shutil.copy2(path, target)
