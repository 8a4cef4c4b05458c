"""Tells of each path that the script is about to change, as far as Python can see."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from samestep.probes import patch
from samestep.probes.patch import Original, Patch

# entry: only the folder that lists it changes. content: the file is changed in place. replace: it is emptied first.
Change = Literal["entry", "content", "replace"]
BeforeWrite = Callable[[Path, Change], None]

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# Audit event -> positions of the paths that it changes and of the folder descriptor they may be relative to, and how.
EVENTS: dict[str, tuple[tuple[int, ...], int | None, Change]] = {
    "open": ((0,), None, "content"),
    "os.remove": ((0,), 1, "entry"),
    "os.rmdir": ((0,), 1, "content"),
    "os.mkdir": ((0,), 2, "entry"),
    "os.rename": ((0, 1), 2, "entry"),
    "os.link": ((0, 1), 2, "entry"),
    "os.symlink": ((1,), 2, "entry"),
    "os.truncate": ((0,), None, "content"),
    "os.chmod": ((0,), 2, "content"),
    "os.chown": ((0,), 3, "content"),
    "os.utime": ((0,), 3, "content"),
    "shutil.rmtree": ((0,), 1, "content"),
    "sqlite3.connect": ((0,), None, "content"),
}
# Functions that write checkpoints from native code, with the position and the name of their path.
NATIVE_WRITERS = (
    ("torch", "save", 1, "f"),
    *((f"safetensors.{kind}", "save_file", 1, "filename") for kind in ("torch", "numpy", "tensorflow")),
)


def announce_writes(before_write: BeforeWrite) -> None:
    def tell(path: Any, change: Change) -> None:
        if isinstance(path, (str, bytes, os.PathLike)):
            before_write(Path(os.fsdecode(path)).absolute(), change)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event not in EVENTS or (event == "open" and not args[2] & WRITING):
            return
        positions, descriptor, change = EVENTS[event]
        if descriptor is not None and descriptor < len(args) and args[descriptor] not in (None, -1):
            return  # part of a walk such as rmtree, whose root was checked
        if event == "os.mkdir" and os.path.exists(args[0]):
            return
        for position in positions:
            tell(args[position], "replace" if event == "open" and args[2] & os.O_TRUNC else change)

    def native(position: int, name: str) -> Callable[..., Any]:
        def around(original: Original, *args: Any, **kwargs: Any) -> Any:
            tell(args[position] if position < len(args) else kwargs.get(name), "replace")
            return original(*args, **kwargs)

        return around

    def open_hdf5(original: Original, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode != "r":
            tell(name, "replace" if mode == "w" else "content")
        return original(file, name, mode, *args, **kwargs)

    sys.addaudithook(audit)
    patch.apply(Patch(module, name, native(at, word), optional=True) for module, name, at, word in NATIVE_WRITERS)
    patch.apply([Patch("h5py", "File.__init__", open_hdf5, optional=True)])
