"""What runs when a checked command calls srun, sbatch, mpirun and their like."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from samestep.probes import nodes
from samestep.probes.cluster import requests
from samestep.probes.cluster.requests import Request
from samestep.probes.nodes import Nodes
from samestep.probes.session import Session
from samestep.recording import cluster, reader
from samestep.recording.cluster import IS_THE_COMMAND, NO_JOB, REQUEST_VARIABLE, TASK_VARIABLE
from samestep.recording.plan import DEFAULT_WORLD_SIZE, PLAN_VARIABLE, WORLD_VARIABLE, Plan

LAUNCHING_WORDS = ("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate launch")
NO_CONNECTION = 255  # ssh's status
ONE_MACHINES_RANKS = 8
LOCAL_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_btl": "^tcp",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


class Layout(NamedTuple):
    tasks: Nodes
    gpus_per_node: int


def main() -> None:
    name, *words = sys.argv[1:]
    session = Session(Plan.load(os.environ[PLAN_VARIABLE]))
    if words in (["--version"], ["-V"]):
        print(f"{name} (samestep's stand-in)")
        return
    handlers = {"srun": _srun, "sbatch": _sbatch, "salloc": _salloc, "mpirun": _mpirun, "mpiexec": _mpirun}
    sys.exit(handlers[name](session, words) if name in handlers else _do_nothing(session, name, words))


def _lay_out(session: Session, request: Request, command: list[str]) -> Layout:
    """A task is one rank, unless it has a machine's GPUs to itself: then it starts the ranks."""
    asked, gpus = request.tasks, request.gpus_on_each_node
    launches = any(word in " ".join(command) for word in LAUNCHING_WORDS)
    if not request.has_tasks and gpus < 2 and not launches:
        asked = Nodes(1, session.num_devices)
    if asked.world_size == 1 and gpus < 2:
        return Layout(asked, session.num_devices)  # whatever it starts decides, as it would with no srun
    starts_ranks = asked.ranks_each == 1 and gpus > 1
    ranks = nodes.decide(session, _within_capacity(session, Nodes(asked.number, gpus) if starts_ranks else asked))
    if starts_ranks or (launches and asked.ranks_each == 1):
        return Layout(Nodes(ranks.number, 1), ranks.ranks_each)
    return Layout(ranks, ranks.ranks_each)


def _within_capacity(session: Session, asked: Nodes) -> Nodes:
    """Tasks with no number of machines may be meant for many."""
    room = max(ONE_MACHINES_RANKS, nodes.capacity())
    if asked.number > 1 or asked.world_size <= room or session.plan.world_size:
        return asked
    ranks = max(DEFAULT_WORLD_SIZE, nodes.capacity())
    session.note("altered", f"{ranks} tasks ran in place of {asked.world_size}")
    return Nodes(1, ranks)


def _job() -> Request:
    return requests.of_slurm(shlex.split(os.environ.get(REQUEST_VARIABLE, "")))[0]


def _srun(session: Session, words: list[str]) -> int:
    own, command = requests.of_slurm(words)
    request = own.within(_job())
    tasks, gpus = _lay_out(session, request, command)
    session.note("altered", "srun was emulated: its tasks ran on this machine, with SLURM's variables")
    return _run_tasks(request, command, tasks, lambda task: cluster.of_slurm_task(task, *tasks, gpus))


def _mpirun(session: Session, words: list[str]) -> int:
    own, command = requests.of_mpi(words)
    request = own.within(_job())
    tasks, _ = _lay_out(session, request, command)
    if (
        command and find_spec("mpi4py") and (real := _real_mpirun(session))
    ):  # variables alone would not let it communicate
        session.note("altered", "mpirun started all tasks on this machine")
        if tasks.number > 1:
            session.note("unchecked", "node ranks (with mpi4py, each task's local rank is its global one)")
        count = str(tasks.world_size)
        launch = [real, "-n", count, "-host", cluster.HOST, *_runnable(command)]
        return _run_tasks(request, launch, Nodes(1, 1), lambda task: LOCAL_MPI)
    session.note("altered", "mpirun was emulated: its tasks ran on this machine, with Open MPI's variables")
    return _run_tasks(request, command, tasks, lambda task: cluster.of_mpi_task(task, *tasks))


def _real_mpirun(session: Session) -> str | None:
    others = (entry for entry in os.get_exec_path() if not Path(entry).is_relative_to(session.folder.parent))
    return shutil.which("mpirun", path=os.pathsep.join(others))


def _sbatch(session: Session, words: list[str]) -> int:
    if not os.environ.pop(IS_THE_COMMAND, ""):
        return _do_nothing(session, "sbatch", words)
    wrapped = _wrapped_command(words)
    _, command = requests.of_slurm(words)
    options = words[: len(words) - len(command)]
    if wrapped:
        return _in_job(session, options, ["sh", "-c", wrapped])
    if not command or not Path(command[0]).is_file():
        session.refuse("sbatch was given no script that exists")
    text = Path(command[0]).read_text(errors="replace")
    interpreter = text.partition("\n")[0][2:].split(maxsplit=1) if text.startswith("#!") else ["bash"]
    return _in_job(
        session,
        [*requests.directives(text), *options],
        [*map(str.strip, interpreter), os.path.abspath(command[0]), *command[1:]],
    )


def _wrapped_command(words: list[str]) -> str:
    given = (
        after if word == "--wrap" else word.partition("--wrap=")[2] for word, after in zip(words, [*words[1:], ""])
    )
    return next(filter(None, given), "")


def _salloc(session: Session, words: list[str]) -> int:
    _, command = requests.of_slurm(words)
    return _in_job(session, words[: len(words) - len(command)], command)


def _in_job(session: Session, options: list[str], command: list[str]) -> int:
    """Runs a batch script. Its own `srun` starts the tasks."""
    request = requests.of_slurm(options)[0]
    tasks, gpus = _lay_out(session, request, [])
    os.environ.pop(WORLD_VARIABLE, None)  # a launcher in the script may have a count of its own
    session.note("altered", "the job's script ran on this machine, with SLURM's variables. No job was submitted")
    variables = {
        **cluster.of_job(*tasks, gpus, bool(request.num_tasks or request.tasks_per_node)),
        "SLURM_SUBMIT_DIR": os.getcwd(),
        REQUEST_VARIABLE: shlex.join(options),
    }
    return _run_tasks(request, command, Nodes(1, 1), lambda task: variables)


def _runnable(command: list[str]) -> list[str]:
    return [shutil.which("python") or sys.executable, *command] if command[0].endswith(".py") else command


def _run_tasks(request: Request, command: list[str], tasks: Nodes, variables: Callable[[int], dict[str, str]]) -> int:
    if request.folder:
        os.chdir(request.folder)
    if not command or not shutil.which(_runnable(command)[0]):
        print(f"samestep: {sys.argv[1]} cannot find the program to start: {shlex.join(command[:1])}", file=sys.stderr)
        return 127
    shared = {**os.environ, **dict(request.exports)}
    started = [
        subprocess.Popen(_runnable(command), env={**shared, **variables(task)}) for task in range(tasks.world_size)
    ]
    statuses = [task.wait() for task in started]
    return max(128 - status if status < 0 else status for status in statuses)


def _do_nothing(session: Session, name: str, words: list[str]) -> int:
    if name == "scontrol" and words[:1] == ["show"]:
        if words[1:2] and words[1].startswith("hostname"):
            print("\n".join((words[2] if words[2:] else os.environ.get("SLURM_JOB_NODELIST", cluster.HOST)).split(",")))
        return 0
    is_training = TASK_VARIABLE in os.environ or "RANK" in os.environ or reader.read(session.folder).ranks
    if name in ("sbatch", "qsub", "bsub", "pdsh") and not is_training:
        session.refuse(f"{name} {NO_JOB}. Check the job's own command, or its script: `samestep check sbatch job.sh`")
    session.note("altered", f"{name} {NO_JOB}")
    print(f"samestep: {name} {NO_JOB}", file=sys.stderr)
    if name == "sbatch":
        print(cluster.JOB_ID if "--parsable" in words else f"Submitted batch job {cluster.JOB_ID}")
    return NO_CONNECTION if name in ("ssh", "pdsh") else 0
