"""Tells from a first run whether the script needs a scheduler's variables to train on several ranks."""

from samestep.launch.command import Command
from samestep.launch.supervisor import Run
from samestep.recording.plan import Scheduler

OF_A_TASK = {"SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"}
ALTERED: dict[Scheduler, str] = {
    "job": "the script got the variables of a SLURM job, which it looks for",
    "slurm": "the script looks for SLURM's variables, so each rank was started as srun would start it",
    "mpi": "the script looks for Open MPI's variables, so each rank was started as mpirun would start it",
}


def worth_trying(run: Run, command: Command) -> list[Scheduler]:
    names = run.recording.notes("lookup")
    if _joined(run) and not _missed_a_variable(run):
        return []
    found: list[Scheduler] = []
    if command.is_python and OF_A_TASK.intersection(names):
        found.append("slurm")
    if command.is_python and any(name.startswith("OMPI_") for name in names):
        found.append("mpi")
    if run.problem and any(name.startswith("SLURM") for name in names):
        found.append("job")
    return found


def helped(attempt: Run, first: Run) -> bool:
    if first.problem and attempt.recording.ranks and not attempt.problem:
        return attempt.recording.world_size > 1 or _missed_a_variable(first)
    return _joined(attempt) and not _missed_a_variable(attempt)


def _joined(run: Run) -> bool:
    return run.recording.world_size > 1 and all(rank.start.backend for rank in run.recording.ranks)


def _missed_a_variable(run: Run) -> bool:
    """A script that takes None for a variable's value fails with another error, on a line that names it."""
    return run.crashed and any(name in run.output for name in run.recording.notes("lookup"))
