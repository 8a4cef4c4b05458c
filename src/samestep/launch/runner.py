"""Runs commands under the probes. All the runs of one check share a private folder."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from samestep.launch import overlay, workcopy
from samestep.launch.command import Command, search_path
from samestep.launch.processes import end_descendants
from samestep.launch.supervisor import Run, supervise
from samestep.recording import reader
from samestep.recording.events import Failure, ThreadFailure, Update
from samestep.recording.plan import DEFAULT_WORLD_SIZE, PLAN_VARIABLE, WORLD_VARIABLE, Plan, rank_environment

BOOT = Path(__file__).parent.parent / "probes" / "boot"
FORCED_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "PYTORCH_JIT": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "NVIDIA_TF32_OVERRIDE": "0",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
    "NCCL_SOCKET_IFNAME": "lo",
    "WANDB_MODE": "disabled",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# A check started inside a job must not inherit that job's place in a cluster.
DROPPED_PREFIXES = ("SLURM_", "OMPI_", "PMI_", "TORCHELASTIC_", "TORCH_DISTRIBUTED_DEBUG", "SAMESTEP_PLAN")


class Runner:
    def __init__(self, timeout: float, progress: Callable[[str], None]) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="samestep-")).resolve()
        self.store = self.folder / "tensors"
        self.store.mkdir()
        self._timeout = timeout
        self._progress = progress
        self._num_runs = 0
        self.latest = self.folder  # the folder of the run that was started last

    @cached_property
    def has_overlay(self) -> bool:
        if sys.platform != "linux" or os.environ.get("SAMESTEP_NO_OVERLAY"):
            return False
        trial = self.folder / "trial"
        (trial / "view").mkdir(parents=True)
        keeper = start_keeper(self._job(trial, in_overlay=True), Path.cwd(), dict(os.environ), trial / "output.log")
        keeper.wait()
        _remove(trial)
        return keeper.poll() == 0

    def describe_protection(self) -> str:
        if self.has_overlay:
            return "the script's writes went to a private overlay, which was discarded"
        others = "any write elsewhere" if workcopy.landlock_version() else "Python's own writes elsewhere (only those)"
        return f"the script ran in a copy of its folder, and {others} would be refused"

    def run(self, command: Command, plan: Plan, title: str, timeout: float | None = None) -> Run:
        self._progress(title)
        folder, cwd = self._new_folder(plan.crash_control or plan.mode), Path.cwd()
        (folder / "view").mkdir()
        argv, environment = command.argv(), _environment(plan, folder)
        plan = replace(plan, folder=str(folder), store=str(self.store), root=str(cwd))
        if not self.has_overlay:
            copy = _prepare_copy(cwd, folder, self.folder, environment)
            argv = [word.replace(f"{cwd}{os.sep}", f"{copy}{os.sep}") for word in argv]
            plan, cwd = replace(plan, root=str(copy), writable=str(self.folder)), copy
        plan.save(folder / "plan.json")
        processes = {"command": environment}
        if command.bare:
            size = plan.world_size or DEFAULT_WORLD_SIZE
            processes = {str(rank): {**environment, **rank_environment(rank, size)} for rank in range(size)}
            (folder / "num-processes").write_text(str(size))

        shown: set[str] = set()
        # Other runs either repeat this one's failure, or fail for a reason of ours that the report explains.
        is_the_scripts_run = plan.mode == "record" and not plan.crash_control and plan.precision != "float32"

        def report(recording: reader.Recording, seconds: float) -> None:
            num_steps = min((len(rank.of(Update)) for rank in recording.ranks), default=0)
            where = f"step {num_steps}" if num_steps else "starting"
            self._progress("; ".join([f"{title}: {where}, {seconds:.0f} s", *recording.notes("estimate")]))
            # A peer that dies in a collective only echoes the first failure.
            failures: list[Failure | ThreadFailure] = [
                *recording.everywhere(ThreadFailure),
                *(f for f in recording.everywhere(Failure) if not f.in_collective),
            ]
            for failure in failures:
                if is_the_scripts_run and failure.traceback not in shown:
                    shown.add(failure.traceback)
                    self._progress(failure.traceback)

        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(DROPPED_PREFIXES) and name not in rank_environment(0, 1)
        }
        job = self._job(folder, self.has_overlay, argv=argv, processes=processes)
        began = time.monotonic()
        keeper = start_keeper(job, cwd, inherited, folder / "output.log")
        try:
            run = supervise(keeper, folder, timeout or self._timeout, report)
            return replace(run, seconds=time.monotonic() - began)
        finally:
            end_descendants(keeper.pid)
            keeper.kill()
            keeper.wait()
            overlay.keep_downloads(folder / "view", self.folder)
            _remove(folder / "view")

    def run_helper(self, module: str, *arguments: str) -> reader.Recording:
        """Runs one of our own modules with no probes, and reads the events that it writes."""
        folder = self._new_folder("helper")
        python = shutil.which("python", path=search_path()) or sys.executable
        with (folder / "output.log").open("wb") as log:
            argv = [python, "-m", module, str(folder), str(self.store), *arguments]
            subprocess.run(argv, cwd=folder, stdout=log, stderr=log, check=False)
        return reader.read(folder)

    def clean_up(self, keep: bool) -> None:
        """Leaves the logs, or everything if asked."""
        _remove(self.folder / overlay.DOWNLOADS)
        if not keep:
            _remove(self.store)
            for path in self.folder.glob("*/*"):
                if path.name != "output.log":
                    _remove(path)

    def discard(self) -> None:
        _remove(self.folder)

    def _new_folder(self, name: str) -> Path:
        self._num_runs += 1
        folder = self.latest = self.folder / f"{self._num_runs}-{name}"
        folder.mkdir()
        return folder

    def _job(self, folder: Path, in_overlay: bool, **more: Any) -> dict[str, Any]:
        job = {"folder": str(folder), "shared": str(self.folder), "overlay": in_overlay, "parent": os.getpid()}
        return {**job, "processes": {}, **more}


def start_keeper(job: dict[str, Any], cwd: Path, env: dict[str, str], log: Path) -> subprocess.Popen[bytes]:
    # The working folder stays off its path, so that a user's `random.py` cannot hide a standard module.
    code = "import sys; sys.path[0] = sys.argv[2]; from samestep.launch.keeper import main; main()"
    argv = [sys.executable, "-c", code, json.dumps(job), str(BOOT.parents[2])]
    with log.open("wb") as output:
        return subprocess.Popen(
            argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )


def _environment(plan: Plan, folder: Path) -> dict[str, str]:
    environment = {
        **FORCED_ENVIRONMENT,
        PLAN_VARIABLE: str(folder / "plan.json"),
        "PATH": search_path(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/view/mlflow.db",
        "MASTER_PORT": "29500",  # so that no library goes looking for a free one
        # The same in every run, since the thread count changes rounding.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max(1, min(8, (os.cpu_count() or 1) // 4)))),
    }
    if plan.world_size:
        environment[WORLD_VARIABLE] = str(plan.world_size)
    if plan.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _prepare_copy(cwd: Path, folder: Path, shared: Path, environment: dict[str, str]) -> Path:
    copy = folder / "view" / "root" / cwd.relative_to(cwd.anchor)
    workcopy.copy_folder(cwd, copy, leave_out=shared)
    workcopy.link_neighbours(cwd, copy)
    temporary = shared / "tmp"  # short, because socket paths are made in it
    _remove(temporary)
    temporary.mkdir()
    environment.update(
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
