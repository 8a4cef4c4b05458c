"""The variables that SLURM and Open MPI give a task, for a job that is emulated on this machine."""

from collections.abc import Mapping

TASK_VARIABLE = "SAMESTEP_TASK"  # "rank/number", in a task that we started for a scheduler
NODES_VARIABLE = "SAMESTEP_NODES"
REQUEST_VARIABLE = "SAMESTEP_ALLOCATION"  # the options that describe the job which `srun` runs in
IS_THE_COMMAND = "SAMESTEP_BATCH"  # set if the check's own command is sbatch, whose script then runs here
NO_JOB = "was not run, since a check submits and changes no job, and starts nothing on another machine"

# The programs that a run finds stand-ins for. A check's command may begin with one of the first kind.
LAUNCHERS = ("srun", "sbatch", "salloc", "mpirun", "mpiexec")
STAND_INS = (*LAUNCHERS, "scontrol", "scancel", "qsub", "bsub", "ssh", "pdsh")
HOST = "localhost"
JOB_ID = "1"
CPUS_PER_TASK = 2  # scripts start this many loader workers


def of_job(num_nodes: int, tasks_per_node: int, gpus_per_node: int, has_tasks: bool = True) -> dict[str, str]:
    """What a batch script gets. Libraries take a number of tasks to mean that srun has started them."""
    hosts = ",".join([HOST] * num_nodes)
    counts = {
        ("JOB_ID", "JOBID"): JOB_ID,
        ("JOB_NAME",): "samestep",
        ("NODELIST", "JOB_NODELIST"): hosts,
        ("NNODES", "JOB_NUM_NODES"): num_nodes,
        ("TASKS_PER_NODE",): f"{tasks_per_node}(x{num_nodes})" if num_nodes > 1 else tasks_per_node,
        ("GPUS_ON_NODE", "GPUS_PER_NODE"): gpus_per_node,
        ("JOB_GPUS",): ",".join(map(str, range(gpus_per_node))),
        ("CPUS_PER_TASK",): CPUS_PER_TASK,
        ("CPUS_ON_NODE",): CPUS_PER_TASK * tasks_per_node,
        ("PROCID", "LOCALID", "NODEID"): 0,
    }
    if has_tasks:
        counts.update({("NTASKS", "NPROCS"): num_nodes * tasks_per_node, ("NTASKS_PER_NODE",): tasks_per_node})
    variables = {f"SLURM_{name}": str(value) for names, value in counts.items() for name in names}
    return {**variables, "SLURMD_NODENAME": HOST}


def of_slurm_task(task: int, num_nodes: int, tasks_per_node: int, gpus_per_node: int) -> dict[str, str]:
    job = of_job(num_nodes, tasks_per_node, gpus_per_node)
    node, local = divmod(task, tasks_per_node)
    own = {"PROCID": task, "LOCALID": local, "NODEID": node, "STEP_ID": 0, "STEPID": 0}
    step = {
        "STEP_NODELIST": job["SLURM_NODELIST"],
        "STEP_NUM_NODES": num_nodes,
        "STEP_NUM_TASKS": job["SLURM_NTASKS"],
        "STEP_TASKS_PER_NODE": job["SLURM_TASKS_PER_NODE"],
        "STEP_GPUS": job["SLURM_JOB_GPUS"],
        "LAUNCH_NODE_IPADDR": "127.0.0.1",
        "SRUN_COMM_HOST": "127.0.0.1",
    }
    variables = {f"SLURM_{name}": str(value) for name, value in {**own, **step}.items()}
    return {**job, **variables, **_ours(task, num_nodes, tasks_per_node)}


def of_mpi_task(task: int, num_nodes: int, tasks_per_node: int) -> dict[str, str]:
    local, size = task % tasks_per_node, num_nodes * tasks_per_node
    own = {"RANK": task, "SIZE": size, "LOCAL_RANK": local, "NODE_RANK": local, "LOCAL_SIZE": tasks_per_node}
    variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in own.items()}
    return {**variables, **_ours(task, num_nodes, tasks_per_node)}


def _ours(task: int, num_nodes: int, tasks_per_node: int) -> dict[str, str]:
    return {TASK_VARIABLE: f"{task}/{num_nodes * tasks_per_node}", NODES_VARIABLE: str(num_nodes)}


def task_of(variables: Mapping[str, str]) -> tuple[int, int]:
    """The number of the emulated task that a process belongs to, and how many there are."""
    task, _, num_tasks = variables.get(TASK_VARIABLE, "0/1").partition("/")
    return int(task), int(num_tasks)


def place_in_job(variables: Mapping[str, str]) -> tuple[int, int]:
    """A process's rank and the number of ranks, as far as its launcher has told it."""
    task, num_tasks = task_of(variables)
    return int(variables.get("RANK", task)), int(variables.get("WORLD_SIZE", num_tasks))
