"""Environments that lack one of the two frameworks, or samestep."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from scripts import script
from tensorflow_scripts import loop

SCRIPTS = {"torch": script(), "tensorflow": loop()}
PACKAGES = {"torch": ("torch", "triton"), "tensorflow": ("tensorflow", "keras", "tf_keras")}


@pytest.mark.parametrize("kept, missing", [("torch", "tensorflow"), ("tensorflow", "torch")])
def test_a_check_needs_only_the_script_s_own_framework(tmp_path, monkeypatch, kept, missing):
    venv.create(tmp_path / "env", symlinks=True)
    packages = next((tmp_path / "env").glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(PACKAGES[missing]):
            (packages / entry.name).symlink_to(entry)

    def samestep(*words):
        argv = [tmp_path / "env/bin/python", "-m", "samestep", *words]
        return subprocess.run(argv, capture_output=True, text=True, timeout=300)

    Path("train.py").write_text(SCRIPTS[kept])
    done = samestep("check", "--steps", "2", "--device", "cpu", "train.py")
    assert done.returncode == 0, done.stdout
    done = samestep("doctor", "--framework", missing)
    assert (done.returncode, "not installed" in done.stderr) == (2, True)


@pytest.fixture
def other_python(tmp_path, monkeypatch):
    """It has a torch, and no samestep."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "other", symlinks=True)
    (next((tmp_path / "other").glob("lib/*/site-packages")) / "torch.py").touch()
    return str(tmp_path / "other/bin/python")


@pytest.mark.parametrize("wrapper, first_line", [([], ""), (["timeout", "300"], "import torch")])
def test_a_command_in_an_environment_without_samestep_ends_at_once(cli, other_python, wrapper, first_line):
    Path("train.py").write_text(f"{first_line}\nimport time\ntime.sleep(300)")
    done = cli("check", "--timeout", "60", *wrapper, other_python, "train.py")
    assert done.returncode == 3
    assert f"run `{other_python} -m pip install .`" in " ".join(done.stdout.split())


def test_a_launcher_needs_no_samestep(cli, other_python):
    Path("train.py").write_text(script())
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"]
    launcher = f"import importlib.util, subprocess\nimportlib.util.find_spec('torch')\nsubprocess.run({command})"
    Path("launch.py").write_text(launcher)
    done = cli("check", "--steps", "2", "--device", "cpu", other_python, "launch.py")
    assert done.returncode == 0, done.stdout
