"""`watch` keeps the step of a fault, and `replay` explains it."""

import json
import os
import runpy
import shutil
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import forking
import pytest
from ranks import run_ranks
from scripts import AVERAGE, script

import samestep
from samestep.recording import snapshot_folder
from samestep.render.html import as_html
from samestep.render.json import from_json

DATA = Path(__file__).parent / "data"
START = 'dist.is_initialized() or dist.init_process_group("gloo")\nstep = 0'
# Unshuffled, sample 667 is row 5 of rank 1's batch in step 42, which is between two checks.
LATE = {
    "start": START,
    "data": "X = torch.randn(960, 10)\nY = X[:, :4].argmax(1)\nX[667, 0] = -200\ndataset = TensorDataset(X, Y)",
    "loader": "sampler = DistributedSampler(dataset, shuffle=False)\nloader = DataLoader(dataset, 8, sampler=sampler)",
    "net": "net = nn.Sequential(nn.Linear(10, 16), nn.Dropout(0.2), nn.Tanh(), nn.Linear(16, 4))",
    "optimizer": "optimizer = torch.optim.Adam(net.parameters(), lr=0.01)",
    "batches": "for x, y in loader:\n        step += 1",
    "loss": "loss = F.cross_entropy(model(x) * (x[:, :1] + 100).log(), y)  # here",
}
SOUND_LOSS = "loss = F.cross_entropy(model(x), y)"
GLITCH = "os.path.exists('glitch') and step == 42 and rank == 1"


def watched_rank(folder, state, options):
    from samestep.watching import start
    from samestep.watching.settings import Settings

    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = state
    start._arm(Settings(log=f"{folder}/log", report=f"{folder}/report.json", every=64, command=["train.py"], **options))
    runpy.run_path("train.py", run_name="__main__")


def watch(options=None, num_ranks=2, **parts):
    Path("train.py").write_text(script(**{**LATE, **parts}))
    Path("glitch").touch()
    run_ranks(num_ranks, watched_rank, os.getcwd(), os.environ["XDG_STATE_HOME"], options or {})
    Path("glitch").unlink()
    return from_json(Path("report.json").read_text())


@pytest.fixture
def replay(monkeypatch):
    forking.enable(monkeypatch.setattr)
    return lambda folder, **options: samestep.replay(folder, device="cpu", timeout=200, **options)


def test_a_late_nan_is_traced_to_its_op_line_and_sample(replay):
    watched = watch(after="open('trained', 'w')")
    Path("trained").unlink()
    assert [(finding.cause, finding.step) for finding in watched.findings] == [("non-finite", 42)]
    assert f"samestep replay {watched.folder}" in watched.findings[0].help
    paths = [Path(watched.folder), *Path(watched.folder).rglob("*")]
    assert (len(paths), {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in paths}) == (9, {0})

    report = replay(watched.folder)
    (finding,) = report.errors
    assert (finding.cause, finding.step, finding.ranks, finding.subjects) == ("non-finite", 42, (1,), ("log",))
    assert finding.locations[0].text.endswith("# here")
    assert "the samples: dataset index 667, in row 5 of rank 1's batch" in finding.notes
    assert (report.figures["repeats"], "`train.py`" in report.summary) == ("on-one-device", True)
    assert [op["op"] for op in report.figures["path"]] == ["log", "mul", "_log_softmax", "nll_loss_forward"]
    assert "From the first bad op to the loss" in as_html(report)


def test_a_label_that_is_nan_is_named_though_the_loss_reduces_over_it(replay):
    data = LATE["data"].replace("X[667, 0] = -200", "Y = Y.float()\nY[667] = float('nan')")
    (finding,) = replay(watch(data=data, loss="loss = nn.MSELoss()(model(x)[:, 0], y)").folder).errors
    assert finding.subjects == ("mse_loss",)
    assert "the samples: dataset index 667, in row 5 of rank 1's batch" in finding.notes


REPEATS = {
    "an empty shard": (
        dict(
            data=f"{LATE['data']}\nY[657:672:2] = -100",
            loss="each = F.cross_entropy(model(x), y.abs() % 4, reduction='none')\n"
            "loss = (each * (y >= 0)).sum() / (y >= 0).sum()  # here",
        ),
        ("only-on-several", "div", 42),
    ),
    "a loss whose gradient is finite, so that no other rank keeps the step": (
        dict(data=f"{LATE['data']}\nY[657:672:2] = -100", loss=f"{SOUND_LOSS}  # here"),
        ("yes", "nll_loss_forward", 42),
    ),
    "the backward pass": (
        dict(loss="loss = F.cross_entropy(model(x) + (net[3].bias[0] * 0 + x[:, :1] + 200).sqrt(), y)  # here"),
        ("on-one-device", "div", 42),
    ),
    "a float16 overflow under a loss scaler": (
        dict(
            before='scaler = torch.amp.GradScaler("cpu", init_scale=4)',
            loss="""
                with torch.autocast("cpu", torch.float16):
                    logits = model(x)
                    logits = logits * x[:, :1].half().pow(3)  # here
                loss = F.cross_entropy(logits.float(), y)
            """,
            backward="optimizer.zero_grad()\nscaler.scale(loss).backward()",
            step="scaler.step(optimizer)\nscaler.update()\ntime.sleep(0.02)",
        ),
        ("on-one-device", "pow", 42),
    ),
    "accumulation, and workers that read ahead": (
        dict(
            loader=LATE["loader"].replace(
                "sampler=sampler", "sampler=sampler, num_workers=1, multiprocessing_context='fork'"
            ),
            backward="loss.backward()",
            step="if step % 4 == 0:\n    optimizer.step()\n    optimizer.zero_grad()",
        ),
        ("on-one-device", "log", 11),
    ),
    "a pass over the data first, and one buffer for each pass's input": (
        dict(
            before="held = sum(x for x, y in loader)",
            loss=LATE["loss"].replace("model(x) * (x[:, :1]", "model(held.copy_(x)) * (held[:, :1]"),
            backward="loss.backward()",
            step="if step % 4 == 0:\n    optimizer.step()\n    optimizer.zero_grad()",
        ),
        ("on-one-device", "log", 11),
    ),
    "no loader and no wrapper": (
        dict(
            loader="",
            epoch="",
            wrap="model = net",
            batches="for step in range(1, 61):\n        x, y = (t[16 * step - 16 :][rank:16:world] for t in (X, Y))",
            reduce=AVERAGE,
        ),
        ("on-one-device", "log", 42),
    ),
    "a temperature that is annealed to zero": (
        dict(loss="heat = max(0.0, (42 - step) / 42)\nloss = F.cross_entropy(model(x) / heat, y)  # here"),
        ("on-one-device", "div", 42),
    ),
    "a buffer that the next step reads": (
        dict(
            wrap="net.register_buffer('level', torch.ones(()))\nmodel = DDP(net, broadcast_buffers=False)",
            loss=f"{SOUND_LOSS} * net.level.clone()\nnet.level.copy_(torch.tensor(41.5 - step).sqrt().tanh())  # here",
        ),
        ("on-one-device", "sqrt", 42),
    ),
}


@pytest.mark.parametrize("name", REPEATS)
def test_a_fault_that_repeats(name, replay):
    parts, expected = REPEATS[name]
    report = replay(watch(**parts).folder)
    (finding,) = report.errors
    assert (report.figures["repeats"], finding.subjects[0], finding.step) == expected, finding
    assert finding.locations[0].text.endswith("# here")


def test_a_glitch_points_at_the_hardware_only_if_all_else_was_the_same(replay):
    folder = Path(watch(loss=f"{SOUND_LOSS} / (not ({GLITCH}))").folder)
    report = replay(folder)
    assert (report.exit_code, report.figures["repeats"]) == (0, "no")
    assert "`samestep doctor`" in report.findings[0].help

    for manifest in folder.glob("*/manifest.json"):
        manifest.write_text(manifest.read_text().replace('"cpu"', '"NVIDIA H100"'))
    report = replay(folder, trust=True)
    assert (report.verdict, "the run was on NVIDIA H100" in report.reason) == ("inconclusive", True)


def test_a_step_that_depends_on_more_than_the_snapshot_holds_blames_no_hardware(replay):
    loss = f"history.append(0)\n{SOUND_LOSS} * len(history) / (rank == 0 or len(history) != 42)"
    report = replay(watch(before="history = []", loss=loss).folder)
    assert (report.verdict, "something that a snapshot does not hold" in report.reason) == ("inconclusive", True)


def test_a_glitch_under_a_loss_scaler_points_at_the_hardware_too(replay):
    parts = {**REPEATS["a float16 overflow under a loss scaler"][0], "loss": f"{SOUND_LOSS} / (not ({GLITCH}))"}
    assert replay(watch(**parts).folder).figures["repeats"] == "no"


def test_a_mended_script_is_not_taken_for_a_bad_machine(replay):
    folder = watch().folder
    Path("train.py").write_text(Path("train.py").read_text().replace("+ 100", "+ 300"))
    (finding,) = replay(folder).findings
    assert (finding.severity, finding.help, "train.py has changed" in finding.notes[0]) == ("note", "", True)


DRIFTS = {
    "only-on-several": dict(
        wrap='net.register_buffer("centre", torch.zeros(10))\nmodel = DDP(net)',
        reduce="net.centre.lerp_(x.mean(0), 0.1)",
    ),
    "no": dict(reduce=f"if {GLITCH.replace('42', '5')}:\n    net[0].bias.data[0] += 1"),
}


@pytest.mark.parametrize("repeats", DRIFTS)
def test_after_a_drift_all_ranks_keep_one_later_step(repeats, replay):
    slow_until_kept = "time.sleep(0.1 * ('samestep-snapshot' not in str(os.listdir())))"
    watched = watch(loss=SOUND_LOSS, step=f"optimizer.step()\n{slow_until_kept}", **DRIFTS[repeats])
    report = replay(watched.folder)
    assert (report.figures["repeats"], report.findings[0].cause) == (repeats, "state-not-synced")
    assert report.findings[0].step > watched.findings[0].step


@pytest.mark.parametrize("size, said", [(0, ""), (1e-6, "the limit is 1e-06 GB")])
def test_snapshots_have_a_switch_and_a_limit(size, said):
    report = watch({"snapshot_gb": size})
    assert (report.folder, list(Path().glob("*samestep*")), report.errors[0].step) == ("", [], 42)
    assert said in "".join(report.not_checked)


def test_nothing_is_written_where_the_disk_is_short():
    report = watch(
        before="import shutil\nreal = shutil.disk_usage\nshutil.disk_usage = lambda p: real(p)._replace(free=9)"
    )
    assert (list(Path().glob("*samestep*")), "GB are free" in "".join(report.not_checked)) == ([], True)


def test_a_kill_during_the_write_leaves_no_half_snapshot():
    part = snapshot_folder.read(DATA / "snapshot-1")[0]
    if not (child := os.fork()):
        snapshot_folder.write(Path("snapshot").absolute(), part, {"step.pt": lambda path: os._exit(9)})
    os.waitpid(child, 0)
    assert not Path("snapshot").exists()


@pytest.fixture
def sample():
    shutil.copytree(DATA / "snapshot-1", "snapshot")
    shutil.move("snapshot/train.py.txt", "train.py")
    return Path("snapshot")


def test_a_snapshot_of_format_1_from_another_machine_is_replayed_only_when_trusted(sample, replay):
    with pytest.raises(samestep.UsageError, match=r"would run `train\.py`.*--trust"):
        replay(sample)
    (finding,) = replay(sample, trust=True).errors
    assert (finding.step, finding.subjects, "index 667" in finding.notes[1]) == (42, ("log",), True)


def test_a_changed_command_is_a_strangers():
    part = snapshot_folder.read(DATA / "snapshot-1")[0]
    snapshot_folder.write(Path("own").absolute(), part, dict.fromkeys(part.files, Path.touch))
    (own,) = snapshot_folder.read(Path("own"))
    assert snapshot_folder.is_own(Path("own"), own)
    assert not snapshot_folder.is_own(Path("own"), replace(own, command=["rm"]))


DAMAGE = {
    "missing, cut off or changed": lambda folder: os.truncate(folder / "rank-1/state.pt", 100),
    "cut off, or is not a snapshot's": lambda folder: os.truncate(folder / "rank-0/manifest.json", 100),
    "needs a newer samestep": lambda folder: (folder / "rank-0/manifest.json").write_text('{"samestep_snapshot": 2}'),
    "is not a snapshot's": lambda folder: (path := folder / "rank-0/manifest.json").write_text(
        path.read_text().replace('"world_size": 2', '"world_size": 0')
    ),
    "is no snapshot": lambda folder: [shutil.rmtree(part) for part in folder.iterdir()],
    "No such file": shutil.rmtree,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_gets_a_clear_error(message, sample):
    DAMAGE[message](sample)
    with pytest.raises(samestep.UsageError, match=message):
        samestep.replay(sample, trust=True)


LIBRARY_SCRIPT = """
import torch
from torch import nn

torch.manual_seed(0)
X = torch.randn(9000, 4)
rows = [{"x": x, "labels": x.sum()} for x in X]

def loss_of(layer, x, labels):
    return (layer(x)[:, 0] * (x[:, 0] + 100).log() - labels).square().mean()  # here

"""
LIBRARIES = {
    "Trainer": """
from transformers import Trainer, TrainingArguments

class Net(nn.Linear):
    def forward(self, x, labels):
        return {"loss": loss_of(super().forward, x, labels)}

X[torch.randperm(9000, generator=torch.Generator().manual_seed(42))[8805], 0] = -200
arguments = TrainingArguments(
    "out", use_cpu=True, num_train_epochs=1, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    save_strategy="no", report_to=[], disable_tqdm=True, ddp_backend="gloo",
)
Trainer(Net(4, 1), arguments, train_dataset=rows).train()
""",
    "Lightning": """
import lightning as L

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1)
    def training_step(self, batch, index):
        return loss_of(self.layer, **batch)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.001)

X[torch.randperm(9000, generator=torch.Generator().manual_seed(0))[8805], 0] = -200
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
L.Trainer(accelerator="cpu", devices=2, max_epochs=1, **options).fit(Net(), torch.utils.data.DataLoader(rows, 4))
""",
}
TORCHRUN = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def watch_and_replay(cli, *command):
    watched = cli("watch", "--on-fault", "stop", "--json", "watch.json", *command)
    folder = json.loads(Path("watch.json").read_text())["folder"]
    assert (watched.returncode != 0, bool(folder)) == (True, True), watched.stderr
    done = cli("replay", "--json", "replay.json", folder)
    assert done.returncode == 1, done.stdout + done.stderr
    return from_json(Path("replay.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_nan_after_a_thousand_steps_under_a_library(library, cli):
    Path("train.py").write_text(LIBRARY_SCRIPT + LIBRARIES[library])
    launcher = [*TORCHRUN, "--nproc-per-node=2"] if library == "Trainer" else ["python"]
    report = watch_and_replay(cli, *launcher, "train.py")
    (finding,) = report.errors
    assert (finding.step, finding.subjects[0], report.figures["repeats"]) == (1101, "log", "on-one-device"), finding
    assert finding.locations[0].text.endswith("# here")
    assert finding.notes[1].startswith("the samples: dataset index ")


@pytest.mark.slow
@pytest.mark.versions
def test_the_tutorial_s_vq_vae_from_the_alarm_to_the_fix(cli):
    shutil.copy(Path(__file__).parent.parent / "examples" / "late_nan.py", "train.py")
    command = [*TORCHRUN, "--nproc-per-node=2", "train.py"]
    (finding,) = watch_and_replay(cli, *command).errors
    assert (finding.step > 1000, finding.subjects[0]) == (True, "div")
    assert finding.locations[0].text.strip().startswith("self.codebook.copy_")
    assert finding.notes[1].startswith("no single sample stands out")
    Path("train.py").write_text(Path("train.py").read_text().replace("[:, None])", "[:, None].clamp(min=1e-5))"))
    assert subprocess.run([sys.executable, "-m", "samestep", "watch", "--on-fault", "stop", *command]).returncode == 0
