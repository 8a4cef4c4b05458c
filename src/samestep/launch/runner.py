"""Runs commands under the probes. All the runs of one check share a private folder.

Most of a short run is Python importing its framework. So a job that is likely to come next is started early, and its
processes wait after that import until they are given their plan.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import psutil

from samestep.launch import caches, environment, overlay, schedulers, workcopy
from samestep.launch.command import Command, search_path
from samestep.launch.environment import BOOT
from samestep.launch.jobs import Job
from samestep.launch.processes import end_descendants
from samestep.launch.progress import RunProgress
from samestep.launch.run import Run
from samestep.launch.supervisor import supervise
from samestep.recording import files, reader
from samestep.recording.mirror import Mirror
from samestep.recording.plan import RELEASE_FILE, Changes, Plan, exit_statuses
from samestep.recording.store import STORE, Store

# Only Python can be held. A wrapper in another language would do its work beside the run before it.
DIRECT_PROGRAMS = ("python", "torchrun", "accelerate")
MAX_IMPORT_SECONDS = 60  # a run's time counts its start-up, but not all of its wait
WAITING_BYTES = 4 << 30  # free memory for each waiting process: several times its own, so that the run keeps its room


@dataclass(frozen=True)
class _Started:
    job: Job
    plan: Plan  # with its paths
    folder: Path
    keeper: subprocess.Popen[bytes]
    downloads: frozenset[Path]  # those that its view of the files began with
    time: float = field(default_factory=time.monotonic)


class Runner:
    def __init__(self, timeout: float, progress: Callable[[str], None]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="samestep-")).resolve()
        self.store = self.folder / STORE
        self.store.mkdir()
        schedulers.write_stand_ins(self.folder)
        self.latest = self.folder
        self.history: list[tuple[Job, Run]] = []
        self._timeout = timeout
        self._progress = progress
        self._num_runs = 0
        self._waiting: list[_Started] = []

    @cached_property
    def has_overlay(self) -> bool:
        if sys.platform != "linux" or os.environ.get("SAMESTEP_NO_OVERLAY"):
            return False
        trial = self.folder / "trial"
        (trial / "view").mkdir(parents=True)
        keeper = start_keeper(self._orders(trial, in_overlay=True), Path.cwd(), dict(os.environ), trial / "output.log")
        keeper.wait()
        _remove(trial)
        return keeper.poll() == 0

    def describe_protection(self) -> str:
        if self.has_overlay:
            return "the script's writes went to a private overlay, which was discarded"
        others = "any write elsewhere" if workcopy.landlock_version() else "Python's own writes elsewhere (only those)"
        return f"the script ran in a copy of its folder, and {others} would be refused"

    def run(self, job: Job, title: str, timeout: float | None = None, then: Sequence[Job] = ()) -> Run:
        self._progress(title)
        started = self._release(job) or self._start(job)
        self.latest = started.folder
        began = max(started.time, time.monotonic() - MAX_IMPORT_SECONDS)
        try:
            for upcoming in then:
                self._start_early(upcoming)
            progress = RunProgress(title, job.plan, self._progress)
            seconds, is_python = timeout or self._timeout, job.command.is_python
            run = supervise(started.keeper, started.folder, seconds, progress, is_python, job.is_a_survey)
            run = replace(run, seconds=time.monotonic() - began)
        finally:
            self._end(started)
        self.history.append((job, run))
        return run

    def run_helper(self, module: str, *arguments: str) -> reader.Recording:
        folder = self._new_folder("helper")
        python = shutil.which("python", path=search_path()) or sys.executable
        with (folder / "output.log").open("wb") as log:
            argv = [python, "-m", module, str(folder), str(self.store), *arguments]
            subprocess.run(argv, cwd=folder, stdout=log, stderr=log, check=False)
        recording = reader.read(folder)
        self.history.append((Job(Command((module, *arguments)), Plan()), Run(recording)))
        return recording

    def clean_up(self, keep: bool) -> None:
        """Leaves the logs, or everything if asked."""
        self._drop_waiting(self._waiting)
        _remove(self.folder / overlay.DOWNLOADS)
        _remove(self.folder / schedulers.FOLDER)
        if not keep:
            _remove(self.store)
            for path in self.folder.glob("*/*"):
                if path.name != "output.log":
                    _remove(path)

    def discard(self) -> None:
        self._drop_waiting(self._waiting)
        _remove(self.folder)

    def _start(self, job: Job, held: bool = False) -> _Started:
        folder, cwd = self._new_folder(job.plan.crash_control or job.plan.restart or job.plan.mode), Path.cwd()
        (folder / "view").mkdir()
        argv, variables = schedulers.argv_of(job.command, self.folder), environment.for_run(job.plan, folder)
        plan = replace(
            job.plan, folder=str(folder), store=str(self.store), source=self._source(job), root=str(cwd), held=held
        )
        if not self.has_overlay:
            copy = _prepare_copy(cwd, folder, self.folder, variables)
            argv = [word.replace(f"{cwd}{os.sep}", f"{copy}{os.sep}") for word in argv]
            plan, cwd = replace(plan, root=str(copy), writable=str(self.folder)), copy
        plan.save(folder / "plan.json")
        processes = schedulers.processes_of(job.command, plan, self.folder, variables)
        if "command" not in processes:
            (folder / "num-processes").write_text(str(len(processes)))
        files_from = plan.source if plan.restart == "resumed" else ""
        orders = self._orders(folder, self.has_overlay, argv=argv, processes=processes, files_from=files_from)
        orders["sets_files_aside"] = plan.restart == "unbroken"
        keeper = start_keeper(orders, cwd, environment.inherited(), folder / "output.log")
        return _Started(job, plan, folder, keeper, self._downloads())

    def _start_early(self, job: Job) -> None:
        is_direct = job.command.bare or Path(job.command.words[0]).name.startswith(DIRECT_PROGRAMS)
        has_room = psutil.virtual_memory().available > WAITING_BYTES * job.num_processes
        if self.has_overlay and is_direct and has_room and not self._waiting_for(job):
            self._waiting.append(self._start(job, held=True))

    def _waiting_for(self, job: Job) -> _Started | None:
        self._drop_waiting([entry for entry in self._waiting if self._is_outdated(entry, job)])
        return next((entry for entry in self._waiting if entry.job.plan.mode == job.plan.mode), None)

    def _is_outdated(self, waiting: _Started, job: Job) -> bool:
        if waiting.downloads != self._downloads():
            return True  # it would fetch them again
        if exit_statuses(waiting.folder) or waiting.keeper.poll() is not None:
            return True  # it ended before its turn
        return waiting.job.plan.mode == job.plan.mode and _fixed_at_start(waiting.job) != _fixed_at_start(job)

    def _release(self, job: Job) -> _Started | None:
        waiting = self._waiting_for(job)
        if waiting:
            self._waiting.remove(waiting)
            paths = waiting.plan
            plan = replace(job.plan, folder=paths.folder, store=paths.store, source=self._source(job), root=paths.root)
            plan.save(waiting.folder / RELEASE_FILE)
        return waiting

    def _drop_waiting(self, unwanted: list[_Started]) -> None:
        for entry in list(unwanted):
            self._waiting.remove(entry)
            _kill(entry.keeper)
            _remove(entry.folder)

    def _end(self, started: _Started) -> None:
        _kill(started.keeper)
        Store(self.store).drop_unfinished()
        overlay.keep_downloads(started.folder / "view", self.folder)
        for mark in (started.folder / "view" / files.OWN_SHARED_MEMORY).glob("*"):
            _remove(files.SHARED_MEMORY / mark.name)
        _remove(started.folder / "view")
        _remove(started.folder / schedulers.LINKS)

    def _source(self, job: Job) -> str:
        return str(self.folder / job.plan.source)

    def _downloads(self) -> frozenset[Path]:
        return frozenset((self.folder / overlay.DOWNLOADS).rglob("*"))

    def _new_folder(self, name: str) -> Path:
        self._num_runs += 1
        folder = self.folder / f"{self._num_runs}-{name}"
        folder.mkdir()
        return folder

    def _orders(self, folder: Path, in_overlay: bool, **more: Any) -> dict[str, Any]:
        """For the keeper."""
        orders = {"folder": str(folder), "shared": str(self.folder), "overlay": in_overlay, "parent": os.getpid()}
        return {**orders, "processes": {}, **more}


def _fixed_at_start(job: Job) -> Job:
    """A job, without what a waiting process can still be told."""
    own = job.plan.changes
    changes = Changes(visible_devices=own.visible_devices) | own.of_degrees
    plan = replace(job.plan, source="", start_step=1, last_step=None, first_seed=None, placement="", changes=changes)
    return replace(job, plan=plan)


def _kill(keeper: subprocess.Popen[bytes]) -> None:
    end_descendants(keeper.pid)
    keeper.kill()
    keeper.wait()


def start_keeper(orders: dict[str, Any], cwd: Path, env: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    # The working folder stays off its path, so that a user's `random.py` cannot hide a standard module.
    code = "import sys; sys.path[0] = sys.argv[2]; from samestep.launch.keeper import main; main()"
    argv = [sys.executable, "-c", code, json.dumps(orders), str(BOOT.parents[2])]
    with log.open("wb") as output:
        return subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )


def _prepare_copy(cwd: Path, folder: Path, shared: Path, variables: dict[str, str]) -> Path:
    view = folder / "view"
    mirror = Mirror(view / files.COPY_ROOT)
    copy = mirror.place_of(cwd)
    workcopy.copy_folder(cwd, copy, leave_out=shared)
    workcopy.link_neighbours(cwd, copy)
    (view / files.USERS_SHARED_MEMORY).write_text(json.dumps([path.name for path in files.SHARED_MEMORY.glob("*")]))
    (view / files.OWN_SHARED_MEMORY).mkdir()
    variables.update(caches.in_mirror(mirror))
    temporary = shared / "tmp"  # short, because socket paths are made in it
    _remove(temporary)
    temporary.mkdir()
    variables.update(
        dict.fromkeys(("TMPDIR", "MPLCONFIGDIR", "TRITON_CACHE_DIR"), str(temporary)),
        PWD=str(copy),
        PYTHONDONTWRITEBYTECODE="1",
    )
    return copy


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
        return
    # The kernel leaves an overlay's work folders with no permissions at all.
    for parent, folders, _ in os.walk(path):
        for name in folders:
            if not os.path.islink(inner := os.path.join(parent, name)):
                os.chmod(inner, 0o700)
    shutil.rmtree(path, ignore_errors=True)
