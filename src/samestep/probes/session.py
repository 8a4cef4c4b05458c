"""What the probes of one process share: the plan, the writer, and where in a step the script is."""

import atexit
import faulthandler
import os
import platform
import re
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

from samestep.probes import patch
from samestep.probes.patch import Original, Patch
from samestep.probes.sites import OUR_FRAMES, Sites
from samestep.probes.source import Source
from samestep.recording import cluster
from samestep.recording.events import (
    End,
    Event,
    Failure,
    Guess,
    GuessKind,
    Note,
    NoteKind,
    Setting,
    Site,
    Start,
    ThreadFailure,
)
from samestep.recording.plan import DEFAULT_WORLD_SIZE, WORLD_VARIABLE, Changes, Plan
from samestep.recording.store import Store
from samestep.recording.writer import Writer

# With the observers off, only the message tells that a rank failed because another had.
PEER_IS_GONE = re.compile("Connection (closed|reset) by peer")


class Session:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.folder = Path(plan.folder)
        self.store = Store(Path(plan.store))
        self.sites = Sites(plan.root, began=(self.folder / "plan.json").stat().st_mtime)
        self.step = plan.start_step
        self.tower = 0
        self.modules: list[str] = []  # the modules being called, outermost first
        self.num_backwards = 0  # in this step
        self.in_backward = False
        self.in_optimizer = False
        self.in_collective = False
        self.past_window = False  # past the compared steps, running only to see whether the ranks hang
        self.in_tail = False  # a reference is past its last step, running only to evaluate or save
        self.at_release: list[Callable[[], None]] = []  # once the whole plan is known
        self.at_step_end: list[Callable[[], None]] = []
        self.at_finish: list[Callable[[], None]] = []
        self.describe_machine: Callable[[], dict[str, str]] = dict
        self._thread = threading.local()
        self._counts: Counter[Any] = Counter()
        self._sources: dict[int | None, Source] = {}
        self._forget_process()
        os.register_at_fork(after_in_child=self._forget_process)

    def _forget_process(self) -> None:
        self._writer: Writer | None = None
        self._hosted: list[Writer] = []
        self._notes: set[str] = set()
        self._started = self._ended = False
        self.rank = cluster.place_in_job(os.environ)[0]
        self.world_size = 1

    @property
    def num_devices(self) -> int:
        """How many devices the script should find, on all its machines together."""
        return self.plan.world_size or int(os.environ.get(WORLD_VARIABLE, DEFAULT_WORLD_SIZE))

    @property
    def num_nodes(self) -> int:
        return int(os.environ.get("GROUP_WORLD_SIZE") or os.environ.get(cluster.NODES_VARIABLE, "1"))

    @property
    def changes(self) -> Changes:
        return self.plan.changes

    def follow(self, plan: Plan) -> None:
        """A run that was started early gets its whole plan only now."""
        if self.plan.held:
            self.plan, self.step = plan, plan.start_step
        while self.at_release:
            self.at_release.pop()()

    @property
    def first_observed_step(self) -> int:
        return max(self.plan.from_step, self.plan.start_step)

    @property
    def begins_at_snapshot(self) -> bool:
        """Whether this is the script's first step, and stands for a later one."""
        return self.step == self.plan.start_step > 1

    @property
    def replaying(self) -> bool:
        return self.plan.mode != "record"

    @property
    def is_reference(self) -> bool:
        return self.plan.mode == "reference"

    @property
    def source(self) -> Source:
        return self.source_of(self.rank)

    def source_of(self, rank: int) -> Source:
        repeated = None if self.is_reference else rank
        if repeated not in self._sources:
            self._sources[repeated] = Source(self.plan, repeated)
        return self._sources[repeated]

    @property
    def observing(self) -> bool:
        return self.step >= self.plan.from_step and not (self.past_window or self.muted)

    @property
    def muted(self) -> bool:
        return self._ended or getattr(self._thread, "muted", False)

    @contextmanager
    def mute(self) -> Iterator[None]:
        """What this thread does meanwhile is no part of the step: a loader's insides, or our own work."""
        before, self._thread.muted = getattr(self._thread, "muted", False), True
        try:
            yield
        finally:
            self._thread.muted = before

    def count(self, *key: Any) -> int:
        """How often this key came up before in this step."""
        self._counts[key] += 1
        return self._counts[key] - 1

    def next_step(self) -> None:
        self.step += 1
        self.num_backwards = 0
        self._counts.clear()
        for reset in self.at_step_end:
            reset()

    def emit(self, event: Event) -> None:
        if self._writer is None:
            self._writer = Writer(self.folder)
        if not self._started and not isinstance(event, (Note, Setting, Guess, Failure, ThreadFailure)):
            self.announce(*cluster.place_in_job(os.environ))
        self._writer.write(event)

    def announce(self, rank: int, world_size: int, backend: str = "") -> None:
        self.rank, self.world_size, self._started = rank, world_size, True
        self.emit(self._start(rank, world_size, backend, self.describe_machine()))

    def host(self, world_size: int, backend: str, machine: dict[str, str]) -> None:
        """Says that all the ranks live in this process. Their events go through `emit_as`."""
        for rank in range(world_size):
            if rank == len(self._hosted):
                self._hosted.append(Writer(self.folder, f"process-{os.getpid()}-{rank}"))
            self.emit_as(rank, self._start(rank, world_size, backend, machine))

    def emit_as(self, rank: int, event: Event) -> None:
        self._hosted[rank].write(event)

    def _start(self, rank: int, world_size: int, backend: str, machine: dict[str, str]) -> Start:
        faulthandler.register(signal.SIGUSR2, file=2, all_threads=False)
        system = {"system": platform.platform(), "python": platform.python_version()}
        return Start(self.step, os.getpid(), rank, world_size, {**system, **machine}, backend)

    def note(self, kind: NoteKind, text: str, even_muted: bool = False) -> None:
        if text not in self._notes and (even_muted or not self.muted):
            self._notes.add(text)
            self.emit(Note(self.step, kind, text))

    def apply(self, patches: Iterable[Patch]) -> None:
        patch.apply(patches, self.do_without)

    def do_without(self, missing: Patch) -> None:
        self.note("unchecked", f"{missing.serves or 'what needs a missing hook'} ({missing.absence})", even_muted=True)

    def state(self, name: str, value: object) -> None:
        self.emit(Setting(self.step, name, str(value)))

    def guess(self, kind: GuessKind, subject: object) -> None:
        if self.is_reference and not self.count(Guess, kind, subject):
            self.emit(Guess(self.step, kind, str(subject)))

    def refuse(self, reason: str) -> NoReturn:
        self.emit(Note(self.step, "unsupported", reason))
        self.park()

    def stop(self) -> NoReturn:
        self.finish("stopped")
        self.park()

    def finish(self, reason: Literal["finished", "stopped"] = "finished") -> None:
        if (self._started or self._hosted) and not self._ended:
            self._ended = True
            for task in self.at_finish:
                task()
            for writer in filter(None, [self._writer, *self._hosted]):
                writer.write(End(self.step, reason))

    def park(self) -> NoReturn:
        """Waits for the parent to end us. Exiting would let the script's `finally` blocks save or upload."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        while (self.folder / "plan.json").exists():
            time.sleep(1)
        os._exit(0)

    def end_tail(self) -> None:
        if self.in_tail:
            self.stop()

    def _fail(self, error: BaseException) -> None:
        self.end_tail()  # all steps were compared, and what it did not get to is listed as not checked
        if not self._ended:
            self._ended = True
            in_collective = self.in_collective or bool(PEER_IS_GONE.search(str(error)))
            lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))
            stack = tuple(Site(file, line) for path, line in lines if (file := self.sites.user_file(path)))
            self.emit(Failure(self.step, _as_the_script_saw_it(error), time.time(), in_collective, stack))

    def watch_for_the_end(self) -> list[Patch]:
        def excepthook(original: Original, kind: type, error: BaseException, trace: Any) -> None:
            self._fail(error)
            original(kind, error, trace)

        def thread_hook(original: Original, death: Any) -> None:
            if not self._ended and isinstance(death.exc_value, Exception):
                self.emit(ThreadFailure(self.step, _as_the_script_saw_it(death.exc_value)))
            original(death)

        def run_child(original: Original, *args: Any) -> None:
            self.guarded(original, *args)
            self.finish()  # a forked child skips atexit

        atexit.register(self.finish)
        return [
            Patch("sys", "excepthook", excepthook),
            Patch("threading", "excepthook", thread_hook),
            Patch("multiprocessing.process", "BaseProcess.run", run_child),
        ]

    def guarded(self, function: Original, *args: Any) -> Any:
        """Calls a worker's main function, whose errors never reach sys.excepthook."""
        try:
            return function(*args)
        except Exception as error:
            self._fail(error)
            raise


def _as_the_script_saw_it(error: BaseException) -> str:
    """The traceback without the frames that only passed a call on. If we raised the error, our line stays."""
    frames = traceback.TracebackException.from_exception(error)
    frames.stack[:-1] = [frame for frame in frames.stack[:-1] if not frame.filename.startswith(OUR_FRAMES)]
    return "".join(frames.format())
