"""Keeps a run away from the cluster, and gives it the variables that a scheduler would."""

import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from samestep.launch import mounts
from samestep.launch.command import Command
from samestep.recording import cluster
from samestep.recording.plan import DEFAULT_WORLD_SIZE, WORLD_VARIABLE, Plan, rank_environment

FOLDER = "stand-ins"
LINKS = "programs"  # in a run's folder
SOURCE_ROOT = Path(__file__).parents[2]
# Open MPI reaches other machines only through these, so its own programs need no cover.
REACHING_OUT = [name for name in cluster.STAND_INS if name not in ("mpirun", "mpiexec")]
FOR_WRAPPERS = ("srun", "mpirun", "mpiexec", "scontrol")
# srun takes its counts from the job that it is called in.
JOB_OPTIONS = {
    "SLURM_JOB_NUM_NODES": "--nodes",
    "SLURM_NTASKS": "--ntasks",
    "SLURM_NTASKS_PER_NODE": "--ntasks-per-node",
    "SLURM_GPUS_ON_NODE": "--gpus-per-node",
}


def write_stand_ins(shared: Path) -> None:
    folder = shared / FOLDER
    folder.mkdir()
    code = f"import sys; sys.path[0] = {str(SOURCE_ROOT)!r}; from samestep.probes.cluster.programs import main; main()"
    for name in cluster.STAND_INS:
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-c", code, name])} "$@"\n')
        (folder / name).chmod(0o755)
    (folder / "slurm.conf").touch()


def cover_real_programs(shared: Path) -> None:
    """In a mount namespace, for a script that names them by their whole paths."""
    for name in REACHING_OUT:
        if (real := shutil.which(name)) and os.path.basename(os.path.realpath(real)) == name:
            with suppress(OSError):  # it still finds no controller in our slurm.conf
                mounts.mount(shared / FOLDER / name, real, mounts.MS_BIND)


def argv_of(command: Command, shared: Path) -> list[str]:
    """A launcher's stand-in takes its place, wherever the real one is, and whether or not there is one."""
    argv = command.argv()
    if script := command.batch_script:
        return [str(shared / FOLDER / "sbatch"), *argv[argv.index(script) :]]
    return [str(shared / FOLDER / command.program), *argv[1:]] if command.program in cluster.LAUNCHERS else argv


def processes_of(command: Command, plan: Plan, shared: Path, variables: dict[str, str]) -> dict[str, dict[str, str]]:
    """The variables of each process that a run begins with, by its rank if we start each rank."""
    job = [f"{option}={os.environ[name]}" for name, option in JOB_OPTIONS.items() if os.environ.get(name, "1") != "1"]
    variables = {
        **variables,
        "PATH": os.pathsep.join([str(_link_stand_ins(command, plan, shared)), variables["PATH"]]),
        "SLURM_CONF": str(shared / FOLDER / "slurm.conf"),  # so that a real srun or sbatch reaches no cluster
        cluster.REQUEST_VARIABLE: shlex.join(job),
    }
    if command.batch_script or command.program == "sbatch":
        variables[cluster.IS_THE_COMMAND] = "1"
    size = plan.world_size or DEFAULT_WORLD_SIZE
    if plan.scheduler == "job":
        variables.update(cluster.of_job(1, 1, size, has_tasks=False))
    if not command.bare and plan.scheduler not in ("slurm", "mpi"):
        return {"command": variables}
    return {str(rank): {**variables, **_of_rank(command, plan, rank, size)} for rank in range(size)}


def _link_stand_ins(command: Command, plan: Plan, shared: Path) -> Path:
    """Outside a job, a script that asks whether there is a cluster gets the true answer."""
    is_job = plan.scheduler or command.batch_script or command.program in cluster.LAUNCHERS
    folder = Path(plan.folder, LINKS)
    folder.mkdir()
    for name in cluster.STAND_INS:
        if is_job or shutil.which(name) or (name in FOR_WRAPPERS and not command.is_python):
            (folder / name).symlink_to(shared / FOLDER / name)
    return folder


def _of_rank(command: Command, plan: Plan, rank: int, size: int) -> dict[str, str]:
    own = rank_environment(rank, size) if command.bare else {WORLD_VARIABLE: str(size)}
    if plan.scheduler == "slurm":
        own.update(cluster.of_slurm_task(rank, 1, size, size))
    if plan.scheduler == "mpi":
        own.update(cluster.of_mpi_task(rank, 1, size))
    return own
