"""Finds the user's own line in a call stack, and the line of a library that it led to."""

import math
import os
import sys
import sysconfig
import time
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from types import FrameType

from samestep.recording.events import LibraryLine, Site

PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
OUR_FRAMES = (PACKAGE + "probes" + os.sep, PACKAGE + "engines" + os.sep)
LIBRARY_FOLDERS = (PACKAGE, sysconfig.get_path("stdlib") + os.sep, sysconfig.get_path("scripts") + os.sep)
LAUNCHERS = {"torch", "accelerate", "lightning", "samestep"}
# A fault is in what calls these, so their lines are never shown.
FOUNDATIONS = {"torch", "tensorflow", "keras", "tf_keras", "numpy", "samestep", "wrapt", "typing_extensions", "tqdm"}


class Sites:
    def __init__(self, root: str, began: float = math.inf) -> None:
        """A file that was written after `began` is one that the run made for itself, and no file of the user's."""
        self._root = os.path.join(root, "")
        self._began = began
        self.user_file = cache(self._user_file)
        self.waiting_frame: FrameType | None = (
            None  # of the call that another thread works for, as CUDA's backward does
        )

    def _user_file(self, filename: str) -> str | None:
        """The name to show for a file, or None if it is a library's."""
        if filename.startswith("<") or "__autograph_generated" in filename:
            return None
        path = os.path.abspath(filename)
        installed = "site-packages" in path or "dist-packages" in path or path.startswith(LIBRARY_FOLDERS)
        if installed and not _in_main_package(path):
            return None
        if os.path.exists(path) and self._began < os.path.getmtime(path) <= time.time():
            return None
        return path.removeprefix(self._root)

    def frames(self) -> Iterator[FrameType]:
        """The user's frames, innermost first."""
        frame: FrameType | None = sys._getframe(1)
        while frame:
            if self.user_file(frame.f_code.co_filename):
                yield frame
            frame = frame.f_back

    def stack(self) -> list[Site]:
        """The user's lines that led here, innermost first."""
        return [Site(self.user_file(frame.f_code.co_filename) or "", frame.f_lineno) for frame in self.frames()]

    def here(self) -> Site | None:
        site = self._site_from(sys._getframe(1))
        return site if (site and site.file) or not self.waiting_frame else self._site_from(self.waiting_frame)

    def _site_from(self, frame: FrameType | None) -> Site | None:
        library = None
        while frame:
            filename = frame.f_code.co_filename
            if file := self.user_file(filename):
                return Site(file, frame.f_lineno, library)
            if library is None and (package := _package_of(filename)):
                library = LibraryLine(package, filename, frame.f_lineno)
            frame = frame.f_back
        return Site("", 0, library) if library else None


@cache
def _package_of(filename: str) -> str | None:
    _, found, below = filename.rpartition(f"-packages{os.sep}")
    name = below.partition(os.sep)[0].removesuffix(".py")
    return _with_version(name) if found and name not in FOUNDATIONS else None


@cache
def _with_version(name: str) -> str:
    """The name that the package is installed by, which is not always the one that it is imported by."""
    try:
        return f"{metadata.metadata(name)['Name']} {metadata.version(name)}"
    except metadata.PackageNotFoundError:
        installed_as = metadata.packages_distributions().get(name)
        return f"{installed_as[0]} {metadata.version(installed_as[0])}" if installed_as else name


def _in_main_package(path: str) -> bool:
    """Code started with `python -m package` is the user's even when it is installed."""
    spec = getattr(sys.modules.get("__main__"), "__spec__", None)
    package = spec.name.partition(".")[0] if spec else None
    return package is not None and package not in LAUNCHERS and f"-packages{os.sep}{package}" in path


def called_by(package: str) -> bool:
    return caller().f_globals.get("__name__", "").partition(".")[0] == package


def caller() -> FrameType:
    """The nearest frame outside the probes."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(OUR_FRAMES):
        frame = frame.f_back
    return frame
