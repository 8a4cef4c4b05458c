"""Time and peak memory of `samestep check` for each way of splitting a model, beside a plain torchrun."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from check_cost import TORCHRUN, measure

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from split_scripts import LAYOUTS, split_script


def main() -> None:
    print("| Layout | Ranks | torchrun | check | Time ratio | Peak memory ratio | Verdict |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for layout in LAYOUTS:
            smallest = min((split_script(layout, seed) for seed in range(10)), key=lambda found: found.num_ranks)
            Path(folder, "train.py").write_text(smallest.text)
            base, base_peak = measure([*TORCHRUN, f"--nproc-per-node={smallest.num_ranks}", "train.py"], folder)
            check = ["-m", "samestep", "check", "--device=cpu", "--json=report.json", f"-n{smallest.num_ranks}"]
            took, peak = measure([*check, "train.py"], folder)
            report = json.loads(Path(folder, "report.json").read_text())
            shutil.rmtree(report["folder"])
            print(
                f"| {layout.__name__} | {smallest.num_ranks} | {base:.1f} s | {took:.1f} s | {took / base:.2f} "
                f"| {peak / base_peak:.2f} | {report['verdict']} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
