"""Reads the marks that probes/boot leaves in a Python that lacks samestep."""

import os
import shlex
import time
from contextlib import suppress
from pathlib import Path

import psutil

from samestep.recording.reader import Recording

LAUNCHER_SECONDS = 2  # for a Python that only starts the real one to have done so


def problem(recording: Recording, keeper_pid: int, command_is_python: bool) -> str:
    """Why the run cannot be observed, if that is certain by now."""
    marks = list(recording.folder.glob("unobserved-training.*"))
    if command_is_python and not recording.processes:
        marks += [mark for mark in recording.folder.glob("unobserved.*") if _works_alone(mark, keeper_pid)]
    if not marks:
        return ""
    python, _, error = os.readlink(marks[0]).partition("\n")
    return (
        f"samestep is not installed in the environment of {python} ({error}), so it cannot observe the command. "
        f"Install it there: run `{shlex.quote(python)} -m pip install .` in a clone of samestep"
    )


def _works_alone(mark: Path, keeper_pid: int) -> bool:
    """Whether it is the command itself, and has started no other process."""
    with suppress(psutil.NoSuchProcess, FileNotFoundError):
        process = psutil.Process(int(mark.suffix[1:]))
        had_time = time.time() - mark.lstat().st_mtime > LAUNCHER_SECONDS
        return had_time and process.ppid() == keeper_pid and not process.children()
    return False
