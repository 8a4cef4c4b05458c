"""Time, peak memory and disk of `samestep check`, each beside a plain torchrun of the same script."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

STEPS = 12
SCRIPT = """
import sys, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
torch.manual_seed(0)
width = round((float(sys.argv[1]) / 8) ** 0.5)
model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(8)))
model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
data = torch.randn(192, width)
sampler = DistributedSampler(data)
for epoch in range(2):
    sampler.set_epoch(epoch)
    for x in DataLoader(data, 32 // dist.get_world_size(), sampler=sampler):
        if sys.argv[2] == "faulty":  # a statistic of the shard, which only a trace finds
            x = x / x.std()
        optimizer.zero_grad()
        (model(x) - x).square().mean().backward()
        optimizer.step()
dist.destroy_process_group()
"""
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


def measure(arguments: list[str], folder: str) -> tuple[float, int]:
    """Seconds, and the highest peak memory of any process that the command starts."""
    start, peak_kb = time.monotonic(), 0
    process = psutil.Popen(
        [sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        try:
            for child in process.children(recursive=True):
                peak_kb = max(peak_kb, int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]))
        except (OSError, IndexError, psutil.Error):
            pass  # it has just exited
        time.sleep(0.1)
    return time.monotonic() - start, peak_kb * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[0.01, 1, 10, 100])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8])
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--faulty", action="store_true", help="give the script a fault whose cause needs a trace")
    args = parser.parse_args()
    print(
        "| Parameters | Ranks | torchrun | check | Time ratio | Peak "
        "memory ratio | Disk / (steps x weights) | Verdict |"
    )
    print("|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for millions in args.millions:
            for ranks in args.ranks:
                script = ["train.py", str(millions * 1e6), "faulty" if args.faulty else "correct"]
                plain, checked = [], []
                check = ["-m", "samestep", "check", "--device=cpu", "--keep", "--json=report.json", f"-n{ranks}"]
                for _ in range(args.repeats):
                    plain.append(measure([*TORCHRUN, f"--nproc-per-node={ranks}", *script], folder))
                    checked.append(measure([*check, *script], folder))
                    report = json.loads(Path(folder, "report.json").read_text())
                    disk = sum(path.stat().st_size for path in Path(report["folder"]).rglob("*") if path.is_file())
                    shutil.rmtree(report["folder"])
                (base, base_peak), (took, peak) = (map(statistics.median, zip(*runs)) for runs in (plain, checked))
                print(
                    f"| {millions:g} M | {ranks} | {base:.1f} s | {took:.1f} s "
                    f"| {took / base:.2f} | {peak / base_peak:.2f} "
                    f"| {disk / (STEPS * 4e6 * millions):.2f} | {report['verdict']} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
