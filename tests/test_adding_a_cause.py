"""The example in docs/adding-a-cause.md is all that a new cause takes."""

import json
import re
import shutil
from pathlib import Path

from scripts import script

import samestep

PAGE = (Path(__file__).parent.parent / "docs" / "adding-a-cause.md").read_text()
PACKAGE = Path(samestep.__file__).parent


def test_a_rule_and_its_page_are_found_explained_and_allowed(cli, tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGE, tmp_path / "source" / "samestep")
    files = re.findall(r"^`(rules/\S+)`\n\n```\w+\n(.*?)^```", PAGE, re.M | re.S)
    assert len(files) == 2
    for name, text in files:
        (copy / name).write_text(text)
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    Path("train.py").write_text(script(optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0)"))
    cli("check", "--keep", "--steps=2", "--json=report.json", "train.py")
    report = json.loads(Path("report.json").read_text())
    (finding,) = report["findings"]
    assert (finding["cause"], "lr=0" in finding["locations"][0]["text"]) == ("rate-is-zero", True)
    assert {"cause": "rate-is-zero", "status": "failed", "reason": ""} in report["rules"]
    assert "Step the scheduler once" in cli("explain", "rate-is-zero").stdout
    assert "allowed[rate-is-zero]" in cli("judge", "--allow=rate-is-zero", report["folder"]).stdout


def test_the_experiment_on_the_page_is_the_one_in_the_source():
    experiment = re.findall(r"^```python\n(.*?)^```", PAGE, re.M | re.S)[-1]
    assert experiment in (PACKAGE / "rules" / "batch_statistics.py").read_text()
