"""Says where an op comes from. A replica's thread often has no line of the user's in its stack."""

import sys
import threading
import zlib
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from samestep.probes.patch import Original, Patch
from samestep.probes.sites import Sites
from samestep.probes.tensorflow import compat
from samestep.recording.events import Site

ENTRIES = ("__call__", "apply", "apply_gradients")  # methods whose object is the one at work
Purpose = Literal["", "dropout", "clip"]


class Place(NamedTuple):
    site: Site | None = None
    key: str = ""  # the same for the same call, on any rank and in any run
    layer: str = ""
    purpose: Purpose = ""  # known if one of the framework's own functions or layers for it is at work
    by_keras: bool = False  # Keras 3 made the op, and the script did not ask for it by name


class Places:
    def __init__(self, sites: Sites) -> None:
        self._sites = sites
        self._made: dict[int, tuple[Site | None, bool]] = {}
        self.run_site: Site | None = None
        self._boundary: CodeType | None = None
        self._replica_thread: int | None = None

    def patches(self) -> list[Patch]:
        def remember(is_layer: bool) -> Any:
            def around(original: Original, made: Any, *args: Any, **kwargs: Any) -> None:
                self._made[id(made)] = self._sites.here(), is_layer
                original(made, *args, **kwargs)

            return around

        return [
            *(Patch(*where, remember(True)) for where in compat.LAYER_CREATION),
            *(Patch(*where, remember(False), serves="where a loss was made") for where in compat.LOSS_CREATION),
            *(
                Patch(*where, remember(False), serves="where an optimizer was made")
                for where in compat.OPTIMIZER_CREATION
            ),
        ]

    def made_at(self, made: Any) -> Site | None:
        return self._made.get(id(made), (None,))[0]

    def run_begins(self, boundary: CodeType) -> None:
        """`boundary` is the function through which each replica is entered."""
        self._boundary = boundary
        self.run_site = self._sites.here()

    def replica_begins(self) -> None:
        if compat.replica() == 0:
            self._replica_thread = threading.get_ident()

    def run_ends(self) -> None:
        self._replica_thread = None

    def here(self) -> Place:
        start = self._paused_replica() or sys._getframe(1)
        site, calls = self._up_to_the_script(start)
        layer = next((owner for owner in self._owners(start) if self._made[id(owner)][1]), None)
        path = " ".join(f"{frame.f_code.co_name}:{frame.f_lineno}" for frame in calls)
        key = f"{site or ''}|{zlib.crc32(path.encode()):x}"
        if site is None:
            site = next(filter(None, map(self.made_at, self._owners(start))), self.run_site)
        by_keras = any(_package(frame) in compat.KERAS_3 for frame in calls)
        return Place(site, key, getattr(layer, "name", ""), _purpose(calls, layer), by_keras)

    def _paused_replica(self) -> FrameType | None:
        """Between replicas, they are paused at the line that asked for the work."""
        if self._replica_thread is None or compat.replica() is not None:
            return None
        return sys._current_frames().get(self._replica_thread)

    def _stack(self, frame: FrameType | None) -> Iterator[FrameType]:
        while frame and frame.f_code is not self._boundary:
            yield frame
            frame = frame.f_back

    def _up_to_the_script(self, start: FrameType) -> tuple[Site | None, list[FrameType]]:
        """The innermost line of the user's, and the frames from `start` to it."""
        calls = []
        for frame in self._stack(start):
            calls.append(frame)
            if file := self._sites.user_file(frame.f_code.co_filename):
                return Site(file, frame.f_lineno), calls
        return None, calls

    def _owners(self, start: FrameType) -> Iterator[Any]:
        """The layers, losses and optimizers that are at work, innermost first."""
        for frame in self._stack(start):
            if frame.f_code.co_name in ENTRIES and id(owner := frame.f_locals.get("self")) in self._made:
                yield owner


def _package(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def _purpose(calls: list[FrameType], layer: Any) -> Purpose:
    functions = {frame.f_code.co_name for frame in calls if _package(frame) in compat.PACKAGES}
    classes = {kind.__name__ for kind in type(layer).__mro__ if kind.__module__.partition(".")[0] in compat.PACKAGES}
    if functions & compat.DROPOUT_FUNCTIONS or classes & compat.DROPOUT_LAYERS:
        return "dropout"
    return "clip" if functions & compat.CLIP_FUNCTIONS else ""
