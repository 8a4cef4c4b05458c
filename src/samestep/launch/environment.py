"""The environment that a run's processes get."""

import os
from pathlib import Path

from samestep.launch.command import search_path
from samestep.recording.plan import ON_LOOPBACK, PLAN_VARIABLE, WORLD_VARIABLE, Plan, rank_environment

BOOT = Path(__file__).parent.parent / "probes" / "boot"
FORCED_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "PYTORCH_JIT": "0",
    "TORCH_COMPILE_DISABLE": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # torch asks for huge pages, so a large tensor costs far fewer page faults
    "NVIDIA_TF32_OVERRIDE": "0",
    **ON_LOOPBACK,
}
TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_ERROR_TRACKING_ENABLE": "0",
    "MLFLOW_ALLOW_FILE_STORE": "true",  # mlflow-skinny has no other local store
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# A check started inside a job must not inherit that job's place in a cluster.
DROPPED_PREFIXES = (
    "SLURM_",
    "SLURMD_",
    "OMPI_",
    "PMI_",
    "PMIX_",
    "PBS_",
    "LSB_",
    "PE_HOSTFILE",
    "TORCHELASTIC_",
    "TORCH_DISTRIBUTED_DEBUG",
    "SAMESTEP_PLAN",
)
TRACKIO_TARGETS = "TRACKIO_"
CORES_PER_THREAD = 4  # several ranks share the machine
MAX_THREADS = 8  # more gain little on the small batches of a check


def inherited() -> dict[str, str]:
    of_a_rank = rank_environment(0, 1)
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith((*DROPPED_PREFIXES, TRACKIO_TARGETS)) and name not in of_a_rank
    }


def for_run(plan: Plan, folder: Path) -> dict[str, str]:
    num_threads = min(MAX_THREADS, max(1, (os.cpu_count() or 1) // CORES_PER_THREAD))
    environment = {
        **FORCED_ENVIRONMENT,
        **TRACKERS_OFF,
        PLAN_VARIABLE: str(folder / "plan.json"),
        "PATH": search_path(),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        "MLFLOW_TRACKING_URI": (folder / "view" / "mlruns").as_uri(),
        "MASTER_PORT": "29500",  # so that no library goes looking for a free one
        # The same in every run, since the thread count changes rounding.
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(num_threads)),
    }
    if plan.world_size:
        environment[WORLD_VARIABLE] = str(plan.world_size)
    if plan.device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment
