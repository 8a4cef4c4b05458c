"""Learns a doctor's place among the tasks that srun or mpirun has started."""

import os
import re
import subprocess

from samestep.errors import UsageError

FIRST_PORT, NUM_PORTS = 20000, 10000
STEPS_PER_JOB = 16  # a port is not free again at once, so the next step of a job takes another


def as_torchrun_would_tell() -> dict[str, str]:
    """Empty unless this is one of several tasks. A batch script has a job's variables too, but runs once."""
    given = os.environ
    if "RANK" in given:
        return {}
    if int(given.get("OMPI_COMM_WORLD_SIZE", "1")) > 1:
        rank, size, local_rank, local_size = (
            given[f"OMPI_COMM_WORLD_{name}"] for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        )
    elif int(given.get("SLURM_STEP_NUM_TASKS", "1")) > 1 and not _is_typed_in_a_shell():
        rank, size, local_rank = (given[f"SLURM_{name}"] for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID"))
        local_size = str(len(given["SLURM_GTIDS"].split(",")))
    else:
        return {}
    job, step = (int(re.sub(r"\D", "", given.get(f"SLURM_{name}_ID", "")) or 0) for name in ("JOB", "STEP"))
    if "OMPI_COMM_WORLD_SIZE" in given:
        step = 0  # only the tasks on other machines are in one
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_size,
        "MASTER_ADDR": given.get("MASTER_ADDR") or ("127.0.0.1" if local_size == size else _first_host()),
        "MASTER_PORT": given.get("MASTER_PORT") or str(FIRST_PORT + (job * STEPS_PER_JOB + step) % NUM_PORTS),
    }


def _is_typed_in_a_shell() -> bool:
    """The shell of `srun --pty` is one task of a step, and the others run no doctor."""
    return "SLURM_PTY_PORT" in os.environ and os.isatty(0)


def _first_host() -> str:
    try:
        hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_JOB_NODELIST"]
        return subprocess.check_output(["scontrol", "show", "hostnames", hosts], text=True).split()[0]
    except (KeyError, OSError, subprocess.CalledProcessError):
        raise UsageError("the tasks are on several machines: set MASTER_ADDR to the first one's address") from None
