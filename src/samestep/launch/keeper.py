"""The first process of a run. It contains writes, starts the command, and outlives all that the command starts.

Its one argument is a JSON object. It ends the run by itself if the parent dies.
"""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from samestep.launch import caches, group_folders, mounts, overlay, schedulers, workcopy
from samestep.recording import files
from samestep.recording.plan import note_exit

PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    keep(json.loads(sys.argv[1]))


def _enter_overlay(job: dict[str, Any], view: Path, shared: Path) -> None:
    named = [Path(word.rpartition("=")[2]) for word in job.get("argv", []) if os.sep in word and "://" not in word]
    roots = [Path.cwd(), *caches.by_variable().values(), *named]
    as_user = mounts.unshare()
    found = group_folders.below(roots) if as_user and job["processes"] else []
    if found:
        (view / files.HAS_GROUP_FOLDERS).touch()
    overlay.enter(view, shared, overlay.options(as_user, job.get("sets_files_aside", False)), found)
    schedulers.cover_real_programs(shared)


def keep(job: dict[str, Any]) -> None:
    folder, shared = Path(job["folder"]), Path(job["shared"])
    if job["overlay"]:
        _enter_overlay(job, folder / "view", shared)
    else:
        workcopy.refuse_writes_outside(shared)
    if not job["processes"]:
        return
    if job.get("files_from"):
        files.restore(Path(job["files_from"]), Path("/") if job["overlay"] else folder / "view" / files.COPY_ROOT)
    (folder / files.BEGAN).touch()
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that daemons stay in our tree
    # In sessions of their own, so that a wrapper which signals its whole group does not reach us.
    running = {
        name: subprocess.Popen(job["argv"], env={**os.environ, **extra}, start_new_session=True)
        for name, extra in job["processes"].items()
    }
    while os.getppid() == job["parent"]:
        time.sleep(0.02)
        for name in [name for name, process in running.items() if process.poll() is not None]:
            note_exit(folder, name, running.pop(name).returncode)
    from samestep.launch.processes import end_descendants

    end_descendants(os.getpid())
