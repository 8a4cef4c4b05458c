"""What the first release stored still opens whole, and programs written against it still run.

The files in data/ were written by that release. Its recordings, checkpoint and doctor's report are opened in
test_rules.py, test_towers.py and test_doctor.py.
"""

import json
from pathlib import Path

import interface
import pytest

import samestep
from samestep.recording import events
from samestep.render.json import as_json, from_json

DATA = Path(__file__).parent / "data"
RELEASED = json.loads((DATA / "interface-1.json").read_text())
NAMES = [name for name, entry in RELEASED.items() if "arguments" in entry]
COMMANDS = [name.split()[1] for name, entry in RELEASED.items() if "options" in entry]


def without_additions(new, old):
    """`new`, less the keys that `old` lacks, at every depth."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: without_additions(new[key], old[key]) for key in new if key in old}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return [without_additions(*pair) for pair in zip(new, old)]
    return new


def test_its_report_opens_with_every_field():
    text = (DATA / "report-1.json").read_text()
    report, stored = from_json(text), json.loads(text)
    assert (report.exit_code, report.errors[0].cause, report.errors[0].locations[0].line) == (1, "gradient-scale", 12)
    del stored["schema"]  # a later one may be written
    assert without_additions(json.loads(as_json(report)), stored) == stored


def test_its_watch_log_is_read_to_the_last_row_with_every_rank(cli):
    log = DATA / "watch-1.jsonl"
    done = cli("compare", "--json", "report.json", str(log))
    assert done.returncode == 1, done.stderr
    report = from_json(Path("report.json").read_text())
    assert [(finding.cause, finding.step, finding.ranks) for finding in report.findings] == [("non-finite", 18, (1,))]

    rows = [json.loads(line) for line in log.read_text().splitlines()]
    for column in ("loss", "grad_norm", "local_grad_norm"):
        means = [sum(float(row[column]) for row in rows if row["step"] == step) / 2 for step in range(1, 19)]
        (curve,) = report.figures["curves"][column]["series"].values()
        assert curve == pytest.approx(means, nan_ok=True)


def test_it_exports_nothing_that_is_gone():
    exported = {name.removeprefix("samestep:") for name in NAMES if name.startswith("samestep:") and "." not in name}
    assert exported - set(samestep.__all__) == set()


@pytest.fixture
def name(request):
    if request.config.getoption("quick") and request.param.startswith(("samestep:Towers", "samestep:StepResult")):
        pytest.skip("it needs a framework")
    return request.param


@pytest.mark.parametrize("name", NAMES, indirect=True)
def test_a_call_written_for_it_means_the_same(name):
    old, new = RELEASED[name]["arguments"], interface.arguments(name)
    by_position = [argument for argument in old if "POSITIONAL" in argument[1]]
    assert new[: len(by_position)] == by_position
    assert [argument for argument in old if argument not in new] == []
    assert [argument for argument in new if argument not in old and argument[2] == "required"] == []


@pytest.mark.parametrize("name", [name for name in NAMES if RELEASED[name]["members"]], indirect=True)
def test_its_classes_keep_their_fields_and_methods(name):
    assert set(RELEASED[name]["members"]) - set(interface.members(name)) == set()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_options_and_their_choices(command):
    def choices(options):
        """An option's choices by its flag. Any one value counts as a choice of its own, whatever `--help` calls it."""
        pairs = (option.partition(" ")[::2] for option in options)
        return {flag: set(value[1:-1].split(",")) if "{" in value else {bool(value)} for flag, value in pairs}

    old, new = choices(RELEASED[f"samestep {command}"]["options"]), choices(interface.options(command))
    assert [flag for flag in old if not old[flag] <= new.get(flag, set())] == []


def test_a_site_is_still_a_pair():
    site = events.Site("train.py", 3, events.LibraryLine("accelerate 1.0", "accelerator.py", 9))
    file, line = site
    assert site == (file, line) == ("train.py", 3)
    assert site != events.Site("train.py", 3)
