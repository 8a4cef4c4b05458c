"""`compare` on console output, on exports, on one log alone and on a few pasted lines."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import samestep
from samestep.logs.reading import bulk, files

TABLE = "+-------+------+------+\n| Class | IoU  | Acc  |\n+-------+------+------+\n|  sky  | 61.2 | 90.1 |\n"
SETTINGS = "norm_cfg = dict(kind='batch', trainable=True)\n    mean=[120.5, 115.25, 100.75],\nfill: nan\nepochs: 20\n"
# The first line of an epoch, a training line and an evaluation's line.
CONSOLES = {
    "mmengine": (
        "",
        "12/22 19:15:44 - mmengine - INFO - Epoch(train)  [{e}][{i:4}/{n}]  lr: 1.0e-02  eta: 0:01:02  loss: {loss}\n",
        TABLE + "12/22 19:15:44 - mmengine - INFO - Epoch(val) [{e}][{i}/7]  loss: {loss}\n",
    ),
    "timm": (
        "",
        "Train: {e} [{i:4}/{n} ( 40%)]  Loss: {loss} (3.1)  Time: 0.2s, 640.1/s  LR: 1.000e-02\n",
        "Test: [{i:4}/7]  Time: 0.1 (0.2)  Loss: {loss} (3.1)\n",
    ),
    "torchvision": (
        "",
        "Epoch: [{e}]  [{i:4}/{n}]  eta: 0:01:02  lr: 0.01  img/s: 80.5  loss: {loss} (3.1)\n",
        "Test:  [{i}/7]  eta: 0:00:01  loss: {loss} (3.1)\n",
    ),
    "Swin": ("", "[2026-01-02 10:11:12 swin] (main.py 222): INFO Train: [{e}/20][{i}/{n}]\tloss {loss} (3.1)\n", ""),
    "Lightning": (
        "",
        "\rEpoch {e}:  45%|####  | {i}/{n} [00:03<00:01, 80.1it/s, v_num=3, loss={loss}]",
        "\rValidation DataLoader 0:  45%|####  | {i}/7 [00:03<00:01, 80.1it/s]",
    ),
    "Keras": (
        "Epoch {e}/20\n",
        "\r{i}/{n} [=====>....] - ETA: 3s - loss: {loss}",
        "\r{i}/7 [=====>....] - ETA: 3s - loss: {loss}\n",
    ),
    "no epoch at all": ("", "step {i}/{n} - loss: {loss}\n", ""),
}


def loss_at(time, rng, bad_from=99):
    return (0.6 + 4 / (1 + time)) * rng.normal(1, 0.01) * (2 if time > bad_from else 1)


def console(kind, batches, bad_from=99):
    title, training, evaluation = CONSOLES[kind]
    rng = np.random.default_rng(batches)
    text = SETTINGS
    for epoch in range(1, 21):
        text += title.format(e=epoch)
        for batch in range(50, batches + 1, 50):
            loss = loss_at(epoch - 1 + batch / batches, rng, bad_from)
            text += training.format(e=epoch, i=batch, n=batches, loss=f"{loss:.4f}")
        text += "".join(evaluation.format(e=epoch, i=batch, loss=f"{9 + batch}.5") for batch in range(1, 8))
    return text + "\n"


def compare(*texts, **options):
    paths = [Path(f"run-{index}.log") for index in range(len(texts))]
    for path, text in zip(paths, texts):
        path.write_text(text)
    return samestep.compare(*paths, **options)


def brief(report):
    return [(finding.cause, finding.severity, finding.step, finding.subjects[0].lower()) for finding in report.findings]


@pytest.mark.parametrize("kind", CONSOLES)
def test_consoles_at_two_world_sizes_are_aligned_by_epoch(kind):
    healthy = compare(console(kind, 2000), console(kind, 500))
    assert (healthy.verdict, healthy.findings, healthy.steps_compared) == ("same", (), 200)
    assert "aligned by epoch (2000 and 500 steps an epoch)" in healthy.summary
    step = 8 * 500 + 50 if kind == "no epoch at all" else 9
    assert brief(compare(console(kind, 2000), console(kind, 500, 8))) == [("run-diverges", "error", step, "loss")]


@pytest.mark.parametrize("kind", CONSOLES)
def test_a_console_reads_alike_in_bulk_and_line_by_line(kind, monkeypatch):
    Path("log").write_text(console(kind, 500))
    fast = files.read_log(Path("log"))
    monkeypatch.setattr(bulk, "MIN_LINES", 10**9)
    slow = files.read_log(Path("log"))
    np.testing.assert_equal(*({name: vars(column) for name, column in found.items()} for found in (fast, slow)))


@pytest.mark.parametrize("after_bar", ["\r   \r", ""])
def test_the_trainer_s_console_is_read_by_epoch(after_bar):
    def line(step):
        record = {"loss": f"{2 + 4 / step:.4g}", "grad_norm": "0.8772", "epoch": f"{step / 26:.4g}"}
        return f"\r 45%|###   | {step}/78 [00:01<00:03, 19.45it/s]{after_bar}{record}\n"

    report = compare("".join(map(line, range(3, 79, 3))))
    assert (report.verdict, report.steps_compared, report.figures["aligned_by"]) == ("same", 26, "epoch")


def test_a_gap_that_opens_slowly_is_dated_from_its_start():
    def log(seed, slope):
        rng = np.random.default_rng(seed)
        losses = (loss_at(step / 10, rng) * (1 + slope * max(0, step - 80)) for step in range(1, 201))
        return "".join(f"step={step} loss={loss}\n" for step, loss in enumerate(losses, 1))

    assert compare(log(0, 0), log(1, 0.006)).errors[0].step == pytest.approx(81, abs=6)


def test_an_evaluation_s_own_batch_count_is_no_resume():
    rows = [{"mode": "train", "iter": step, "loss": 9 / step} for step in range(1, 61)]
    rows[30:30] = [{"mode": "val", "iter": 5, "loss": 40.0}]
    report = compare("".join(json.dumps(row) + "\n" for row in rows))
    assert (report.findings, report.altered, report.steps_compared) == ((), (), 60)


def test_the_samples_per_step_align_logs_that_count_only_steps(cli):
    def log(batch, bad_from=99):
        rng = np.random.default_rng(batch)
        steps = range(1, 6400 // batch + 1)
        return "".join(f"step={step} loss={loss_at(step * batch / 320, rng, bad_from)}\n" for step in steps)

    assert compare(log(8), log(32), samples_per_step=[8, 32]).verdict == "same"
    assert brief(compare(log(8), log(32, 8), samples_per_step=[8, 32])) == [("run-diverges", "error", 81, "loss")]
    assert "samples seen" in cli("compare", "--samples-per-step", "8,32", "run-0.log", "run-1.log").stdout
    with pytest.raises(samestep.UsageError, match="one positive number for each run"):
        compare(log(8), log(32), samples_per_step=[8])


def export(*runs):
    rng = np.random.default_rng(len(runs))
    header = ["Step", *(f"{run} - train/loss{end}" for run in runs for end in ("", "__MIN", "__MAX"))]
    rows = [
        [step, *(cell for run in runs for cell in [loss_at(step / 100, rng, 5 if run == "4-gpu" else 99)] * 3)]
        for step in range(50, 1501, 50)
    ]
    return "".join(",".join(f'"{cell}"' for cell in row) + "\n" for row in [header, *rows])


@pytest.mark.parametrize("files", [[["lr=1"], ["4-gpu"]], [["one", "4-gpu"]], [["4-gpu", "one"]]])
def test_the_runs_of_an_export_are_compared_in_whichever_order(files):
    report = compare(*(export(*runs) for runs in files))
    assert brief(report) == [("run-diverges", "error", 550, "train/loss")]
    assert report.summary.startswith("compared 4-gpu in ")


def alone(name, value, seed=0):
    """One log, whose column `name` has a value for each step and a standard normal draw."""
    rng = np.random.default_rng(seed)
    rows = ({"step": step, "loss": loss_at(step, rng), name: value(step, rng.normal())} for step in range(100))
    return "".join(json.dumps(row) + "\n" for row in rows)


ALONE = {
    "accuracy at chance": ("test_acc1", lambda s, n: 70 + n if s < 35 else 0.1, ("score-collapses", "error", 35)),
    "two classes at chance": ("val_acc", lambda s, n: 93 + n if s < 35 else 50, ("score-collapses", "error", 35)),
    "a collapse that passes": ("val_acc", lambda s, n: 1 if 35 <= s < 45 else 70, ("score-collapses", "warning", 35)),
    "a discriminator": ("d_acc", lambda s, n: 95 if s < 35 else 50, ("score-collapses", "warning", 35)),
    "a lucky first score": ("val_acc", lambda s, n: 50 if s == 0 else 10 + s / 10, None),
    "overfitting": ("val_acc", lambda s, n: 80 - abs(s - 50) / 5 + n, None),
    "an erratic loss": (
        "val_loss",
        lambda s, n: 1 + abs(n) * (1 if s >= 50 else 0.01),
        ("loss-erratic", "warning", 50),
    ),
    "a noisy loss": ("val_loss", lambda s, n: 1 + abs(n), None),
    "a norm's peak": ("grad_norm", lambda s, n: 4800 if s == 60 else 1, ("gradient-explodes", "warning", 60)),
    "a norm that stays up": ("grad_norm", lambda s, n: 4800 if s >= 60 else 1, ("gradient-explodes", "error", 60)),
    "a norm that warms up": ("grad_norm", lambda s, n: 0.01 + s / 10, None),
    "a term with a small weight": ("center_loss", lambda s, n: 0.5 + s, None),
}


@pytest.mark.parametrize("case", ALONE)
def test_one_log_alone(case):
    name, value, expected = ALONE[case]
    found = [entry for entry in brief(compare(alone(name, value))) if entry[0] != "loss-spike"]
    assert found == ([(*expected[:2], pytest.approx(expected[2], abs=6), name)] if expected else [])


@pytest.mark.parametrize("case", [case for case in ALONE if ALONE[case][2]])
def test_what_the_good_run_does_too_is_no_finding(case):
    assert compare(alone(*ALONE[case][:2]), alone(*ALONE[case][:2], seed=1)).errors == ()


@pytest.mark.parametrize(
    "text, expected",
    [
        ("lr=1e-05, grad_norm=4.1e7, vq_loss=3.0e+25, grad_norm_1=2.9e13", [("gradient-outlier", "error", 1)]),
        ("grad_norm=4.1, grad_norm_1=290\n", []),
        ("single grad.sum(): -612.5\nerror: 0.004\nmulti grad.sum(): nan", [("non-finite", "error", 2)]),
        ("step 812 | loss nan | lr 0.01\n", [("non-finite", "error", 812)]),
        ("step 812 | loss inf | lr 0.01\n", [("non-finite", "error", 812)]),
        ("step 812 | loss 2.5 | grad_norm inf\n", [("non-finite", "warning", 812)]),
    ],
)
def test_a_few_pasted_lines(text, expected):
    report = compare(text)
    assert [entry[:3] for entry in brief(report)] == expected
    assert report.verdict != "same"


def test_a_dash_reads_standard_input():
    command = [sys.executable, "-m", "samestep", "compare", "-"]
    done = subprocess.run(command, input="\ufeffEpoch 3: loss=nan\r\n".encode(), capture_output=True)
    assert (done.returncode, b"loss turns NaN at epoch 3" in done.stdout) == (1, True)
