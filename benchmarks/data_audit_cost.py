"""The time and memory of a check against the size of the dataset, beside a plain torchrun of the same script.

Each rank holds a part of the data of its own, so every sample is named and counted.
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from check_cost import TORCHRUN, measure

SCRIPT = """
import itertools, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

dist.init_process_group("gloo")
torch.manual_seed(0)
x = torch.randn(int(sys.argv[1]), 4)[dist.get_rank() :: dist.get_world_size()]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for (batch,) in itertools.islice(DataLoader(TensorDataset(x), 256, shuffle=True), 12):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=float, nargs="+", default=[1, 4, 7, 10])
    args = parser.parse_args()
    print("| Samples | torchrun | check | Time ratio | Peak memory | Peak memory ratio | Sharding |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for millions in args.millions:
            script = ["train.py", str(round(millions * 1e6))]
            base, base_peak = measure([*TORCHRUN, "--nproc-per-node=2", *script], folder)
            took, peak = measure(["-m", "samestep", "check", "--device=cpu", "--json=report.json", *script], folder)
            report = json.loads(Path(folder, "report.json").read_text())
            shutil.rmtree(report["folder"])
            audit = "in order" if "sharding" in report["checked"] and "overlap" not in str(report) else "not checked"
            print(
                f"| {millions:g} M | {base:.1f} s | {took:.1f} s | {took / base:.2f} | {peak / 1e6:.0f} MB "
                f"| {peak / base_peak:.2f} | {audit} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
