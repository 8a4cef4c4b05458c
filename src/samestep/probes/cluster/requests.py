"""Reads how many machines, tasks and GPUs a command asks a scheduler for."""

import itertools
import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from samestep.probes.nodes import Nodes

# Options whose value may be the next word. Of the others, one that is followed by a program is taken for a switch.
SLURM_VALUES = set(
    "account chdir clusters comment constraint container container-image container-name container-workdir dependency "
    "distribution epilog error exclude export input job-name licenses mail-user mpi network nodefile nodelist output "
    "partition prolog qos reservation task-epilog task-prolog wckey wrap".split()
)
SLURM_LETTER_SWITCHES = "EHIKkOQlsuvXZ"
SLURM_COUNTS = {
    **dict.fromkeys(("n", "ntasks"), "num_tasks"),
    **dict.fromkeys(("N", "nodes"), "num_nodes"),
    **dict.fromkeys(("ntasks-per-node", "tasks-per-node"), "tasks_per_node"),
    **dict.fromkeys(("gres", "gpus-per-node"), "gpus_per_node"),
    **dict.fromkeys(("G", "gpus"), "num_gpus"),
    "gpus-per-task": "gpus_per_task",
    "ntasks-per-gpu": "tasks_per_gpu",
}
# mpirun's options by the number of their values. Any other has none.
MPI_VALUES = {
    **dict.fromkeys(
        "n np c N npernode ppn perhost H host hosts hostfile machinefile f x wd wdir bind-to map-by rank-by prefix "
        "rankfile rf path output output-filename timeout am tune npersocket cpus-per-proc cpu-set launcher "
        "cpu-list bootstrap iface machine default-hostfile report-uri xterm".split(),
        1,
    ),
    **dict.fromkeys(("mca", "gmca", "prtemca", "pmixmca", "env", "genv"), 2),
}
MPI_COUNTS = {
    **dict.fromkeys(("n", "np", "c"), "num_tasks"),
    **dict.fromkeys(("N", "npernode", "ppn", "perhost"), "tasks_per_node"),
}


@dataclass(frozen=True)
class Request:
    """Zero stands for a count that was not given."""

    num_nodes: int = 0
    num_tasks: int = 0
    tasks_per_node: int = 0
    gpus_per_node: int = 0
    gpus_per_task: int = 0
    num_gpus: int = 0
    tasks_per_gpu: int = 0
    folder: str = ""
    exports: tuple[tuple[str, str], ...] = ()

    def within(self, job: "Request") -> "Request":
        """A step has what it does not name from its job."""
        if self.num_tasks or self.tasks_per_node:
            job = replace(job, num_tasks=0, tasks_per_node=0)
        elif self.num_nodes and job.num_tasks:
            job = replace(job, num_tasks=0, tasks_per_node=job.tasks.ranks_each)
        own = {name: value for name, value in vars(self).items() if value}
        return replace(job, **{"folder": "", "exports": (), **own})

    @property
    def has_tasks(self) -> bool:
        return bool(self.num_tasks or self.tasks_per_node or self.num_nodes)

    @property
    def tasks(self) -> Nodes:
        """Tasks that do not divide among the machines are put on one."""
        if not self.num_tasks:
            return Nodes(self.num_nodes or 1, self.tasks_per_node or 1)
        num_nodes = min(self.num_tasks, self.num_nodes or self.num_tasks // (self.tasks_per_node or self.num_tasks))
        divides = num_nodes and self.num_tasks % num_nodes == 0
        return Nodes(num_nodes, self.num_tasks // num_nodes) if divides else Nodes(1, self.num_tasks)

    @property
    def gpus_on_each_node(self) -> int:
        tasks = self.tasks
        return self.gpus_per_node or self.gpus_per_task * tasks.ranks_each or self.num_gpus // tasks.number


def of_slurm(words: Sequence[str]) -> tuple[Request, list[str]]:
    """The request, and the command that follows the options."""
    request, rest = Request(), list(words)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            takes_next = not equals and (name in SLURM_VALUES or not _begins_anew(rest))
        else:
            letters = word[1:].lstrip(SLURM_LETTER_SWITCHES)
            name, value = letters[:1], letters[1:].removeprefix("=")
            takes_next = name.isalpha() and not value and not (name == "W" and _begins_anew(rest))
        request = _with_slurm_option(request, name, rest.pop(0) if takes_next and rest else value)
    if request.tasks_per_gpu and not request.num_tasks and request.gpus_on_each_node:
        request = replace(request, tasks_per_node=request.tasks_per_gpu * request.gpus_on_each_node)
    return request, rest


def _begins_anew(rest: list[str]) -> bool:
    """Whether the next word is an option or a program, and so no value."""
    word = rest[0] if rest else "-"
    return word.startswith("-") or word.endswith((".py", ".sh")) or os.path.isfile(word) or bool(shutil.which(word))


def _with_slurm_option(request: Request, name: str, value: str) -> Request:
    if name in ("D", "chdir"):
        return replace(request, folder=value)
    if name == "export":
        pairs = (entry.partition("=") for entry in value.split(","))
        return replace(request, exports=tuple((key, text) for key, equals, text in pairs if equals))
    if name == "gres":  # such as gpu:a100:4,tmp:10G
        value = next((entry for entry in value.split(",") if entry.partition(":")[0] == "gpu"), "")
    if name in SLURM_COUNTS and value:
        count = re.match(r"\d+(?=$|-)", value.rpartition(":")[2])  # a range of machines counts as its least
        return _with_count(request, SLURM_COUNTS[name], int(count[0]) if count else 1)
    return request


def directives(script: str) -> list[str]:
    """The options in a batch script's #SBATCH lines, which end at its first command."""
    head = itertools.takewhile(lambda line: line.lstrip()[:1] in ("", "#"), script.splitlines())
    lines = (line.removeprefix("#SBATCH") for line in head if line.startswith("#SBATCH"))
    return [word for line in lines for word in shlex.split(line, comments=True)]


def of_mpi(words: Sequence[str]) -> tuple[Request, list[str]]:
    request, rest = Request(), list(words)
    while rest and rest[0].startswith("-"):
        name, equals, value = rest.pop(0).lstrip("-").partition("=")
        values = [value] if equals else [rest.pop(0) for _ in range(min(len(rest), MPI_VALUES.get(name, 0)))]
        if values:
            request = _with_mpi_option(request, name, values)
    return request, rest


def _with_mpi_option(request: Request, name: str, values: list[str]) -> Request:
    if name in MPI_COUNTS and values[0].isdigit():
        return _with_count(request, MPI_COUNTS[name], int(values[0]))
    if name in ("H", "host", "hosts"):
        hosts = [entry.partition(":") for entry in values[0].split(",")]
        num_nodes = len({host for host, _, _ in hosts})
        slots = sum(int(count) if count.isdigit() else 1 for _, _, count in hosts)
        return replace(request, num_nodes=num_nodes, tasks_per_node=request.tasks_per_node or slots // num_nodes)
    if name == "map-by" and (each := re.match(r"ppr:(\d+):node", values[0])):
        return replace(request, tasks_per_node=int(each[1]))
    if name in ("wd", "wdir"):
        return replace(request, folder=values[0])
    key, equals, text = "=".join(values).partition("=")
    if name in ("x", "env", "genv") and equals:
        return replace(request, exports=(*request.exports, (key, text)))
    return request


def _with_count(request: Request, field: str, count: int) -> Request:
    return Request(**{**vars(request), field: count})
