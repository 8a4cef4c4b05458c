"""The same checks on a real GPU. Ranks share it over NCCL where there is only one."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gpu_scripts
import pytest
import torch
from scripts import OWN_SEED, script
from split_scripts import LAYOUTS, split_script_for_gpus, zero
from test_examples import EXAMPLES
from test_launchers import DATA_PARALLEL, LIGHTNING, SPAWNED, TRAINER
from test_replay import LATE
from test_sound_scripts import CUDA, ON_CUDA, SOUND
from test_watch import LOOPBACK

import samestep
from samestep.render.terminal import as_text

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

RUN_ON_TWO = ["python", "-m", "torch.distributed.run", *LOOPBACK, "--nproc-per-node=2"]
SHARED_NCCL = (
    "os.environ.update(NCCL_HOSTID=os.environ['RANK'], NCCL_SOCKET_IFNAME='lo')\ndist.init_process_group('nccl')"
)
ATTENTION = """
    net = nn.Sequential(
        nn.Unflatten(1, (5, 2)), nn.Linear(2, 16), nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        nn.Flatten(), nn.Linear(80, 4),
    )
"""
LOSS = ON_CUDA + "loss = F.cross_entropy(model(x), y)"
CASES = {
    "mixed precision": (script(**SOUND["CUDA, with SyncBatchNorm, autocast, a scaler and compile"]), None),
    "dropout in attention": (script(**CUDA, net=ATTENTION, before=OWN_SEED, loss=LOSS), None),
    "FSDP2": (script(**{**CUDA, **SOUND["FSDP2"]}, loss=LOSS), None),
    "BatchNorm": (
        script(**CUDA, net="net = nn.Sequential(nn.Linear(10, 4), nn.BatchNorm1d(4))", loss=LOSS),
        "batch-statistics",
    ),
    "NaN": (script(**CUDA, loss=ON_CUDA + "loss = (model(x) * 0).square().sum().sqrt()"), "non-finite"),
    "statistic": (script(**CUDA, loss=ON_CUDA + "loss = F.cross_entropy(model(x - x.mean(0)), y)"), "batch-statistics"),
    "hang": (script(**CUDA, loss=LOSS, epoch_end="if rank:\n    dist.barrier()"), "collective-mismatch"),
    "Trainer": (TRAINER, "loss-weighting"),
    **{name: ((EXAMPLES / f"{name}.py").read_text(), None) for name in ("dcgan", "wavenet")},
}


def on_gpu(text, command="train.py", **options):
    for module in ("lightning", "transformers"):
        if module in text and not find_spec(module):
            pytest.skip(f"no {module}")
    Path("train.py").write_text(text)
    report = samestep.check(command, **{"device": "cuda", "steps": 4, "timeout": 150, **options})
    print(as_text(report))  # shown if the test fails, since the reader of a bug report cannot run it again
    assert report.verdict != "inconclusive", report.reason + report.script_output
    assert "cuda" in report.machines[0]["device"]
    return [finding.cause for finding in report.errors]


@pytest.mark.parametrize("name", CASES)
def test_scripts(name):
    text, cause = CASES[name]
    assert on_gpu(text, steps=12) == ([cause] if cause else [])


@pytest.mark.parametrize("name", gpu_scripts.CASES)
def test_what_differs_from_the_cpu(name):
    text, command, cause = gpu_scripts.CASES[name]
    assert on_gpu(text, command) == ([cause] if cause else [])


@pytest.mark.parametrize("faulty", [False, True], ids=["correct", "faulty"])
@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout is not zero])
def test_split_models(layout, faulty):
    split = split_script_for_gpus(layout, LAYOUTS[layout][0] if faulty else None)
    assert on_gpu(split.text, n=split.num_ranks) == ([split.cause] if faulty else [])


def test_more_ranks_than_gpus():
    text = gpu_scripts.CASES["a rank that names its own GPU"][0]
    assert on_gpu(text, n=torch.cuda.device_count() + 1) == []


def test_a_rank_that_ends_early():
    leaves = "if rank == 1:\n    dist.destroy_process_group()\n    sys.exit()"
    assert on_gpu(script(**CUDA, loss=LOSS, epoch_end=leaves), steps=12) == ["collective-mismatch"]


def test_a_check_that_runs_out_of_memory_is_repeated_on_virtual_gpus():
    fills = "if torch.cuda.get_device_name() != 'samestep virtual GPU':\n    torch.empty(1 << 40, device='cuda')"
    Path("train.py").write_text(script(**CUDA, before=fills, loss=LOSS))
    report = samestep.check("train.py", steps=2)
    assert (report.verdict, report.machines[0]["device"]) == ("same", "cpu"), report.reason


@pytest.mark.parametrize(
    "text", [SPAWNED, LIGHTNING, DATA_PARALLEL.format("Dropout()")], ids=["spawn", "Lightning", "DataParallel"]
)
def test_scripts_that_start_their_own_workers(text):
    assert on_gpu(text, "python train.py") == []


def test_fixed_towers_give_the_same_bits_over_nccl():
    Path("train.py").write_text(
        "import os, runpy\n"
        "os.environ.update(NCCL_HOSTID=os.environ['RANK'], LOCAL_RANK='0', "
        "NCCL_SOCKET_IFNAME='lo', NCCL_IB_DISABLE='1')\n"
        f"runpy.run_path({str(EXAMPLES / 'wavenet.py')!r})"
    )
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    outputs = [
        subprocess.run([*launch, f"--nproc-per-node={n}", "train.py"], capture_output=True, text=True) for n in (1, 3)
    ]
    losses = {tuple(line for line in done.stdout.splitlines() if line.startswith("epoch")) for done in outputs}
    assert [len(lines) for lines in losses] == [3], outputs[-1].stderr


def test_the_kernel_agrees_with_the_cpu_path():
    import kernel_cases

    kernel_cases.main("cuda")


def test_the_doctor_finds_this_machine_sound(cli):
    done = cli("doctor", "--framework", "torch")
    assert done.returncode == 0
    assert "over nccl" in done.stdout


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("pass", "samestep: same"),
        ("net[2].weight.data.view(torch.int32)[1, 3] ^= 1", "error[state-not-synced]: 2.weight"),
        ("X[:] = float('nan')", "error[non-finite]"),
    ],
    ids=["sound", "flipped bit", "NaN"],
)
def test_watch_over_nccl_never_makes_the_host_wait(cli, fault, verdict):
    Path("train.py").write_text(
        script(
            start=SHARED_NCCL,
            wrap="model = DDP(net.cuda())",
            loss="torch.cuda.set_sync_debug_mode(0)\nx, y = x.cuda(), y.cuda()\ntorch.cuda._sleep(10**7)\n"
            "torch.cuda.set_sync_debug_mode(2 * (epoch > 0))\nloss = F.cross_entropy(model(x), y)",
            epoch_end=f"torch.cuda.set_sync_debug_mode(0)\nif rank == 1 and epoch == 1:\n    {fault}",
        )
    )
    # To keep a step before its update, the host has to wait.
    done = cli("watch", "--no-snapshot", *RUN_ON_TWO, "train.py")
    assert verdict in done.stderr and "no longer watching" not in done.stderr, done.stderr


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_nan_over_nccl_is_replayed_with_a_gpu_and_without(cli, device):
    parts = {**LATE, "start": f"{SHARED_NCCL}\nstep = 0", "wrap": "model = DDP(net.cuda())"}
    Path("train.py").write_text(script(**{**parts, "loss": "x, y = x.cuda(), y.cuda()\n" + LATE["loss"]}))
    done = cli("watch", *RUN_ON_TWO, "train.py")
    assert "step 42 was kept" in done.stderr, done.stderr
    (finding,) = samestep.replay(next(Path().glob("samestep-snapshot-*")), device=device).errors
    assert (finding.step, finding.subjects, finding.locations[0].text.endswith("# here")) == (42, ("log",), True)
