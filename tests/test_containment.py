"""A check changes none of the user's files."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import script

from samestep.launch import workcopy
from samestep.launch.runner import Runner

# Every run must find the user's files as they were, and read back what it wrote.
WRITES = """
    import shutil, subprocess
    if rank == 0:
        assert open("notes.txt").read() == "mine" and not os.path.exists("new"), "another run's writes are visible"
        torch.save({"native": 1}, "best.pt")
        open("notes.txt", "a").write(" and more")
        subprocess.run("echo child > log.txt; rm -r old; mkdir new", shell=True, check=True)
        assert torch.load("best.pt") == {"native": 1} and open("log.txt").read() == "child\\n"
        assert os.environ["WANDB_MODE"] == "disabled"
"""


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != "train.py"}


@pytest.fixture
def files(workspace):
    (workspace / "old").mkdir()
    for name in ("notes.txt", "best.pt", "log.txt", "old/checkpoint.pt", "../outside.txt"):
        (workspace / name).write_text("mine")
    before = contents(workspace.parent)
    yield
    assert contents(workspace.parent) == before


@pytest.fixture
def overlay():
    runner = Runner(1, print)
    if not runner.has_overlay:
        pytest.skip("this system mounts no overlay")


def test_the_overlay_takes_every_write(overlay, check, files, workspace):
    outside = f"\n        torch.save(1, '{workspace.parent}/outside.txt')\n        os.remove('../outside.txt')"
    report = check(script(before=WRITES.rstrip() + outside))
    assert report.verdict == "same", report.script_output
    assert "private overlay" in report.altered[-1]


def test_the_overlay_works_without_privileges(overlay, files, workspace):
    drop = ["setpriv", "--bounding-set=-sys_admin"] if os.getuid() == 0 else []
    if subprocess.run([*drop, "unshare", "-U", "true"]).returncode:
        pytest.skip("user namespaces are off")
    # The words are joined as it runs, so a traceback that quotes the line cannot pass for them.
    (workspace / "train.py").write_text(
        "open('notes.txt', 'w').write('written in' + ' place'); exit(open('notes.txt').read())"
    )
    done = subprocess.run(
        [*drop, sys.executable, "-m", "samestep", "check", "train.py"], capture_output=True, text=True
    )
    assert "written in place" in done.stdout and "private overlay" in done.stdout


def test_the_fallback_runs_in_a_copy(check, files, monkeypatch):
    monkeypatch.setenv("SAMESTEP_NO_OVERLAY", "1")
    report = check(script(before=WRITES + "        assert open('../outside.txt').read() == 'mine'", wrap="model = net"))
    assert report.findings[0].locations[0].file == "train.py", report.script_output
    assert not report.reason
    assert "a copy of its folder" in report.altered[-1]


@pytest.mark.parametrize(
    ("write", "refusal"),
    [
        ("open({!r}, 'w')", "samestep refused a write"),
        ("os.remove({!r})", "samestep refused a write"),
        ("os.rename({!r}, 'mine')", "samestep refused a write"),
        ("torch.save(1, {!r})", "samestep refused a write"),
        pytest.param(
            "torch._C.PyTorchFileWriter({!r})",
            "Permission denied",
            marks=pytest.mark.skipif(not workcopy.landlock_version(), reason="only Landlock can refuse native code"),
        ),
    ],
)
def test_the_fallback_refuses_writes_elsewhere(check, files, monkeypatch, workspace, write, refusal):
    monkeypatch.setenv("SAMESTEP_NO_OVERLAY", "1")
    report = check(script(before=write.format(str(workspace.parent / "outside.txt"))))
    assert report.verdict == "inconclusive"
    assert "crashed before step 1" in report.reason
    assert refusal in report.script_output


def test_the_fallback_links_large_files_and_copies_small_ones(workspace, monkeypatch):
    monkeypatch.setattr(workcopy, "MAX_FILE_BYTES", 10)
    Path("small").write_text("x")
    Path("large").write_text("x" * 11)
    workcopy.copy_folder(workspace, copy := workspace.parent / "copy", leave_out=copy)
    assert [(path.name, path.is_symlink()) for path in sorted(copy.iterdir())] == [("large", True), ("small", False)]
