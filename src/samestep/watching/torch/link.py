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
from contextlib import suppress
from pathlib import Path

import torch
import torch.distributed as dist

from samestep.probes.torch import c10d
from samestep.watching import messages
from samestep.watching.judge import STOPPED, Judge
from samestep.watching.measure import Measure
from samestep.watching.messages import Answer, Frame, Orders, Position, Request, Status, StepSummary
from samestep.watching.settings import OF_OTHER_RANKS, Settings
from samestep.watching.torch.scan import LEFT_OUT
from samestep.watching.torch.traffic import Traffic

BEAT_SECONDS = 0.25  # between rounds of talk: rare enough to cost the job nothing
LAST_BEAT_SECONDS = 0.02  # the same while the job waits for us to leave
QUIET_SECONDS = 1.5  # without progress for this long, a rank sends its stack
FAREWELL_SECONDS = 3  # that a finished job waits for its last steps to be judged
MAX_QUEUED = 4096  # measures; later ones are dropped, so that the step never waits
MAX_FRAMES = 40  # the innermost of a stack
_GENERATIONS = itertools.count()  # a script may join one process group after another
MAX_UNREAD = 64  # messages that a rank leaves in the store before it waits for rank 0


class Link:
    def __init__(self, settings: Settings, traffic: Traffic, recent: deque[Measure]) -> None:
        together = dist.is_initialized()
        self.rank: int = dist.get_rank() if together else 0
        self.world_size: int = dist.get_world_size() if together else 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = (
            dist.PrefixStore(f"samestep/{attempt}/{next(_GENERATIONS)}", c10d.second_connection_to_store())
            if together
            else dist.HashStore()
        )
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
        self._num_sent = 0
        self._num_read = [0] * self.world_size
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

    def send(self, measure: Measure) -> None:
        with suppress(queue.Full):
            self._measures.put_nowait(measure)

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
        try:
            while not self._beat() and not self._abandoned:
                if self._leaving.wait(BEAT_SECONDS):
                    time.sleep(LAST_BEAT_SECONDS)
        except Exception as error:
            if not c10d.is_lost_connection(error):  # or rank 0 or the launcher has gone, and the job is over
                print(f"samestep: no longer watching, after an error of its own: {error!r}", file=sys.stderr)

    def _beat(self) -> bool:
        """One round of talk. Returns whether it was the last."""
        store = self._store
        leaving = self._leaving.is_set()
        orders: Orders = messages.decode(store.get("orders")) if self._count("num-orders") else Orders()
        if orders.stop:
            sys.stderr.flush()
            os._exit(STOPPED)
        if orders.done:
            return True
        if self._num_sent - self._count(f"num-read/{self.rank}") < MAX_UNREAD:
            store.set(f"{self.rank}/{self._num_sent}", messages.encode(self._status(orders, leaving)))
            self._num_sent = store.add(f"num-sent/{self.rank}", 1)
        if self._judge:
            self._consult(self._judge, orders)
        return False

    def _count(self, key: str) -> int:
        """Counters tell what is there, since an older store cannot be asked for a key without waiting for it."""
        return self._store.add(key, 0)

    def _consult(self, judge: Judge, standing: Orders) -> None:
        store = self._store
        for rank in range(self.world_size):
            unread = range(self._num_read[rank], self._count(f"num-sent/{rank}"))
            for number in unread:
                judge.receive(rank, messages.decode(store.get(f"{rank}/{number}")))
                store.delete_key(f"{rank}/{number}")
            if unread:
                self._num_read[rank] = store.add(f"num-read/{rank}", len(unread))
        orders = judge.decide()
        if orders != standing:
            store.set("orders", messages.encode(orders))
            store.add("num-orders", 1)
            if orders.stop:  # the store may live in this process, so let the others read it first
                time.sleep(2 * BEAT_SECONDS)

    def _status(self, orders: Orders, leaving: bool) -> Status:
        summaries = self._take_summaries()
        answer = self._answer(orders.request)
        quiet_seconds = self._quiet_seconds()
        position = self._position(leaving) if quiet_seconds > QUIET_SECONDS or leaving else None
        return Status(summaries, leaving, self.broken, quiet_seconds, answer, position)

    def _take_summaries(self) -> tuple[StepSummary, ...]:
        summaries = []
        while not self._measures.empty():
            measure = self._measures.get()
            summary = measure.summary()
            if measure.tables or not math.isfinite(summary.loss or 0):
                self._recent.append(measure)
                summaries.append(summary)
        return tuple(summaries)

    def _answer(self, request: Request | None) -> Answer | None:
        if request is None or request.number <= self._answered:
            return None
        self._answered = request.number
        details = tuple(measure.details() for measure in self._recent if measure.step in request.steps)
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
