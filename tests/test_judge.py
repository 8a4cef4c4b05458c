"""A kept folder is judged again, with nothing run."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from scripts import script

import samestep
from samestep.cli.main import main

STANDARDISED = script(loss="out = model(x)\nloss = F.cross_entropy(out - out.detach().mean(0), y)")
BEHIND_A_FACTOR = script(
    loss="""
        out = model(x)
        if epoch == 0:
            loss = F.cross_entropy(out, y) * world
        else:
            loss = F.cross_entropy(out - out.detach().mean(0), y)
    """
)


@pytest.fixture
def nothing_can_start(monkeypatch):
    def forbid():
        monkeypatch.setattr(subprocess, "Popen", None)
        monkeypatch.setattr("samestep.launch.runner.start_keeper", None)

    return forbid


def test_a_kept_folder_gives_the_same_report_after_it_has_moved_and_the_script_has_gone(check, nothing_can_start):
    first = check(STANDARDISED, keep=True)
    assert [(f.cause, f.confirmed) for f in first.findings] == [("batch-statistics", True)]
    shutil.move(first.folder, "kept")
    Path("train.py").unlink()
    nothing_can_start()
    again = samestep.judge("kept")
    assert vars(again) == {**vars(first), "folder": str(Path("kept").resolve())}
    allowed = samestep.judge("kept", allow=["batch-statistics"])
    assert allowed.verdict == "inconclusive"  # the cause was removed from the traced step only
    assert "needs a run that the check did not make" in allowed.reason


def test_batch_norm_is_looked_past_with_the_runs_that_found_it(check, nothing_can_start):
    first = check(script(net="net = nn.Sequential(nn.Linear(10, 4), nn.BatchNorm1d(4))"), keep=True, steps=3)
    nothing_can_start()
    assert (first.verdict, samestep.judge(first.folder, allow="batch-statistics").verdict) == ("different", "same")


def test_allowing_a_cause_gives_no_verdict_on_what_was_never_run(check, nothing_can_start):
    first = check(BEHIND_A_FACTOR, keep=True)
    assert [finding.cause for finding in first.findings] == ["gradient-scale"]
    nothing_can_start()
    again = samestep.judge(first.folder, allow="gradient-scale")
    assert again.verdict == "inconclusive"
    assert "needs a run that the check did not make (tracing the ranks)" in again.reason


def test_the_command_has_the_exit_codes_and_reports_of_check(check, capsys):
    folder = check(script(epoch=""), keep=True).folder
    assert main(["judge", "--json", "report.json", folder]) == 1
    assert json.loads(Path("report.json").read_text())["findings"][0]["cause"] == "data-order-repeats"
    assert main(["judge", folder, "--allow", "data-order-repeats"]) == 0
    events = next(Path(folder).glob("1-record/*.jsonl"))
    events.write_bytes(events.read_bytes()[:-2000])
    assert main(["judge", folder]) == 2
    assert "is missing or cut off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("manifest", "message"),
    [(None, "has no manifest.json"), ("{", "cannot read"), ("[]", "cannot read"), ('{"format": 9}', "has format 9")],
)
def test_a_folder_that_holds_no_check_is_refused_with_the_reason(manifest, message):
    if manifest:
        Path("manifest.json").write_text(manifest)
    with pytest.raises(samestep.UsageError, match=message):
        samestep.judge(".")
