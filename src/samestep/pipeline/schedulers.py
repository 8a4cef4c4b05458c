"""Tells from a first run whether the script needs a scheduler's variables to train on several ranks."""

from samestep.launch.run import Run
from samestep.pipeline.options import Options
from samestep.recording.plan import Scheduler

OF_A_TASK = {"SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"}
ALTERED: dict[Scheduler, str] = {
    "job": "the script got the variables of a SLURM job, which it looks for",
    "slurm": "the script looks for SLURM's variables, so each rank was started as srun would start it",
    "mpi": "the script looks for Open MPI's variables, so each rank was started as mpirun would start it",
}


def worth_trying(run: Run, options: Options) -> list[Scheduler]:
    """A script that failed at one of a job's variables may not have come to a task's yet."""
    has_towers = bool(options.single) or "DataParallel" in run.recording.notes("library")
    if is_settled(run) or (has_towers and not run.problem):
        return []
    names = run.recording.notes("lookup")
    found: list[Scheduler] = []
    if OF_A_TASK.intersection(names):
        found.append("slurm")
    if any(name.startswith("OMPI_") for name in names):
        found.append("mpi")
    if run.problem and any(name.startswith("SLURM") for name in names):
        found += ["job", "slurm"]
    return [scheduler for scheduler in dict.fromkeys(found) if scheduler == "job" or options.command.is_python]


def is_settled(run: Run) -> bool:
    return _joined(run) and not missed_a_variable(run)


def _joined(run: Run) -> bool:
    return run.recording.world_size > 1 and all(rank.start.backend for rank in run.recording.ranks)


def missed_a_variable(run: Run) -> bool:
    """A script that takes None for a variable's value fails with another error, on a line that names it."""
    return run.crashed and any(name in run.output for name in run.recording.notes("lookup"))
