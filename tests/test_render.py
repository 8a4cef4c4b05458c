import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from scripts import script

from samestep.findings import Finding, Fix, Location, Report
from samestep.render.html import as_html
from samestep.render.json import as_json
from samestep.render.terminal import as_text

HOSTILE = "<script>document.title='owned'</script>[red]\x1b[2J{{ 7 * 7 }}"
FINDING = Finding(
    "loss-weighting",
    f"message {HOSTILE}",
    step=2,
    ranks=(0, 1),
    subjects=(HOSTILE,),
    locations=(Location(HOSTILE, 58, "mean", "    loss = mean(x)"), Location(HOSTILE, 9, "wraps", "x" * 300 + HOSTILE)),
    notes=("a fact",),
    help="a remedy",
    fix=Fix("train.py", 58, "    loss = mean(x)", ("    loss = total(x)",)),
)
CURVES = {"loss": {"x": [1, 2, 3], "axis": "step", "series": {HOSTILE: [1.0, float("inf"), float("nan")]}}}
REPORT = Report("different", invocation=HOSTILE, findings=(FINDING,), figures={"curves": CURVES})


def test_the_terminal_report_marks_the_line_and_keeps_text_as_text():
    text = as_text(REPORT)
    assert "58 |     loss = mean(x)\n   |     ^^^^^^^^^^^^^^ mean" in text
    assert "58 +     loss = total(x)" in text
    assert "different: 1 cause, first seen at step 2" in text
    assert "[red]" in text and "\x1b" not in text


def test_json_has_the_promised_fields_and_no_bare_nan():
    report = json.loads(as_json(REPORT), parse_constant=pytest.fail)
    assert set(report) >= {"schema", "verdict", "steps_compared", "findings"}
    promised = {"cause", "severity", "message", "step", "ranks", "subjects", "locations", "help", "confirmed"}
    assert set(report["findings"][0]) >= promised
    assert report["figures"]["curves"]["loss"]["series"][HOSTILE] == [1.0, "Infinity", "NaN"]


def test_a_chart_has_axes_the_tolerance_the_first_bad_step_and_values_on_hover():
    curve = {"x": [1, 2, 3, 4], "axis": "epoch", "series": {"gap": [0.5, 0.25, 7.5, 8]}, "marks": [3], "tolerance": 1}
    page = as_html(Report("different", findings=(FINDING,), figures={"curves": {"difference": curve}}))
    assert re.findall(r'class="x"[^>]*>([^<]*)', page) == ["1", "2", "3", "4"]
    assert re.findall(r'class="y"[^>]*>([^<]*)', page) == ["2", "4", "6", "8"]
    assert ">first bad epoch: 3<" in page and ">tolerance<" in page
    assert 'aria-label="epoch 3\ngap: 7.5"' in page


@pytest.mark.slow
def test_the_page_of_a_thousand_tensors_stays_small(check):
    net = "net = nn.Sequential(nn.Linear(10, 4), *(nn.LayerNorm(4) for _ in range(499)))"
    report = check(script(net=net, backward="optimizer.zero_grad()\n(loss * world).backward()"), steps=2)
    page = as_html(report)
    assert "gradient-scale" in page and "and 24 more" in page
    assert len(page) < 40_000
    assert not re.search(r"(src|href)=|url\(|<script", page)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_in_a_narrow_browser_nothing_runs_and_nothing_overflows(workspace):
    Path("report.html").write_text(as_html(REPORT))
    Path("frame.html").write_text(
        '<iframe src="report.html" width="340" onload="const page = this.contentDocument; document.title = '
        "[page.title, page.documentElement.scrollWidth <= 340, page.body.innerText.includes('<script>')]\"></iframe>"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={workspace}/profile", (workspace / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>samestep: different,true,true</title>" in dom
