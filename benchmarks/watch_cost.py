"""What `watch` adds to a step, beside detect_anomaly and a SHA-1 check of the weights. Start it with torchrun.

On a GPU the model is GPT-2, checked at every step. On the CPU it is a small one, and `watch` sets its own pace.
Watching cannot be turned off, so each rank forks a twin that is not watched, and the two take turns.
"""

import argparse
import hashlib
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rounds", type=int, default=100)
parser.add_argument("--steps", type=int, default=16, help="in each round")
parser.add_argument("--batch-size", type=int, help="of each rank (default: 16 on a GPU, and 4 on the CPU)")
parser.add_argument("--no-snapshot", action="store_true")
args = parser.parse_args()


def trainer(watched: bool, folder: str) -> Callable[[str, int], float]:
    import torch
    import torch.distributed as dist
    from transformers import GPT2Config, GPT2LMHeadModel

    import samestep

    gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpu else torch.device("cpu")
    if gpu:
        torch.cuda.set_device(device)
    if watched:
        samestep.watch(every=1 if gpu else None, log=os.devnull, **({"snapshot_gb": 0} if args.no_snapshot else {}))
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "nccl" if gpu else "gloo", store=dist.FileStore(f"{folder}/{watched}"), rank=rank, world_size=size
    )
    torch.manual_seed(rank)
    small = {"n_layer": 2, "n_embd": 128, "n_head": 4, "vocab_size": 2000, "bos_token_id": 0, "eos_token_id": 0}
    config = GPT2Config(**({} if gpu else small))
    model = torch.nn.parallel.DistributedDataParallel(GPT2LMHeadModel(config).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    batch_size, length = (16, 1024) if gpu else (4, 64)
    ids = torch.randint(config.vocab_size, (args.batch_size or batch_size, length), device=device)

    def run(variant: str, count: int) -> float:
        if variant == "kernel":
            return (
                kernel_share_of_a_flat_read([t for p in model.parameters() for t in (p.detach(), p.grad)]) if gpu else 0
            )
        dist.barrier()
        start = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autograd.set_detect_anomaly(variant == "detect_anomaly"):
                with torch.autocast("cuda", torch.bfloat16) if gpu else nullcontext():
                    loss = model(ids, labels=ids).loss
                loss.backward()
            optimizer.step()
            for parameter in model.parameters() if variant == "SHA-1" else ():
                hashlib.sha1(parameter.detach().cpu().numpy()).digest()
        loss.item()
        if gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    return run


def kernel_share_of_a_flat_read(tensors: list[Any]) -> float:
    import torch

    from samestep.watching.torch.kernel import launch

    def milliseconds(task: Callable[[], Any]) -> float:
        task()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10**8)  # the launches queue up behind this, so only the device is timed
        start.record()
        for _ in range(50):
            task()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    flat = torch.ones(sum(tensor.numel() for tensor in tensors), device=tensors[0].device)
    return milliseconds(flat.sum) / milliseconds(lambda: launch(tensors))


def serve(pipe: Any, folder: str) -> None:
    run = trainer(False, folder)
    while request := pipe.recv():
        pipe.send(run(*request))


def main() -> None:
    folder = os.path.join(tempfile.gettempdir(), f"samestep-benchmark-{os.getppid()}")
    os.makedirs(folder, exist_ok=True)
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("fork").Process(target=serve, args=(theirs, folder), daemon=True).start()
    watched = trainer(True, folder)

    def unwatched(variant: str, count: int) -> float:
        pipe.send((variant, count))
        return pipe.recv()

    unwatched("", 24), watched("", 24)  # past the first 20 steps, which are always checked
    pairs = [(unwatched("", args.steps), watched("", args.steps)) for _ in range(args.rounds)]
    base = statistics.median(plain for plain, _ in pairs)
    ratios = sorted(own / plain for plain, own in pairs)
    others = {variant: unwatched(variant, 2 * args.steps) / base for variant in ("detect_anomaly", "SHA-1")}
    share = unwatched("kernel", 0)
    pipe.send(None)
    if os.environ["RANK"] == "0":
        quartiles = f"{ratios[len(ratios) // 4]:.3f} to {ratios[3 * len(ratios) // 4]:.3f}"
        print(f"unwatched: {1000 * base:.1f} ms\nwatch: {statistics.median(ratios):.3f} x (quartiles {quartiles})")
        print(*(f"{variant}: {ratio:.2f} x" for variant, ratio in others.items()), sep="\n")
        print(f"kernel: {share:.0%} of a flat read" if share else "kernel: no GPU")


if __name__ == "__main__":
    main()
