"""Follows a run's events until it is over or out of time."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from samestep.analysis import collectives
from samestep.analysis.split import Split
from samestep.launch import unobserved
from samestep.launch.ending import Poll, ending, log_tail
from samestep.launch.processes import Idleness, is_alive
from samestep.launch.run import Run
from samestep.recording.events import ThreadFailure, Update
from samestep.recording.plan import exit_statuses
from samestep.recording.reader import Follower, Recording

POLL_SECONDS = 0.04
PROGRESS_SECONDS = 1  # with no news, progress is still reported this often
DEAD_THREAD_SECONDS = 10  # a thread has died, and no process has computed anything for this long
STACK_SECONDS = 0.1  # for a rank to print its stack before the next one does


def supervise(
    keeper: subprocess.Popen[bytes],
    folder: Path,
    timeout: float,
    progress: Callable[[Recording, float], None],
    command_is_python: bool,
    is_a_survey: bool = False,
) -> Run:
    follower = Follower(folder)
    recording = follower.recording
    began = last_news = last_report = time.monotonic()
    idleness = Idleness()
    while True:
        time.sleep(POLL_SECONDS)
        # Read in this order, so that a process seen to be gone has nothing left to say.
        gone = _gone(recording)
        statuses = exit_statuses(folder)
        keeper_died = keeper.poll() is not None
        if follower.poll():
            last_news = time.monotonic()
        quiet = time.monotonic() - last_news
        if last_news > last_report or time.monotonic() - last_report > PROGRESS_SECONDS:
            last_report = time.monotonic()
            progress(recording, last_report - began)
            if problem := unobserved.problem(recording, keeper.pid, command_is_python):
                return Run(recording, problem)
        deaths = recording.everywhere(ThreadFailure)
        if deaths and min(quiet, idleness.seconds(keeper.pid)) > DEAD_THREAD_SECONDS:
            problem = f"a thread crashed before step {deaths[0].step}, and the script has done nothing since"
            return Run(recording, problem, deaths[0].traceback, crashed=True)
        if keeper_died:
            return Run(recording, "the command could not be started or supervised", log_tail(folder))
        if run := ending(Poll(recording, statuses, gone, quiet)):
            problem = unobserved.problem(recording, keeper.pid, command_is_python)
            return Run(recording, problem) if problem else run
        if is_a_survey and _has_stepped_twice(recording):
            if _has_shown_its_split(recording):
                return Run(recording)
            is_a_survey = False
        if time.monotonic() - began > timeout:
            return _timed_out(recording, timeout)


def _gone(recording: Recording) -> set[int]:
    return {rank.start.rank for rank in recording.ranks if not is_alive(rank.start.pid)}


def _has_shown_its_split(recording: Recording) -> bool:
    """Which experts a rank uses may take more steps to show."""
    split = Split(recording.ranks)
    return split.needs_placing and not split.routes_tokens


def _has_stepped_twice(recording: Recording) -> bool:
    ranks = recording.ranks
    return 0 < len(ranks) == recording.world_size and all(len(rank.of(Update)) > 1 for rank in ranks)


def _timed_out(recording: Recording, timeout: float) -> Run:
    for rank in recording.ranks:
        with suppress(ProcessLookupError):
            os.kill(rank.start.pid, signal.SIGUSR2)  # it prints its stack
        time.sleep(STACK_SECONDS)
    num_steps = min((len(rank.of(Update)) for rank in recording.ranks), default=0)
    problem = f"the time ran out after {timeout:g} s and {num_steps} steps"
    if waiting := collectives.describe_waiting(recording):
        problem += f" ({waiting})"
    return Run(recording, f"{problem}. Raise --timeout, or lower --steps", log_tail(recording.folder), timed_out=True)
