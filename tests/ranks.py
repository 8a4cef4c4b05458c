"""Runs a function on several real ranks, joined by gloo."""

import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

from forking import CONTEXT, start_server


def _rank(function, args, rank, world_size, folder):
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if world_size > 1:
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store"), rank=rank, world_size=world_size)
    try:
        result = function(*args)
    except BaseException:
        Path(folder, "error").write_text(traceback.format_exc())
        os._exit(1)
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    if dist.is_initialized():
        dist.barrier()
    os._exit(0)


def run_ranks(world_size, function, *args, seconds=120):
    """Each rank's result."""
    start_server("torch")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [CONTEXT.Process(target=_rank, args=(function, args, r, world_size, folder)) for r in range(world_size)]
        for process in ranks:
            process.start()
        deadline, error = time.monotonic() + seconds, Path(folder, "error")
        while any(process.is_alive() for process in ranks) and not error.exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.1 * error.exists())
        for process in ranks:
            process.kill()
            process.join()
        assert not error.exists(), error.read_text()
        results = [Path(folder, str(rank)) for rank in range(world_size)]
        assert all(path.exists() for path in results), "a rank hung or was killed"
        return [pickle.loads(path.read_bytes()) for path in results]
