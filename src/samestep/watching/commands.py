"""The command that starts all of a watched job's ranks again, for `samestep replay`."""

import os
import sys

from samestep.launch.command import Command


def of_the_job(command: Command) -> list[str]:
    """Given what followed `samestep watch`, which may be one task of many."""
    words = ["python", *command.words] if command.bare else list(command.words)
    if not command.is_python or "torch.distributed" in " ".join(words[:3]):
        return words
    return _for_all_ranks(words, int(os.environ.get("WORLD_SIZE", "1")))


def of_this_process(world_size: int) -> list[str]:
    """For a script that called `watch()` itself."""
    spec = getattr(sys.modules["__main__"], "__spec__", None)
    program = ["-m", spec.name.removesuffix(".__main__")] if spec else sys.argv[:1]
    was_launched = "TORCHELASTIC_RUN_ID" in os.environ
    return _for_all_ranks(["python", *program, *sys.argv[1:]], world_size if was_launched else 1)


def _for_all_ranks(words: list[str], num_launched: int) -> list[str]:
    if num_launched > 1:
        return ["torchrun", f"--nproc-per-node={num_launched}", "--no-python", *words]
    for variable, launcher in (("SLURM_STEP_NUM_TASKS", "srun"), ("OMPI_COMM_WORLD_SIZE", "mpirun")):
        if int(os.environ.get(variable, "1")) > 1:
            return [launcher, "-n", os.environ[variable], *words]
    return words
