"""Runs all that needs a GPU within ten minutes, and writes one report to attach to a bug report. It needs no network.

python tests/gpu_report.py [FILE]
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
CORES_PER_WORKER = 4
MAX_WORKERS = 4
LAST_LINES = 400  # of each part's output
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
SETTINGS = {"HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": "1"}


def parts(num_gpus):
    """Each part's title, its share of the ten minutes in seconds, and its arguments for Python."""
    yield "doctor", 100, ["-m", "samestep", "doctor", "--framework", "torch"]
    workers = min(MAX_WORKERS, (os.cpu_count() or 1) // CORES_PER_WORKER) if find_spec("xdist") else 0
    options = [
        "-v",
        "-rs",
        "--tb=short",
        "--durations=5",
        "--without=the_doctor",
        *(["-n", str(workers)] if workers > 1 else []),
    ]
    yield "the tests", 390, ["-m", "pytest", *options, "-m", "gpu", ROOT / "tests" / "test_gpu.py"]
    if num_gpus and find_spec("transformers"):
        launch = ["-m", "torch.distributed.run", *LOOPBACK, f"--nproc-per-node={num_gpus}"]
        yield "the cost of watch", 80, [*launch, ROOT / "benchmarks" / "watch_cost.py", "--rounds=6", "--steps=8"]


def run(arguments, seconds):
    """How it ended, and what it printed."""
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *arguments], env={**os.environ, **SETTINGS}, stdout=log, stderr=log)
        try:
            ending = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            ending = "ran out of time"
            for started in [*psutil.Process(process.pid).children(recursive=True), process]:
                started.kill()
        log.seek(0)
        return ending, "".join(log.readlines()[-LAST_LINES:])


def main(path="gpu-report.txt"):
    import torch

    num_gpus = torch.cuda.device_count()
    summary = [f"torch {torch.__version__}, with {num_gpus} GPU(s)"]
    sections, endings, spare = [], [], 0
    for title, seconds, arguments in parts(num_gpus):
        began = time.monotonic()
        ending, output = run(arguments, seconds + spare)
        took = time.monotonic() - began
        spare += seconds - took
        endings.append(ending)
        summary.append(f"{title}: {ending} after {took:.0f} s")
        sections.append(f"== {title}\n{output}")
        print(summary[-1], flush=True)
    if not num_gpus:
        summary.append("No GPU was found, so nothing here says anything about one.")
    elif not find_spec("transformers"):
        summary.append("the cost of watch: not measured, since it needs transformers")
    Path(path).write_text("\n".join(summary) + "\n\n" + "\n".join(sections))
    print(f"The report is in {path}." if num_gpus else f"{summary[-1]} The report is in {path}.")
    return 0 if num_gpus and set(endings) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
