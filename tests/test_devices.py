"""A machine that is made to count two GPUs, and a torch that is too old."""

import os
from pathlib import Path

import pytest
from scripts import script

import samestep

# It runs as torch is imported, before the probes look.
TWO_GPUS = """
import ctypes, wrapt

def count():
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return 0 if getenv(b"CUDA_VISIBLE_DEVICES") == b"" else 2

wrapt.register_post_import_hook(lambda module: setattr(module, "cuda", "13.0"), "torch.version")
wrapt.register_post_import_hook(lambda module: setattr(module, "device_count", count), "torch.cuda")
"""


@pytest.fixture
def first_in_each_process(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return (tmp_path / "sitecustomize.py").write_text


def test_a_script_that_uses_no_gpu_is_reported_as_run_on_the_cpu(first_in_each_process):
    first_in_each_process(TWO_GPUS)
    Path("train.py").write_text(script(before="assert torch.cuda.Stream.__module__ == 'torch.cuda.streams'"))
    report = samestep.check("train.py", steps=2)
    assert (report.verdict, report.machines[0]["device"]) == ("same", "cpu"), report.script_output
    assert any("GPU kernels and NCCL" in entry for entry in report.not_checked)


def test_device_cpu_holds_whatever_the_script_sets(first_in_each_process):
    first_in_each_process(TWO_GPUS)
    before = """
        import sitecustomize
        assert (sitecustomize.count(), os.environ["CUDA_VISIBLE_DEVICES"]) == (0, "0,1")
        X = X.cuda()
        import subprocess
        in_child = "import os; assert os.environ['CUDA_VISIBLE_DEVICES'] == '0,1'"
        subprocess.run([sys.executable, "-c", in_child], check=True)
    """
    Path("train.py").write_text("import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '0,1'\n" + script(before=before))
    report = samestep.check("train.py", steps=2, device="cpu")
    assert report.verdict == "same", report.script_output
    assert "GPUs were emulated on the CPU" in report.altered


def test_a_hook_that_torch_lacks_costs_only_the_checks_that_need_it(first_in_each_process):
    first_in_each_process(
        "import wrapt\n"
        "drop = lambda module: delattr(module.Join, '_get_num_nonjoined_procs')\n"
        "wrapt.register_post_import_hook(drop, 'torch.distributed.algorithms.join')"
    )
    Path("train.py").write_text(script())
    report = samestep.check("train.py", steps=2)
    assert report.verdict == "same", report.script_output
    assert any("inside Join (this version of torch has no" in entry for entry in report.not_checked)


@pytest.mark.parametrize("command, status", [("check", 3), ("watch", 0)])
def test_a_torch_that_is_too_old_is_named_and_a_watched_job_runs_on(cli, command, status):
    Path("torch.py").write_text("__version__ = '1.13.1+cu117'")
    Path("train.py").write_text("import torch")
    done = cli(command, "python", "train.py")
    assert done.returncode == status
    assert "torch 1.13.1+cu117 is installed, and the oldest that" in " ".join((done.stdout + done.stderr).split())
