import re
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import script
from test_faults import FAULTS

from samestep.causes import catalogue
from samestep.cli.main import build_parser
from samestep.render.terminal import finding_as_text
from samestep.testing import assert_same

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("check missing.py", "the script 'missing.py' was not found"),
        ("check torchrun --nproc-per-node 2 missing.py", "the script 'missing.py' was not found"),
        ("check no-such-launcher train.py", "the command 'no-such-launcher' was not found"),
        ("check", "no command was given"),
        ("check -n 1 train.py", "must be from 2"),
        ("check -n two train.py", "invalid int value"),
        ("check --steps 0 train.py", "--steps must be more than 0"),
        ("check --stpes 3 train.py", "unrecognized arguments: --stpes"),
        ("check --allow batch-statistic train.py", "did you mean batch-statistics?"),
        ("check --json nowhere/report.json train.py", "cannot write a report"),
        ("check python -I -S train.py", "torch is not installed"),
        ("explain loss-weighing", "did you mean loss-weighting?"),
        ("", "required: COMMAND"),
    ],
)
def test_wrong_usage_gets_one_line_and_exit_2(cli, workspace, words, message):
    (workspace / "train.py").write_text("import torch")
    done = cli(*words.split())
    errors = [line for line in done.stderr.splitlines() if not line.endswith("...")]
    assert (done.returncode, len(errors), done.stdout) == (2, 1, "")
    assert message in errors[0]


@pytest.mark.parametrize(
    "words",
    [
        "check --json train.py other.py",
        "check --html train.py other.py",
        "check --json settings.json other.py",
        "watch --log train.py python other.py",
        "watch --log older python other.py",
        "watch --json link python other.py",
        "doctor --json train.py",
        "compare --html train.py other.py",
    ],
)
def test_no_option_overwrites_a_file_of_the_users(cli, words):
    files = {"train.py": "print(1)", "other.py": "", "settings.json": '{"schema": 1}', "older.1": "notes"}
    for name, text in files.items():
        Path(name).write_text(text)
    Path("link").symlink_to("train.py")
    done = cli(*words.split())
    assert (done.returncode, "will not be overwritten" in done.stderr) == (2, True)
    assert {name: Path(name).read_text() for name in files} == files


def test_our_own_reports_an_empty_file_and_stdout_are_written(cli):
    Path("train.py").touch()
    Path("report.json").touch()
    for _ in range(2):
        assert cli("check", "--json", "report.json", "--html", "report.html", "python", "train.py").returncode == 3
    assert '"verdict": "inconclusive"' in Path("report.json").read_text()
    Path("job.out").write_text("earlier output\n")
    with Path("job.out").open("a") as stdout:
        words = ["check", "--json", "/dev/stdout", "python", "train.py"]
        subprocess.run([sys.executable, "-m", "samestep", *words], stdout=stdout)
    assert Path("job.out").read_text().startswith('earlier output\n{\n "schema": 1')


def test_a_bad_project_setting_is_named(cli, workspace):
    (workspace / "train.py").touch()
    (workspace / "pyproject.toml").write_bytes(b'\xef\xbb\xbf[tool.samestep]\r\nallowed = ["x"]\r\n')
    done = cli("check", "train.py")
    assert (done.returncode, "takes two lists" in done.stderr) == (2, True)


@pytest.mark.parametrize("cause", sorted({*catalogue(), *(name.partition("/")[0] for name in FAULTS)}))
def test_each_cause_has_its_page(cause):
    headings = re.findall(r"^## (.*)", catalogue()[cause].page, re.M)
    assert catalogue()[cause].page.startswith(f"# {cause}\n")
    assert headings == ["Symptom", "Mechanism", "Fix", "When it is harmless"]


def test_explain_lists_the_causes_and_prints_one(cli):
    assert [line.split()[0] for line in cli("explain").stdout.splitlines()] == sorted(catalogue())
    assert cli("explain", "idle-rank").stdout == catalogue()["idle-rank"].page


def test_the_docs_name_every_option():
    docs = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    commands = next(action for action in build_parser()._actions if action.choices).choices
    options = {
        option for command in commands.values() for action in command._actions for option in action.option_strings
    }
    assert [option for option in options - {"-h", "--help"} if f"`{option}" not in docs] == []


def test_the_parent_process_never_imports_a_framework():
    Path("train.py").write_text(script(backward="optimizer.zero_grad()\n(loss * world).backward()"))
    code = "import sys, samestep.cli.main as m; print(m.main(sys.argv[1:]), {'torch', 'tensorflow'} & set(sys.modules))"
    words = ["check", "--device", "cpu", "--steps", "2", "train.py"]
    done = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True)
    assert "error[gradient-scale]" in done.stdout, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1] == "1 set()"


def test_the_tutorial_goes_from_its_nan_to_the_same_step(check):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    faulty, fix = re.findall(r"```python\n(.*?)```", page, re.S)
    assert finding_as_text(check(faulty).findings[0]) in page
    assert check(re.sub(r" +loss = .*\n", fix, faulty)).verdict == "same"


def test_assert_same_fails_with_the_report(check):
    check(script())
    assert assert_same("train.py", device="cpu").steps_compared == 12
    Path("train.py").write_text(script(wrap="model = net"))
    with pytest.raises(AssertionError, match=r"error\[gradient-not-synced\]"):
        assert_same(Path("train.py"), device="cpu")


def test_the_wheel_runs_the_demo_outside_the_checkout(workspace):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", "dist", ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", "site", *Path("dist").iterdir()], check=True)
    assert Path("site/samestep.pth").exists()
    assert Path("site/samestep/py.typed").exists()
    code = "import sys, samestep.cli.main as m; assert 'site' in m.__file__.split('/'); sys.exit(m.main(['demo']))"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(workspace / "site"))
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"error\[loss-weighting\].*different: 1 cause.*same: 12 steps", done.stdout, re.S)
