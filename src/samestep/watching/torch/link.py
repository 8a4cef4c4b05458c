"""Each rank's watching thread. It talks through torch.distributed's store, which still answers during a hang."""

import itertools
import math
import os
import queue
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from samestep.probes.torch import c10d
from samestep.watching.judge import STOPPED, Judge
from samestep.watching.measure import Measure
from samestep.watching.messages import (
    Answer,
    Frame,
    Orders,
    Position,
    Request,
    Saved,
    SnapshotOrder,
    Status,
    StepSummary,
)
from samestep.watching.post import NUM_NAMES, Post, beat_seconds
from samestep.watching.settings import OF_OTHER_RANKS, Settings
from samestep.watching.torch.scan import LEFT_OUT
from samestep.watching.torch.traffic import Traffic
from samestep.watching.torch.unseen import DEVICE

SHORT_BEAT_SECONDS = 0.02  # while the ranks meet, and while the job waits for us to leave
QUIET_SECONDS = 1.5  # without progress for this long, a rank sends its stack
FAREWELL_SECONDS = 3  # that a finished job waits for its last steps to be judged
MAX_QUEUED = 4096  # measures; later ones are dropped, so that the step never waits
MAX_FRAMES = 40  # the innermost of a stack
_GENERATIONS = itertools.count()  # a script may join one process group after another
MEETING_SECONDS = 3  # that the job waits, once, to learn of the other ranks
LIKELY_SECONDS = 20  # and for a rank that is expected. With GPUs, one host may be far ahead of another
READING_SECONDS = 0.1  # that a beat waits for the device


class Link:
    def __init__(self, settings: Settings, traffic: Traffic, recent: deque[Measure]) -> None:
        together = dist.is_initialized()
        self.rank: int = dist.get_rank() if together else 0
        self.world_size: int = dist.get_world_size() if together else 1
        prefix = f"samestep/{next(_GENERATIONS)}" if together else ""
        store = dist.PrefixStore(prefix, c10d.second_connection_to_store()) if together else dist.HashStore()
        self._post = Post(store, self.rank, self.world_size)
        self._traffic = traffic
        self._recent = recent
        machine = {
            "framework": f"torch {torch.__version__}",
            "backend": str(dist.get_backend()) if together else "none",
        }
        self._judge = Judge(settings, self.world_size, machine, LEFT_OUT) if self.rank == 0 else None
        if self.rank and settings.report:
            with suppress(OSError):  # the folder may be on another machine
                Path(settings.report + OF_OTHER_RANKS).touch()
        self._measures: queue.Queue[Measure] = queue.Queue(maxsize=MAX_QUEUED)
        self._main = threading.get_ident()
        self._pid = os.getpid()
        self._summaries: deque[StepSummary] = deque(maxlen=MAX_QUEUED)
        self._to_read, self._all_read = threading.Event(), threading.Event()
        self._connected = threading.Event()
        self._writing = threading.Lock()
        self._snapshot_order: SnapshotOrder | None = None
        self._followed_order: SnapshotOrder | None = None
        self._sent_position: Position | None = None
        self.saved: Saved | None = None
        self.step = 0  # that the job is in, if it can keep snapshots
        self._answered = 0
        self._progress: tuple[int, int] | None = None  # the number of collectives, and the last step that was sent
        self._progressed_at = time.monotonic()
        self._leaving = threading.Event()
        self.closed = False
        self.broken = False
        self._crashed = False
        self._abandoned = False
        self._thread = threading.Thread(target=self._run, name="samestep-watch", daemon=True)
        self._thread.start()
        threading.Thread(target=self._read, name="samestep-read", daemon=True).start()

    def send(self, measure: Measure) -> None:
        with suppress(queue.Full):
            self._measures.put_nowait(measure)

    def all_arrive(self, place: str, is_likely: bool) -> bool:
        """Where the ranks cannot be asked, they are taken to do alike."""
        if self.world_size == 1 or not self._connected.wait(MEETING_SECONDS):
            return True
        return self._post.all_arrive(place, LIKELY_SECONDS if is_likely else MEETING_SECONDS)

    def run_name(self) -> str:
        """The same on all ranks."""
        self._connected.wait(MEETING_SECONDS)
        return "{}-{:03}".format(*divmod(self._post.attempt, NUM_NAMES))

    def take_snapshot_order(self, step: int) -> SnapshotOrder | None:
        order = self._snapshot_order
        if order is None or order.step > step or order == self._followed_order:
            return None
        self._followed_order = order
        return order

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Meanwhile the job is not stopped, nor taken to hang."""
        with self._writing:
            yield

    def close(self) -> None:
        """Lets the last steps be judged. It never holds the job up for long."""
        if not self.closed and os.getpid() == self._pid:
            self.closed = True
            self._crashed = hasattr(sys, "last_value") or sys.exc_info()[0] not in (None, SystemExit)
            self._leaving.set()
            self._thread.join(FAREWELL_SECONDS)
            self._abandoned = True
            self._thread.join(1)

    def _run(self) -> None:
        began = time.monotonic()
        try:
            while not self._beat() and not self._abandoned:
                is_meeting = self._post.awaits_a_rank and time.monotonic() - began < MEETING_SECONDS
                if is_meeting or self._leaving.wait(beat_seconds(self.world_size)):
                    time.sleep(SHORT_BEAT_SECONDS)
        except Exception as error:
            if not c10d.is_lost_connection(error):  # or rank 0 or the launcher has gone, and the job is over
                print(f"samestep: no longer watching, after an error of its own: {error!r}", file=sys.stderr)
        finally:
            self._abandoned = True
            self._to_read.set()

    def _beat(self) -> bool:
        """One round of talk. Returns whether it was the last."""
        post = self._post
        if not post.is_connected():
            return False
        self._connected.set()
        orders = post.orders()
        self._snapshot_order = orders.snapshot
        if orders.stop:
            with self._writing:
                sys.stderr.flush()
                os._exit(STOPPED)
        if orders.done:
            return True
        if self._judge:
            self._consult(self._judge, orders)
        elif post.has_room():
            post.send(self._status(orders))
        return False

    def _consult(self, judge: Judge, standing: Orders) -> None:
        judge.receive(0, self._status(standing))
        for rank, status in self._post.collect():
            judge.receive(rank, status)
        orders = judge.decide()
        self._post.give(orders)
        if orders.stop:  # the store may live in this process, so let the others read it first
            time.sleep(beat_seconds(self.world_size))

    def _status(self, orders: Orders) -> Status:
        leaving = self._leaving.is_set()
        is_read = self._have_measures_read()
        summaries = tuple(self._summaries.popleft() for _ in range(len(self._summaries)))
        quiet_seconds = self._quiet_seconds()
        position = self._position(leaving) if quiet_seconds > QUIET_SECONDS or leaving else None
        stays = position is not None and position == self._sent_position
        self._sent_position = position
        return Status(
            summaries,
            leaving and is_read,
            self.broken,
            quiet_seconds,
            self._answer(orders.request),
            None if stays else position,
            stays,
            self.step,
            self._writing.locked(),
            self.saved,
        )

    def _have_measures_read(self) -> bool:
        """A scan that is queued behind a collective is never ready in a hang, so another thread waits for it."""
        if not self._measures.unfinished_tasks:
            return True
        self._all_read.clear()
        self._to_read.set()
        return self._all_read.wait(READING_SECONDS)

    def _read(self) -> None:
        try:
            while self._to_read.wait() and not self._abandoned:
                self._to_read.clear()
                while not self._measures.empty():
                    with DEVICE:
                        self._summarise(self._measures.get())
                    self._measures.task_done()
                self._all_read.set()
        except Exception as error:
            self.broken = True
            print(f"samestep: no longer watching, after an error of its own: {error!r}", file=sys.stderr)

    def _summarise(self, measure: Measure) -> None:
        summary = measure.summary()
        if measure.tables or not math.isfinite(summary.loss or 0):
            self._recent.append(measure)
            self._summaries.append(summary)

    def _answer(self, request: Request | None) -> Answer | None:
        if request is None or request.number <= self._answered:
            return None
        self._answered = request.number
        details = tuple(measure.details() for measure in list(self._recent) if measure.step in request.steps)
        return Answer(request.number, details)

    def _quiet_seconds(self) -> float:
        progress = self._traffic.num_calls, self._recent[-1].step if self._recent else 0
        if progress != self._progress:
            self._progress = progress
            self._progressed_at = time.monotonic()
        return time.monotonic() - self._progressed_at

    def _position(self, leaving: bool) -> Position:
        frames = traceback.extract_stack(sys._current_frames().get(self._main))[-MAX_FRAMES:]
        stack = tuple(Frame(frame.filename, frame.lineno or 0, frame.name) for frame in frames)
        return Position(tuple(self._traffic.calls), self._traffic.waiting, stack, leaving and not self._crashed)
