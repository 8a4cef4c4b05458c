"""Launchers and process groups: the planned number of ranks, on this machine, meeting through a file."""

import functools
import os
import subprocess
import sys
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samestep.analysis.user_code import Parameter
from samestep.probes import constants, degrees, nodes
from samestep.probes.nodes import Nodes
from samestep.probes.patch import Original, Patch, bind
from samestep.probes.session import Session
from samestep.probes.torch.alter.devices import Devices, called_by_torch
from samestep.probes.torch.alter.nccl import stand_in_for_nccl
from samestep.recording import cluster
from samestep.recording.plan import ON_LOOPBACK, WORLD_VARIABLE, note_exit, rank_environment

# The parent tells a hang from a slow rank; the script's own limit would only cut that short.
PATIENCE = timedelta(hours=6)
SPAWNED_WITH = "SAMESTEP_SPAWNED_WITH"  # tells a worker the variables that gave the number of workers
NUM_WORKERS = Parameter("spawn", "nprocs", 2)
WORLD_SIZE = Parameter("init_process_group", "world_size", 3)


class Distributed:
    def __init__(self, session: Session, devices: Devices) -> None:
        self._session = session
        self._devices = devices
        self._num_groups = 0
        self._as_nccl: Any = None
        self._default_is_nccl = False
        self._gloo_groups: list[Any] = []  # those that the script asked gloo for, beside a default group on NCCL

    def patches(self) -> list[Patch]:
        both = ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh")
        return [
            *(Patch(module, "init_process_group", self._init, optional=True) for module in both),
            *(Patch(module, "new_group", self._new_group, optional=True) for module in both),
            *(Patch(module, "init_device_mesh", self._mesh, optional=True) for module in both),
            Patch("torch.distributed", "get_backend", self._backend),
            Patch("deepspeed.launcher.runner", "main", self._deepspeed),
            Patch("torch.distributed.launcher.api", "launch_agent", self._launch),
            Patch("torch.distributed.run", "determine_local_world_size", self._local_world_size),
            Patch("torch.multiprocessing.spawn", "start_processes", self._spawn),
            Patch("torch.multiprocessing", "start_processes", self._spawn),
            Patch("torch.multiprocessing.spawn", "_wrap", self._worker),
        ]

    def _local_world_size(self, original: Original, requested: str) -> int:
        session = self._session
        return session.num_devices // session.num_nodes if requested in ("gpu", "auto") else original(requested)

    def _launch(self, original: Original, config: Any, entrypoint: Any, args: list[Any], **more: Any) -> Any:
        if self._session.is_reference and "TORCHELASTIC_RUN_ID" in os.environ:
            self._session.refuse("its only worker takes itself for the launcher, and starts workers again")
        asked = Nodes(config.min_nodes, config.nproc_per_node)
        if cluster.task_of(os.environ)[1] > 1 and asked.number == 1:
            self._session.refuse(
                "each of the job's tasks starts a launcher for one machine, so they do not train together. "
                "Give the launcher the number of machines, and start one task on each"
            )
        if not isinstance(entrypoint, str):
            if cluster.task_of(os.environ)[0]:
                return {}
            if asked.number > 1:
                self._session.note("unchecked", "node ranks (a launcher that calls a function ran on one node)")
            config.nproc_per_node = nodes.decide(self._session, Nodes(1, asked.world_size)).world_size
            config.min_nodes = config.max_nodes = 1
            return original(config, entrypoint, args, **more)
        self._run_workers(nodes.decide(self._session, asked), entrypoint, args)
        return {}

    def _deepspeed(self, original: Original, args: Any = None) -> None:
        """Its own launcher would reach for other machines, and counts the devices that really exist."""
        given = sys.modules["deepspeed.launcher.runner"].parse_args(args)
        slots = given.include.partition("@")[0].partition(":")[2]
        ranks_each = len(slots.split(",")) if slots else given.num_gpus
        asked = Nodes(max(1, given.num_nodes), ranks_each if ranks_each > 0 else self._session.num_devices)
        python = [] if given.no_python else [sys.executable, "-u", *(["-m"] if given.module else [])]
        local_rank = [] if given.no_local_rank else ["--local_rank=${local_rank}"]
        program, *words = [*python, given.user_script, *local_rank] + given.user_args
        self._run_workers(nodes.decide(self._session, asked), program, words)

    def _mesh(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, args, kwargs)
        shape = tuple(call.arguments["mesh_shape"])
        if self._session.changes.degrees_dividing and any(length != 1 for length in shape):
            degrees.state_rewrite(self._session, "the device mesh", " x ".join(map(str, shape)))
            call.arguments["mesh_shape"] = (1,) * len(shape)
        return original(*call.args, **call.kwargs)

    def _run_workers(self, layout: Nodes, entrypoint: str, args: list[Any]) -> None:
        """A scheduler starts a launcher for each machine, perhaps with other arguments. A lone one stands for all."""
        task, num_tasks = cluster.task_of(os.environ)
        workers = {}
        for rank in (rank for rank in range(layout.world_size) if rank // layout.ranks_each % num_tasks == task):
            variables = rank_environment(rank, layout.world_size, layout.number)
            if cluster.TASK_VARIABLE in os.environ and "SLURM_NODEID" in os.environ:  # one task for each machine
                variables.update(dict.fromkeys(("SLURM_NODEID", "SLURM_PROCID"), variables["GROUP_RANK"]))
            words = (str(arg).replace("${local_rank}", variables["LOCAL_RANK"]) for arg in args)
            workers[rank] = subprocess.Popen([entrypoint, *words], env={**os.environ, **variables})
        statuses = []
        while workers:
            time.sleep(0.05)
            for rank in [rank for rank, worker in workers.items() if worker.poll() is not None]:
                statuses.append(workers.pop(rank).returncode)
                note_exit(self._session.folder, str(rank), statuses[-1])
        if any(status > 0 for status in statuses):
            raise SystemExit(max(statuses))

    def _spawn(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, args, kwargs)
        requested = call.arguments.get("nprocs", 1)
        call.arguments["nprocs"] = 1 if self._session.is_reference else requested
        os.environ[WORLD_VARIABLE] = str(call.arguments["nprocs"] * self._session.num_nodes)
        os.environ[SPAWNED_WITH] = " ".join(constants.names_given_as(self._session.sites, NUM_WORKERS))
        return original(*call.args, **call.kwargs)

    def _worker(self, original: Original, function: Any, *args: Any) -> None:
        original(functools.partial(self._session.guarded, function), *args)

    def _init(self, original: Original, *args: Any, **kwargs: Any) -> None:
        session, call = self._session, bind(original, args, kwargs)
        given = call.arguments
        rank = given["rank"] if given.get("rank", -1) >= 0 else int(os.environ.get("RANK", "-1"))
        size = given["world_size"] if given.get("world_size", -1) > 0 else int(os.environ.get("WORLD_SIZE", "-1"))
        if given.get("backend") == "mpi" and cluster.TASK_VARIABLE in os.environ:
            rank, size = cluster.task_of(os.environ)
            given["backend"] = None
        if rank < 0 or size < 1:
            session.refuse(
                "the script joins a process group, but nothing told it its rank. "
                "Start it as you would on GPUs: `samestep check torchrun ...`, or `samestep check train.py`"
            )
        if rank >= size:
            session.refuse(f"the script joins a process group as rank {rank}, but gives its world size as {size}")
        if session.is_reference and size > 1:
            self._shrink(rank, size)
            size = 1
        if session.changes.degrees_dividing:
            constants.set_degrees_to_one(session)
        os.environ.update(ON_LOOPBACK)  # a job's script may name the cluster's interface
        self._devices.before_communicating(rank)
        self._num_groups += 1
        given.pop("init_method", None)
        given.update(
            store=dist.FileStore(str(session.folder / f"rendezvous-{self._num_groups}"), size),
            rank=rank,
            world_size=size,
            timeout=PATIENCE,
        )
        given["store"].set_timeout(PATIENCE)
        self._default_is_nccl = str(given.get("backend")).lower() == "nccl"
        self._place(given)
        session.announce(rank, size, str(given.get("backend") or "default"))
        original(*call.args, **call.kwargs)

    def _shrink(self, rank: int, size: int) -> None:
        """The script hard-codes its world size, and the reference needs it to be 1."""
        session = self._session
        if rank:
            os._exit(0)
        from_environment = os.environ.get("WORLD_SIZE") == str(size)
        os.environ["WORLD_SIZE"] = "1"
        names = constants.change_world_size(session, size, 1, WORLD_SIZE, os.environ.get(SPAWNED_WITH, "").split())
        if not names and not from_environment and not session.changes.leave_alone:
            session.refuse(f"it hard-codes a world size of {size}")
        session.note("altered", f"{', '.join(names) or 'WORLD_SIZE'} went from {size} to 1 in the reference")

    def _new_group(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        call = bind(original, args, kwargs)
        call.arguments["timeout"] = PATIENCE
        asked_for_gloo = str(call.arguments.get("backend")) == "gloo"
        self._place(call.arguments)
        group = original(*call.args, **call.kwargs)
        if asked_for_gloo:
            self._gloo_groups.append(group)
        return group

    def _backend(self, original: Original, group: Any = None) -> Any:
        real = original(group)
        stands_in = self._default_is_nccl and not any(group is known for known in self._gloo_groups)
        return dist.Backend.NCCL if stands_in and not called_by_torch() else real

    def _place(self, given: dict[str, Any]) -> None:
        if self._session.plan.crash_control == "plain":
            return
        backend = str(given.get("backend")).lower()
        if "nccl" in backend:
            self._devices.used()
        if self._devices.virtual:
            if backend != "gloo":  # with none named, GPU tensors would go through NCCL
                self._as_nccl = self._as_nccl or stand_in_for_nccl()
            given.update(backend="gloo")
            given.pop("pg_options", None)
            given.pop("device_id", None)
        elif isinstance(given.get("device_id"), (torch.device, int)):
            given["device_id"] = self._devices.place(given["device_id"])
