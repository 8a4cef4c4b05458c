"""The time of `samestep replay` after an early and a late NaN, beside the script's own start-up and first step."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0)
fault = int(sys.argv[1])
data = torch.rand(16 * fault + 1600, 64)
data[16 * fault - 1, 0] = -1
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)))
optimizer = torch.optim.AdamW(model.parameters())
for x in DataLoader(data, 16 // dist.get_world_size(), sampler=DistributedSampler(data, shuffle=False)):
    optimizer.zero_grad()
    (model(x.sqrt()) - x).square().mean().backward()
    optimizer.step()
    if "ONE_STEP" in os.environ:
        break
dist.destroy_process_group()
"""
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SAMESTEP = [sys.executable, "-m", "samestep"]


def seconds(command: list[str], folder: str, exit_code: int) -> float:
    start = time.monotonic()
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == exit_code, done.stdout + done.stderr
    return time.monotonic() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[30, 5000], help="at which the NaN comes")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| NaN at step | Start-up | replay | Ratio |\n|---|---|---|---|")
    for step in args.steps:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "train.py").write_text(SCRIPT)
            job = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *LOOPBACK,
                "--nproc-per-node=2",
                "train.py",
                str(step),
            ]
            seconds([*SAMESTEP, "watch", *job], folder, 0)
            (snapshot,) = Path(folder).glob(f"samestep-snapshot-*-step-{step}")
            commands = (["env", "ONE_STEP=1", *job], 0), ([*SAMESTEP, "replay", str(snapshot)], 1)
            rounds = [[seconds(command, folder, code) for command, code in commands] for _ in range(args.repeats)]
            start_up, replay = map(statistics.median, zip(*rounds))
            print(f"| {step:,} | {start_up:.1f} s | {replay:.1f} s | {replay / start_up:.2f} |")


if __name__ == "__main__":
    main()
