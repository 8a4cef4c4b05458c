"""The process that runs the tests through PyTorch.

Arguments: the file to write JSON lines to, the stage (compute or communicate), and a store file or `env`.
"""

import itertools
import os
import socket
import sys
from functools import partial
from typing import Any, TextIO

import torch
import torch.distributed as dist

from samestep.doctor import machine
from samestep.doctor.messages import Attempt, Bandwidth, Finished, Survey, Trying
from samestep.doctor.protocol import Reporter
from samestep.doctor.torch import ops, transport

BFLOAT16_CAPABILITY = (8, 0)  # older GPUs have no bfloat16 in hardware


def _dtypes(device: torch.device) -> list[torch.dtype]:
    if device.type != "cuda":
        return [torch.float32]
    if torch.cuda.get_device_capability(device) < BFLOAT16_CAPABILITY:
        return [torch.float32, torch.float16]
    return [torch.float32, torch.float16, torch.bfloat16]


def _switch_off_tf32() -> bool:
    """False if the environment holds it on all the same."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False  # NVIDIA's containers switch it on
    return not torch.backends.cuda.matmul.allow_tf32 and os.environ.get("NVIDIA_TF32_OVERRIDE") != "1"


def _identity(device: torch.device) -> str:
    """Of a GPU, among those of all machines. An older torch does not tell its UUID."""
    as_numbered = os.environ.get("SLURM_STEP_GPUS"), os.environ.get("CUDA_VISIBLE_DEVICES"), device.index
    return str(getattr(torch.cuda.get_device_properties(device), "uuid", (socket.gethostname(), *as_numbered)))


class _Poll:
    """Tells whether any rank says yes. It goes through the store, since the transport is what is in doubt."""

    def __init__(self, store: dist.Store, world_size: int) -> None:
        self._store = store
        self._world_size = world_size
        self._rounds = itertools.count()

    def __call__(self, yes: bool) -> bool:
        key = f"samestep-poll/{next(self._rounds)}"
        self._store.add(f"{key}/yes", int(yes))
        if self._store.add(f"{key}/answers", 1) == self._world_size:
            self._store.set(f"{key}/closed", "")
        self._store.wait([f"{key}/closed"])
        return self._store.add(f"{key}/yes", 0) > 0


class Worker(Reporter):
    def __init__(self, output: TextIO) -> None:
        super().__init__(output)
        num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
        self.gpus = [torch.device("cuda", index) for index in range(num_gpus)]

    def compute(self, own_only: bool) -> None:
        """Under a launcher the ranks share out the GPUs. GPU 0 stays current, so the others run as non-default."""
        in_tf32 = not _switch_off_tf32() and bool(self.gpus)
        cpu = torch.device("cpu")
        own = self.gpus
        if own_only and own:  # a scheduler may show each task only its own
            local_rank, local_size = (
                int(os.environ.get("LOCAL_RANK", "0")),
                int(os.environ.get("LOCAL_WORLD_SIZE", "1")),
            )
            own = self.gpus[local_rank % len(own) :: local_size]
        forced = {machine.TF32: machine.FORCED} if in_tf32 else {}
        self.say(Survey(self.rank, {**self._software(), **machine.describe(), **forced}, len(self.gpus)))
        for device in own or [cpu]:
            dtypes = _dtypes(device)
            for name in ops.BATTERY:
                self.attempt(Attempt("op", name, str(device)), partial(ops.problems, name, device, dtypes, in_tf32))
        for source, target in itertools.product(own or [cpu], self.gpus or [cpu]):
            trial = Attempt("copy", "copy", f"{source} to {target}")
            self.attempt(trial, partial(transport.wrong_copies, source, target))

    def _software(self) -> dict[str, str]:
        found = {"framework": f"torch {torch.__version__}"}
        if self.gpus:
            found.update(
                GPUs=", ".join(map(torch.cuda.get_device_name, self.gpus)),
                CUDA=str(torch.version.cuda or torch.version.hip),
                cuDNN=str(torch.backends.cudnn.version()),
                NCCL=".".join(map(str, torch.cuda.nccl.version())),
            )
        return found

    def communicate(self, rendezvous: str) -> None:
        device = self.gpus[int(os.environ["LOCAL_RANK"]) % len(self.gpus)] if self.gpus else torch.device("cpu")
        backend = "nccl" if self.gpus else "gloo"
        size = int(os.environ["WORLD_SIZE"])
        if self.gpus:
            torch.cuda.set_device(device)
        self.say(Trying(self.rank, Attempt("join", "joining the process group", backend), connects=True))
        store = next(dist.rendezvous("env://"))[0] if rendezvous == "env" else dist.FileStore(rendezvous, size)
        poll = _Poll(store, size)
        if self.gpus and poll(store.add(f"samestep-gpu/{_identity(device)}", 1) > 1):
            # NCCL runs two ranks on one GPU only if it takes them for different machines.
            os.environ.update(NCCL_HOSTID=f"samestep-{self.rank}", NCCL_IB_DISABLE="1")
        dist.init_process_group(backend, rank=self.rank, world_size=size, store=store)
        for index, kind in enumerate(transport.COLLECTIVES):
            connects = backend == "nccl" or index == 0
            test = partial(transport.wrong_answers, kind, device)
            self.attempt(Attempt("collective", kind, backend), test, connects, poll)
        self.say(Trying(self.rank, Attempt("collective", "all_reduce", backend)))
        self.say(Bandwidth(self.rank, transport.bandwidth(device), size))


def main(path: str, stage: str, rendezvous: str) -> None:
    with open(path, "a") as output:
        worker = Worker(output)
        if stage == "compute":
            worker.compute(own_only=rendezvous == "env")
        else:
            worker.communicate(rendezvous)
        if rendezvous == "env" and stage == "communicate":  # rank 0 reports for all machines
            by_rank: list[Any] = [None] * dist.get_world_size()
            with open(path) as own:
                dist.all_gather_object(by_rank, own.read())
            output.writelines(text for rank, text in enumerate(by_rank) if rank != worker.rank)
        if dist.is_initialized():
            dist.barrier()
        worker.say(Finished(worker.rank, stage))
    os._exit(0)  # a sick transport may hang while it shuts down


if __name__ == "__main__":
    main(*sys.argv[1:])
