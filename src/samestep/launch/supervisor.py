"""Follows a run's events, and decides when it is over."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from samestep.analysis import collectives
from samestep.launch.processes import Idleness, is_alive
from samestep.recording.events import End, Failure, ThreadFailure, Update
from samestep.recording.plan import exit_statuses
from samestep.recording.reader import Follower, Recording

POLL_SECONDS = 0.04
GRACE_SECONDS = 8  # for a peer of a failed collective to say where it is, or for an interpreter to exit
TRANSPORT_SECONDS = 60  # all ranks are in the same collective, and nothing has happened for this long
DEAD_THREAD_SECONDS = 10  # a thread has died, and no process has computed anything for this long
LOG_TAIL_LINES = 30
STALLED = "the ranks stopped communicating"


@dataclass(frozen=True)
class Run:
    recording: Recording
    problem: str = ""  # why the run did not end as planned
    output: str = ""  # the script's traceback, or the end of its log
    timed_out: bool = False
    seconds: float = 0.0
    crashed: bool = False  # a process died of an error or a signal, which may be our doing


def supervise(
    keeper: subprocess.Popen[bytes], folder: Path, timeout: float, progress: Callable[[Recording, float], None]
) -> Run:
    follower, began = Follower(folder), time.monotonic()
    recording, last_news, last_report = follower.recording, began, began
    idleness = Idleness()
    while True:
        time.sleep(POLL_SECONDS)
        # Read in this order, so that a process seen to be gone has nothing left to say.
        gone = {rank.start.rank for rank in recording.ranks if not is_alive(rank.start.pid)}
        statuses, keeper_died = exit_statuses(folder), keeper.poll() is not None
        if follower.poll():
            last_news = time.monotonic()
        quiet = time.monotonic() - last_news
        if last_news > last_report or time.monotonic() - last_report > 1:
            last_report = time.monotonic()
            progress(recording, last_report - began)
        deaths = recording.everywhere(ThreadFailure)
        if deaths and min(quiet, idleness.seconds(keeper.pid)) > DEAD_THREAD_SECONDS:
            problem = f"a thread crashed before step {deaths[0].step}, and the script has done nothing since"
            return Run(recording, problem, deaths[0].traceback, crashed=True)
        if keeper_died:
            return Run(recording, "the command could not be started or supervised", log_tail(folder))
        if (run := _outcome(recording, statuses, gone, quiet)) is not None:
            return run
        if time.monotonic() - began > timeout:
            return _timed_out(recording, timeout)


def _outcome(recording: Recording, statuses: dict[str, int], gone: set[int], quiet: float) -> Run | None:
    ranks, folder = recording.ranks, recording.folder
    if reasons := recording.notes("unsupported"):
        return Run(recording, reasons[0])
    if "bfloat16" in recording.notes("half"):
        return Run(recording)  # it is started again in float32
    failures = sorted(recording.everywhere(Failure), key=lambda failure: failure.time)
    if failures and not failures[0].in_collective:
        culprit = next((f"rank {rank.start.rank}" for rank in ranks if failures[0] in rank.of(Failure)), "the script")
        return Run(recording, f"{culprit} crashed before step {failures[0].step}", failures[0].traceback, crashed=True)
    all_here = bool(ranks) and len(ranks) == recording.world_size
    ends = [rank.last(End) for rank in ranks]
    if all_here and collectives.waiting_in_conflict(recording) and (quiet > 1 or failures or gone):
        return Run(recording)
    vanished = [
        rank.start.rank for rank in ranks if rank.start.rank in gone and not rank.of(End) and not rank.of(Failure)
    ]
    if vanished:
        status = statuses.get(str(vanished[0]), statuses.get("command") if len(ranks) == 1 else None)
        if status is None and quiet < 0.5:
            return None
        return Run(recording, f"rank {vanished[0]} {_fate(status)}", log_tail(folder), crashed=True)
    # torch with gloo now and then aborts while the interpreter exits, after all the work is done.
    ended = {str(rank.start.rank) for rank in ranks if rank.of(End)} | ({"command"} if all(ends) and ends else set())
    failed = {name: status for name, status in statuses.items() if status > 0 or (status and name not in ended)}
    aborted = all_here and all(ends) and "command" in failed and "SIGABRT" in log_tail(folder)
    if failed and not failures and not aborted:
        name, status = next(iter(failed.items()))
        who = "the command" if name == "command" else f"rank {name}"
        return Run(recording, f"{who} {_fate(status)}", log_tail(folder), crashed=True)
    if (
        all_here
        and collectives.at_rest(recording)
        and (quiet > GRACE_SECONDS or not collectives.is_finishing(recording))
    ):
        finished = [rank.start.rank for rank, end in zip(ranks, ends) if end and end.reason == "finished"]
        exited = all(rank in gone for rank in finished) and quiet > 3 * POLL_SECONDS
        if any(ends) and (not finished or exited or quiet > GRACE_SECONDS):
            return Run(recording)
        if not failures and quiet > 1 and (quiet > TRANSPORT_SECONDS or collectives.deadlocked(recording)):
            return Run(recording, "" if collectives.first_mismatch(recording) else STALLED)
    if failures and quiet > GRACE_SECONDS:
        return Run(recording, "a collective failed", failures[0].traceback, crashed=True)
    if (
        "command" in statuses
        or (statuses and not all_here and quiet > GRACE_SECONDS)
        or _all_exited(statuses, recording)
    ):
        return Run(recording, "a collective failed" if failures else "", log_tail(folder), crashed=bool(failures))
    return None


def _all_exited(statuses: dict[str, int], recording: Recording) -> bool:
    expected = recording.folder / "num-processes"
    return expected.exists() and len(statuses) >= int(expected.read_text())


def _fate(status: int | None) -> str:
    if status is None:
        return "was killed"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which often means that memory ran out"
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def _timed_out(recording: Recording, timeout: float) -> Run:
    for rank in recording.ranks:
        with suppress(ProcessLookupError):
            os.kill(rank.start.pid, signal.SIGUSR2)  # it prints its stack
        time.sleep(0.1)
    num_steps = min((len(rank.of(Update)) for rank in recording.ranks), default=0)
    problem = f"the time ran out after {timeout:g} s and {num_steps} steps"
    if waiting := collectives.describe_waiting(recording):
        problem += f" ({waiting})"
    return Run(recording, f"{problem}. Raise --timeout, or lower --steps", log_tail(recording.folder), timed_out=True)


def log_tail(folder: Path) -> str:
    with (folder / "output.log").open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - 16_384))
        return "\n".join(log.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:])
