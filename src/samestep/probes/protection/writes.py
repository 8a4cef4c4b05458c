"""Tells of each path that the script is about to change, as far as Python can see."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from samestep.probes import patch
from samestep.probes.patch import Original, Patch

# add, remove: only the folder that lists it changes. edit: it is changed in place. append: it is edited, or made.
# replace: it is emptied, or made.
Change = Literal["add", "remove", "edit", "append", "replace"]
BeforeWrite = Callable[[Path, Change], None]
OF_THE_FOLDER: tuple[Change, ...] = ("add", "remove")
CREATING: tuple[Change, ...] = ("add", "append", "replace")

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit event -> how it changes the path at each position, and the position of a descriptor that they are relative to.
EVENTS: dict[str, tuple[dict[int, Change], int | None]] = {
    "os.remove": ({0: "remove"}, 1),
    "os.rmdir": ({0: "edit"}, 1),
    "os.mkdir": ({0: "add"}, 2),
    "os.rename": ({0: "remove", 1: "add"}, 2),
    "os.link": ({0: "edit", 1: "add"}, 2),  # the file can be written through its new name
    "os.symlink": ({1: "add"}, 2),
    "os.truncate": ({0: "edit"}, None),
    "os.chmod": ({0: "edit"}, 2),
    "os.chown": ({0: "edit"}, 3),
    "os.utime": ({0: "edit"}, 3),
    "shutil.rmtree": ({0: "edit"}, 1),
    "sqlite3.connect": ({0: "append"}, None),
}
# Functions that write checkpoints from native code, with the position and the name of their path.
NATIVE_WRITERS = (
    ("torch", "save", 1, "f"),
    *((f"safetensors.{kind}", "save_file", 1, "filename") for kind in ("torch", "numpy", "tensorflow")),
)


def _by_flags(flags: int) -> Change:
    if not flags & os.O_CREAT:
        return "edit"
    return "replace" if flags & os.O_TRUNC else "append"


def announce_writes(before_write: BeforeWrite) -> None:
    def tell(path: Any, change: Change) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            before_write(Path(os.fsdecode(path)).absolute(), change)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & WRITING:
            tell(args[0], _by_flags(args[2]))
        if event not in EVENTS:
            return
        changes, descriptor = EVENTS[event]
        if descriptor is not None and descriptor < len(args) and args[descriptor] not in (None, -1):
            return  # part of a walk such as rmtree, whose root was checked
        if event == "os.mkdir" and os.path.exists(args[0]):
            return
        for position, change in changes.items():
            tell(args[position], change)

    def native(position: int, name: str) -> Callable[..., Any]:
        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            tell(args[position] if position < len(args) else kwargs.get(name), "replace")
            return original(*args, **kwargs)

        return around

    def open_hdf5(original: Original, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode != "r":
            tell(name, "replace" if mode == "w" else "append")
        return original(file, name, mode, *args, **kwargs)

    sys.addaudithook(audit)
    patch.apply(Patch(module, name, native(at, word), optional=True) for module, name, at, word in NATIVE_WRITERS)
    patch.apply([Patch("h5py", "File.__init__", open_hdf5, optional=True)])
