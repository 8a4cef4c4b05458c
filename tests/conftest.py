import os
import subprocess
import sys
import tempfile
from pathlib import Path

import forking
import pytest

import samestep

BIN = Path(sys.executable).parent
# The files that `--quick` runs. They are named here, since merely collecting some of the others imports torch.
PURE_FILES = {
    "test_analysis.py",
    "test_codec.py",
    "test_compare.py",
    "test_compare_consoles.py",
    "test_complexity.py",
    "test_released.py",
    "test_rules.py",
}
FRAMEWORKS = ("torch", "tensorflow")


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the tests that need no framework")
    parser.addoption(
        "--without", action="append", default=[], metavar="TEXT", help="leave out tests with this in their name"
    )


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(config, items):
    longest = Path(__file__).with_name("longest.txt").read_text().splitlines()
    for item in items:
        if item.name in longest:
            item.add_marker(pytest.mark.slow)
            item.add_marker(pytest.mark.versions)
    items[:] = [item for item in items if not any(text in item.name for text in config.getoption("without"))]


def pytest_configure(config):
    if config.getoption("quick"):
        sys.modules.update(dict.fromkeys(FRAMEWORKS))  # importing one now fails, which keeps the pure files pure


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.match("test_*.py") and collection_path.name not in PURE_FILES:
        return True
    return None  # pytest's own options decide


def _forks(request):
    """Whether the test checks a script in forked processes or runs functions on ranks, by itself or by a helper."""
    by_itself = "check" in request.fixturenames or hasattr(request.module, "run_ranks")
    return by_itself or request.node.get_closest_marker("forks") is not None


@pytest.fixture
def framework():
    return "torch"


@pytest.fixture(autouse=True)
def workspace(request, tmp_path, monkeypatch, framework):
    """Each test works in a folder of its own, with its own temporary folder, and finds this environment's programs."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))  # for the key that signs snapshots
    if _forks(request):
        if request.config.getoption("quick"):
            pytest.skip("it needs a framework")
        # The server outlives the test, so it must not learn of the test's temporary folder.
        forking.start_server(framework)
    with tempfile.TemporaryDirectory(prefix="t") as temporary:
        monkeypatch.setenv("TMPDIR", temporary)
        monkeypatch.setattr(tempfile, "tempdir", temporary)
        yield tmp_path / "work"


@pytest.fixture
def check(monkeypatch, framework):
    """Checks a script's text through the Python API, in forked processes."""
    forking.enable(monkeypatch.setattr, framework)

    def run(text, command="train.py", **options):
        Path("train.py").write_text(text)
        return samestep.check(command, **{"timeout": 200, "device": "cpu", **options})

    return run


@pytest.fixture
def cli():
    """Runs the installed command, with nothing forked or replaced."""
    return lambda *words: subprocess.run(
        [sys.executable, "-m", "samestep", *words], capture_output=True, text=True, timeout=400
    )
