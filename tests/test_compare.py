"""`compare` on logs of every format, as people save them."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest

import samestep
from samestep.logs import rules
from samestep.logs.reading import bulk, files
from samestep.render.html import as_html
from samestep.render.terminal import as_text


def run(seed, steps=300, per_epoch=30, bad_from=None):
    rng, step = np.random.default_rng(seed), np.arange(1, steps + 1)
    loss = (0.5 + 2 * np.exp(-5 * step / steps)) * rng.lognormal(0, 0.03, steps)
    loss += 0.8 * (step >= bad_from) if bad_from else 0
    lr = 1e-3 * (1.01 - step / steps)
    columns = {"step": step, "epoch": (step - 1) // per_epoch, "lr": lr, "train_loss": loss}
    return [dict(zip(columns, row)) for row in zip(*(column.tolist() for column in columns.values()))]


def changed(rows, name, change):
    return [{**row, name: change(row)} for row in rows]


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, delimiter=","):
    writer = csv.DictWriter(text := io.StringIO(), dict.fromkeys(k for row in rows for k in row), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().replace("\r\n", "\n")


def pairs(rows, form="{}={}", between=" ", before="2026-01-02 10:11:12,345 INFO "):
    return "".join(before + between.join(form.format(*pair) for pair in row.items()) + "\n" for row in rows)


def trainer_state(rows):
    return json.dumps({"epoch": 10.0, "global_step": len(rows), "log_history": rows, "max_steps": 300}, indent=2)


def sparse(rows):
    return [entry for row in rows for entry in ({**row, "lr": ""}, {"step": row["step"], "lr": row["lr"]})]


def resumed(rows):
    return rows[:100] + changed(rows[100:130], "train_loss", lambda row: 9.0) + rows[100:]


BAR = "\rEpoch 1:  45%|████▌     | 9/20 [00:01<00:02,  5.00it/s, train_loss=7.77]\r"
FORMS = {
    "JSON lines": json_lines,
    "CSV": table,
    "key=value": pairs,
    "key: value": lambda rows: "Starting on port 80\n" + pairs(rows, "{}: {}", ", ") + "Done in 5 s\n",
    "printed dictionaries": lambda rows: "".join(f"{row}\n" for row in rows),
    "trainer_state.json": trainer_state,
    "trainer_state.json on one line": lambda rows: json.dumps(json.loads(trainer_state(rows))),
    "trainer_state.json, cut off": lambda rows: trainer_state(rows)[:-10],
    "a BOM and CRLF": lambda rows: "\ufeff" + table(rows).replace("\n", "\r\n"),
    "semicolons and decimal commas": lambda rows: table(rows, ";").replace(".", ","),
    "tabs, below a title": lambda rows: "Run 7\n\n" + table(rows, "\t"),
    "a repeated header": lambda rows: table(rows[:90]) + table([dict(reversed(row.items())) for row in rows[90:]]),
    "sparse columns": lambda rows: table(sparse(rows)),
    "a resumed run": lambda rows: json_lines(resumed(rows)),
    "cut-off JSON": lambda rows: json_lines(rows) + '{"step": 3',
    "a cut-off row": lambda rows: table(rows) + "30",
    "a cut-off number": lambda rows: pairs(rows) + pairs(run(0, 301)[-1:])[:-16],
    "a summary that looks back": lambda rows: pairs(rows) + "best: step=20 train_loss=0.1\n",
    "no last line end": lambda rows: table(rows)[:-1],
    "bars and colours": lambda rows: pairs(rows, "\x1b[32m{}\x1b[0m={}", before=BAR),
    "steps that restart in each epoch": lambda rows: pairs(changed(rows, "step", lambda r: (r["step"] - 1) % 30 + 1)),
}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    return name


def compare(*runs, form=json_lines):
    return samestep.compare(*(write(f"run-{index}.log", form(rows)) for index, rows in enumerate(runs)))


def brief(report):
    return [(finding.cause, finding.severity, finding.step, finding.subjects[0]) for finding in report.findings]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_like_a_clean_log(name):
    good, bad = run(0), run(1, bad_from=180)
    report, clean = compare(good, bad, form=FORMS[name]), compare(good, bad)
    assert brief(report) == [("run-diverges", "error", 180, "train_loss")]
    assert (report.steps_compared, report.findings) == (300, clean.findings)


def test_tensorboard_events_are_read_from_a_run_s_folder():
    from tensorboard.summary import Writer

    for name, rows in (("good", run(0)), ("bad", run(1, bad_from=180))):
        writer = Writer(f"{name}/logs")
        for row in rows:
            writer.add_scalar("train/loss", row["train_loss"], row["step"])
        writer.close()
    assert brief(samestep.compare("good", "bad")) == [("run-diverges", "error", 180, "train/loss")]


def test_a_folder_s_latest_checkpoint_is_read_and_two_runs_in_one_are_refused():
    for step in (90, 300):
        write(f"run/checkpoint-{step}/trainer_state.json", trainer_state(run(0)[:step]))
        write(f"two/version_{step}/metrics.csv", table(run(0)))
    assert samestep.compare("run").steps_compared == 300
    with pytest.raises(samestep.UsageError, match=re.escape("2 logs (version_90/metrics.csv, version_300")):
        samestep.compare("two")


@pytest.mark.parametrize("seed", range(20))
def test_reading_in_bulk_equals_reading_line_by_line(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    names = rng.choice(["loss_1", "loss_2", "top-1", "e2e", "recall@5", "layers.0.norm", "lr", "size"], 3, False)
    values = [1, -2.5e-7, 3e21, 0.25] + [float("nan"), "text"] * (seed % 2)
    rows = [{"step": i, **{str(n): values[rng.integers(len(values))] for n in names}} for i in range(400)]
    rows[200:] = [dict(reversed(row.items())) for row in rows[200:]] if seed % 3 else rows[200:]
    path = Path(write("log", [json_lines, pairs][seed % 4 // 2](rows)))
    fast = files.read_log(path)
    monkeypatch.setattr(bulk, "MIN_LINES", 10**9)
    np.testing.assert_equal(*({n: vars(c) for n, c in found.items()} for found in (fast, files.read_log(path))))


@pytest.mark.parametrize("seed", range(10))
def test_other_seeds_are_the_same_and_a_step_up_is_found_where_it_is(seed):
    assert (compare(run(seed), run(seed + 50)).verdict, compare(run(seed)).verdict) == ("same", "same")
    [finding] = compare(run(seed), run(seed + 100), run(seed + 50, bad_from=40 + 20 * seed)).findings
    assert finding.step == pytest.approx(40 + 20 * seed, abs=2)


def test_runs_with_other_steps_an_epoch_are_aligned_by_epoch_and_a_scaled_rate_is_a_warning():
    report = compare(run(0, 1200, 120), changed(run(1), "lr", lambda row: 4 * row["lr"]))
    assert "aligned by epoch (120 and 30 steps an epoch)" in report.summary
    assert (report.verdict, brief(report)) == ("same", [("rate-differs", "warning", 1, "lr")])


def test_samples_seen_align_runs_that_count_no_epochs():
    def counted(rows, batch):
        return [{"step": r["step"], "samples_seen": batch * r["step"], "loss": r["train_loss"]} for r in rows]

    report = compare(counted(run(0, 1200), 8), counted(run(1, bad_from=100), 32))
    assert "samples seen" in report.summary
    assert brief(report) == [("run-diverges", "error", 100, "loss")]


@pytest.mark.parametrize(
    "rate, text",
    [
        (lambda row: 8 * row["lr"], "lr is 8 times the good run's"),
        (lambda row: max(0, 1e-3 * (1.01 - 4 * row["step"] / 300)), "runs 4 times as fast"),
    ],
)
def test_a_rate_or_a_schedule_off_by_a_factor_is_an_error(rate, text):
    [finding] = compare(run(0), changed(run(1), "lr", rate)).errors
    assert (finding.cause, text in finding.message) == ("rate-differs", True)


def test_the_term_that_blows_up_first_its_tower_and_the_first_nan_are_found_in_one_log():
    def growth(row, factor):
        return factor ** max(0, row["step"] - 99) if row["step"] < 140 else float("nan")

    rows = changed(run(0, 150), "vq_loss", lambda row: 0.01 * row["train_loss"] * growth(row, 3))
    rows = changed(rows, "train_loss", lambda row: row["train_loss"] + row["vq_loss"])
    rows = changed(changed(rows, "norm_0", lambda row: 2.0), "norm_1", lambda row: 2 * growth(row, 2.5))
    report = compare(rows, form=pairs)
    assert brief(report) == [
        ("loss-explodes", "error", 100, "vq_loss"),
        ("gradient-outlier", "error", 100, "norm_1"),
        ("non-finite", "error", 140, "train_loss"),
    ]
    assert "samestep check YOUR_COMMAND" in report.findings[0].help
    assert "vq_loss (log scale)   * run-0.log (not finite at 140)" in as_text(report)


def test_watch_s_own_log_names_the_rank():
    def row(entry, rank):
        loss = "NaN" if (entry["step"], rank) == (77, 2) else entry["train_loss"]
        return {"step": entry["step"], "rank": rank, "loss": loss, "local_grad_norm": 1.0}

    rows = [row(entry, rank) for start in range(0, 300, 50) for rank in range(3) for entry in run(0)[start:][:50]]
    [finding] = compare(rows).findings
    assert (finding.cause, finding.step, finding.ranks) == ("non-finite", 77, (2,))


def test_a_spike_is_reported_unless_the_good_run_has_one_too():
    def spiked(seed, step):
        return changed(run(seed), "train_loss", lambda row: 30 if row["step"] == step else row["train_loss"])

    assert brief(compare(run(0), spiked(1, 200))) == [("loss-spike", "error", 200, "train_loss")]
    assert brief(compare(spiked(1, 200))) == [("loss-spike", "warning", 200, "train_loss")]
    assert brief(compare(spiked(0, 150), spiked(1, 200))) == []


def test_a_loss_scaler_s_infinite_norm_is_only_a_warning():
    rows = changed(run(0), "grad_norm", lambda row: float("inf") if row["step"] == 3 else 1.0)
    assert brief(compare(rows)) == [("non-finite", "warning", 3, "grad_norm")]


def nan_at(steps, name="train_loss", value=float("nan")):
    return changed(run(1), name, lambda row: value if row["step"] in steps else row.get(name, 1.0))


NOT_THE_SAME = {
    "NaN for most of the run": (nan_at(range(61, 299)), "different"),
    "NaN on one of two lines for each step": ([r for pair in zip(nan_at([51]), run(2)) for r in pair], "different"),
    "NaN in a loss whose name has a word that we ignore": (nan_at(range(99, 301), "size_loss"), "different"),
    "a rate that turns NaN": (nan_at(range(99, 301), "lr"), "different"),
    "NaN that was logged as 0": (nan_at(range(61, 301), value=0.0), "different"),
    "NaN that was saved as null": (nan_at(range(61, 301), value=None), "inconclusive"),
    "a run that had hardly begun": (run(1)[:8], "inconclusive"),
    "towers on lines of their own": (
        [
            {"step": row["step"], f"tower_{rank}/grad_norm": 1e6 if rank and row["step"] > 99 else 1.0}
            for row in run(1)
            for rank in (0, 1)
        ],
        "different",
    ),
}


@pytest.mark.parametrize("name", NOT_THE_SAME)
def test_trouble_in_disguise_is_never_the_same(name):
    rows, verdict = NOT_THE_SAME[name]
    assert compare(run(0), rows).verdict == verdict


def test_a_score_that_collapses_with_a_nan_is_no_second_cause():
    def scored(rows):
        return changed(rows, "acc", lambda row: 0.9 if row["train_loss"] < 9 else 0.1)

    assert brief(compare(scored(run(0)), scored(nan_at(range(99, 301))))) == [("non-finite", "error", 99, "train_loss")]


def test_settings_and_an_evaluation_s_empty_rows_are_no_nan():
    rows = nan_at([step for step in range(301) if step % 30], "val_loss")
    assert compare(rows, form=lambda rows: "max_loss=inf limit=inf\n" + pairs(rows)).verdict == "same"


def test_logs_that_share_no_metric_are_inconclusive():
    report = compare(run(0), [{"step": row["step"], "nll": 1.0} for row in run(1)])
    assert (report.exit_code, "run-0.log has lr, train_loss; run-1.log has nll" in report.reason) == (3, True)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "it is empty"),
        ("nothing to see\n", "no metric was found"),
        ("\x1f\x8b\0\0", "not UTF-8 text"),
        ("step;loss\n1;1,234\n2;2,345\n", "may be a decimal or a thousand"),
        ("step,loss,loss\n1,2,3\n", "two columns called 'loss'"),
        ("step,loss\n1,2\n2,0,5\n", "line 3 has 3 cells"),
        ("samples=1 train_loss=2\nsamples=2 train_loss=1\n", "cannot be lined up"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(text, message):
    with pytest.raises(samestep.UsageError, match=message):
        samestep.compare(write("good.log", json_lines(run(0))), write("bad.log", text))


def test_a_log_past_the_limit_is_refused_unread():
    with open("huge.log", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(samestep.UsageError, match="the limit is 512 MB"):
        samestep.compare("huge.log")


def test_names_stay_text_in_the_page():
    page = as_html(compare([{"step": row["step"], "<script>loss": row["train_loss"]} for row in run(0)]))
    assert ("<script>" in page, "&lt;script&gt;loss" in page, "<polyline" in page) == (False, True, True)


def test_the_command_writes_its_reports_and_never_over_a_log(cli):
    logs = write("good.log", pairs(run(0))), write("bad.log", pairs(run(1, bad_from=180)))
    done = cli("compare", "--json", "report.json", "--html", "report.html", *logs)
    assert (done.returncode, "+step 1---" in done.stdout) == (1, True)
    assert json.loads(Path("report.json").read_text())["findings"][0]["subjects"] == ["train_loss"]
    assert cli("compare", "--json", "bad.log", *logs).returncode == 2
    assert Path("bad.log").read_text().startswith("2026")


def statuses(report):
    return {rule.cause: rule.status for rule in report.rules}


def test_every_rule_says_how_it_ended():
    report = compare(run(0), run(1, bad_from=180))
    assert statuses(report) == {
        "rate-differs": "passed",
        "loss-explodes": "passed",
        "run-diverges": "failed",
        "gradient-outlier": "skipped",
        "gradient-explodes": "skipped",
        "loss-spike": "passed",
        "loss-erratic": "passed",
        "score-collapses": "skipped",
        "non-finite": "passed",
    }
    assert report.checked == ("lr",)
    assert report.not_checked[0] == "each tower's gradient norm, the gradient's norm, scores (not logged)"


def test_a_column_that_a_rule_gave_up_on_is_not_in_order():
    report = compare(changed(run(0, 6), "lr", lambda row: 0.0), run(1, 6))
    assert (report.verdict, report.checked) == ("same", ())
    assert {"lr (too few values)", "train_loss (too few values to look for spikes)"} <= set(report.not_checked)


def test_a_second_rate_that_differs_is_not_in_order():
    good = changed(run(0), "head_lr", lambda row: row["lr"])
    bad = changed(changed(run(1), "lr", lambda row: 8 * row["lr"]), "head_lr", lambda row: row["lr"])
    assert compare(good, bad).checked == ("train_loss",)


def test_a_wide_log_keeps_the_report_short():
    report = compare([{**row, **{f"acc of class {n}": 0.5 for n in range(200)}} for row in run(0, 40)])
    assert max(map(len, [*report.not_checked, *(rule.reason for rule in report.rules)])) < 200


def test_a_new_rule_is_one_file_and_needs_a_page(monkeypatch, workspace):
    def add_rule(module, cause):
        source = (
            "from samestep import causes\nfrom samestep.logs.rule import LogRule\n"
            f"RULE = LogRule(causes.named({cause!r}), 'the order', lambda logs: [], priority=0)\n"
        )
        write(f"{module}/{module}.py", source)
        monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(workspace / module)])

    add_rule("silent", "data-duplicated")
    assert statuses(compare(run(0)))["data-duplicated"] == "skipped"
    add_rule("pageless", "no-such-cause")
    with pytest.raises(samestep.UsageError, match="no cause called 'no-such-cause'"):
        compare(run(0))
