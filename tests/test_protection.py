"""What a script can do without a check, it can do under one, and the user's files still never change."""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from textwrap import dedent, indent

import pytest
from scripts import script

from samestep.launch import workcopy
from samestep.launch.runner import Runner

IS_ROOT = os.getuid() == 0
NO_PRIVILEGES = ["setpriv", "--bounding-set=-sys_admin"] if IS_ROOT else []
LARGE = workcopy.MAX_FILE_BYTES + 1
PRELUDE = "import os, pathlib, shutil, sys"


def contents(folder):
    return {str(path): path.is_file() and path.read_bytes() for path in folder.rglob("*") if path.name != "job.py"}


def require_overlay(prefix):
    if not Runner(1, print).has_overlay or subprocess.run([*prefix, "unshare", "-U", "true"]).returncode:
        pytest.skip("this system mounts no overlay")


def run_protected(prefix, text, *arguments):
    """The script ends its own run, so that the report shows its output."""
    body = indent(dedent(text), "    ")
    Path("job.py").write_text(f"{PRELUDE}\nif __name__ == '__main__':\n{body}\n    print('all', 'done')\n")
    before = contents(Path.cwd().parent)
    argv = [*prefix, sys.executable, "-m", "samestep", "check", "python", "job.py", *arguments]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert "all done" in done.stdout, done.stdout + done.stderr
    assert contents(Path.cwd().parent) == before
    return done.stdout


@pytest.fixture(params=["the overlay", "the overlay of a user", "the copy"])
def protected(request, monkeypatch):
    prefix = NO_PRIVILEGES if request.param == "the overlay of a user" else []
    if request.param == "the copy":
        monkeypatch.setenv("SAMESTEP_NO_OVERLAY", "1")
    else:
        require_overlay(prefix)

    def run(text, *arguments):
        output = run_protected(prefix, text, *arguments)
        assert ("a copy of its folder" if request.param == "the copy" else "private overlay") in " ".join(
            output.split()
        )

    run.mode = request.param
    return run


@pytest.fixture
def shared_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "cache").write_text("old")
        yield Path(folder)
        assert contents(Path(folder)) == {f"{folder}/cache": b"old"}


def test_folders_are_renamed_and_large_files_replaced_and_extended(protected):
    Path("runs/a").mkdir(parents=True)
    Path("../elsewhere").mkdir()
    Path("out").symlink_to(Path("../elsewhere").resolve())
    for name in ("last.pt", "runs/a/log"):
        Path(name).write_bytes(bytes(LARGE))
    protected(f"""
        os.rename("runs", "previous")
        pathlib.Path("previous/a").rename("previous/b")
        open("previous/b/log", "ab").write(b"more")
        assert os.path.getsize("previous/b/log") == {LARGE + 4} and not os.path.exists("runs")
        open("last.pt", "w").write("new")
        os.replace("last.pt", "out/last.pt")
        assert open("../elsewhere/last.pt").read() == "new"
        shutil.rmtree("../elsewhere")
    """)


def test_a_dataset_can_still_be_walked_after_a_write_beside_it(protected):
    Path("../data/cats").mkdir(parents=True)
    Path("../data/cats/1.png").touch()
    protected("""
        open("../data/index", "w").close()
        assert [path.name for path in pathlib.Path("../data").rglob("*.png")] == ["1.png"]
    """)


def test_a_cache_is_locked_and_filled(protected, monkeypatch, workspace):
    for name in ("hub", "named"):
        (workspace.parent / name).mkdir()
        (workspace.parent / name / "old").write_text("old")
    monkeypatch.setenv("HF_HOME", str(workspace.parent / "hub"))
    protected(f"""
        from filelock import FileLock
        hub = pathlib.Path(os.environ["HF_HOME"]).resolve()
        with FileLock(hub / "old.lock"), FileLock("{workspace.parent}/named/old.lock"):
            (hub / "new").write_text((hub / "old").read_text())
        assert (hub / "new").read_text() == "old"
    """)


def test_a_server_is_reached_through_its_unix_socket(protected):
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path := os.path.join(tempfile.gettempdir(), "server"))
        server.listen()
        protected(f"import socket; socket.socket(socket.AF_UNIX).connect({path!r})")


def test_shared_memory_is_memory_and_stays_as_it_was(protected, shared_memory):
    """io_uring pins a buffer for a long time, as cudaHostRegister does."""
    protected(f"""
        import contextlib, ctypes, mmap, struct
        file = open("{shared_memory}-new", "wb+")
        file.truncate(8192)
        memory = mmap.mmap(file.fileno(), 8192)
        buffer = struct.pack("QQ", ctypes.addressof(ctypes.c_char.from_buffer(memory)), 8192)
        ring = ctypes.CDLL(None).syscall(425, 1, ctypes.create_string_buffer(120))
        assert ring < 0 or ctypes.CDLL(None).syscall(427, ring, 0, buffer, 1) == 0
        with contextlib.suppress(*[PermissionError] * {protected.mode == "the copy"}):
            open("{shared_memory}/cache", "w").write("new")
    """)
    assert not Path(f"{shared_memory}-new").exists()


@pytest.mark.skipif(not IS_ROOT, reason="only root can give files to any group")
def test_a_project_groups_files_are_written(protected, workspace):
    project = workspace.parent / "project"
    for folder in (workspace / "logs", project / "old"):
        folder.mkdir(parents=True)
        (folder / "log").write_text("old")
    for path in workspace.parent.rglob("*"):
        os.chown(path, 0, 4343)
    protected(
        """
        for folder in ("logs", sys.argv[1] + "/old"):
            open(f"{folder}/log", "a").write(" and more")
            os.rename(folder, f"{folder}-2")
            assert open(f"{folder}-2/log").read() == "old and more"
        """,
        "../project",
    )


@pytest.mark.skipif(not workcopy.landlock_version(), reason="it needs Landlock")
def test_a_file_is_moved_between_folders_under_the_first_landlock(check, monkeypatch):
    """A later kernel acts alike when it is given only the first version's rights."""
    monkeypatch.setenv("SAMESTEP_NO_OVERLAY", "1")
    Path("last.pt").write_bytes(bytes(LARGE))
    before = """
        from samestep.launch import workcopy
        workcopy.landlock_version = lambda: 1
        workcopy.refuse_writes_outside(os.path.dirname(os.environ["TMPDIR"]))
        torch.save(rank, "last.pt")
        os.mkdir(f"tmp{rank}")
        open(f"tmp{rank}/kernel", "w").write("built")
        os.replace(f"tmp{rank}/kernel", f"kernel{rank}")
        assert open(f"kernel{rank}").read() == "built" and not os.listdir(f"tmp{rank}")
    """
    report = check(script(before=before))
    assert report.verdict == "same", report.script_output
    assert Path("last.pt").read_bytes() == bytes(LARGE)


def test_the_root_of_a_rootless_container_gets_the_overlay():
    require_overlay(NO_PRIVILEGES)
    assert "private overlay" in run_protected(["unshare", "-r"], "open('new', 'w')")


@pytest.mark.skipif(not IS_ROOT, reason="only root can mount a file")
def test_the_systems_files_beside_a_mounted_driver_are_not_copied():
    require_overlay([])
    mounted = ["unshare", "-m", "sh", "-c", 'mount --bind /usr/bin/true /usr/bin/true && exec "$@"', "sh"]
    run_protected(mounted, 'assert os.statvfs("/usr/bin/env").f_flag & os.ST_RDONLY')
