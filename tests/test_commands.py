"""Every command from end to end, with whichever framework is installed. `make test-versions` runs these."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from scripts import script
from tensorflow_scripts import fit, loop

pytestmark = [pytest.mark.slow, pytest.mark.versions]
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="no torch")
needs_tensorflow = pytest.mark.skipif(not find_spec("tensorflow"), reason="no TensorFlow")

EXAMPLES = Path(__file__).parent.parent / "examples"
TORCHRUN = "torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --nproc-per-node=2".split()
ON_GPUS = {
    "start": "dist.init_process_group('nccl')\ntorch.cuda.set_device(int(os.environ['LOCAL_RANK']))",
    "wrap": "model = DDP(net.cuda(), device_ids=[rank])",
}
MIXED_PRECISION = {
    **ON_GPUS,
    "net": "net = nn.Sequential(nn.Linear(10, 16), nn.SyncBatchNorm(16), nn.Dropout(0.1), nn.Linear(16, 4))",
    "loader": "sampler = DistributedSampler(dataset)\n"
    "loader = DataLoader(dataset, 8, sampler=sampler, num_workers=1, pin_memory=True)",
    "optimizer": "optimizer = torch.optim.AdamW(net.parameters(), fused=True)",
    "before": "torch.manual_seed(rank)\nmodel = torch.compile(model)\n"
    "scaler = torch.cuda.amp.GradScaler(init_scale=SCALE, growth_interval=2)\nassert scaler.is_enabled()",
    "loss": "with torch.cuda.amp.autocast():\n    loss = F.cross_entropy(model(x.cuda()), y.cuda())",
    "backward": "optimizer.zero_grad()\nscaler.scale(loss).backward()",
    "step": "scaler.step(optimizer)\nscaler.update()",
}
TWO_CPUS = """
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
"""


@pytest.fixture
def run(cli):
    """A command's exit code, its report, and the causes of its errors."""

    def run(command, *words, text=None):
        if text:
            Path("train.py").write_text(text)
        done = cli(command, "--json", "report.json", *words)
        report = json.loads(Path("report.json").read_text())
        print(done.stdout, done.stderr)
        assert "this version of" not in str(report["not_checked"]) + done.stderr
        return done.returncode, report, [entry["cause"] for entry in report["findings"] if entry["severity"] == "error"]

    return run


@needs_torch
def test_demo_and_explain(cli):
    assert "error[loss-weighting]" in cli("demo").stdout
    assert "mean" in cli("explain", "loss-weighting").stdout


@needs_torch
@pytest.mark.parametrize("scale, causes", [("1024", []), ("1024 * (1 + rank)", ["hyperparameter-differs"])])
def test_check_and_judge_a_script_for_gpus(run, scale, causes):
    text = script(**MIXED_PRECISION).replace("SCALE", scale)
    status, report, found = run("check", "--keep", "--device", "cpu", *TORCHRUN, "train.py", text=text)
    assert (status, found, report["steps_compared"] > 0) == (len(causes), causes, True)
    assert run("judge", report["folder"])[::2] == (status, causes)


@needs_torch
def test_check_fsdp2(run):
    module = pytest.importorskip("torch.distributed._composable.fsdp")
    wrap = f"from {module.__name__} import fully_shard\nfully_shard(net[0])\nmodel = fully_shard(net)"
    loss = "loss = F.cross_entropy(model(x.cuda()), y.cuda(), reduction='{}')"
    for reduction, causes in (("mean", []), ("sum", ["gradient-scale"])):
        text = script(**{**ON_GPUS, "wrap": wrap}, loss=loss.format(reduction))
        assert run("check", "--device", "cpu", "train.py", text=text)[::2] == (len(causes), causes)


@needs_torch
def test_check_tells_groups_and_reductions_apart(run):
    before = """
        groups = [dist.new_group([member]) for member in range(world)]
        for _ in range(rank + 1):
            dist.all_reduce(torch.ones(2), group=groups[rank])
        dist.all_reduce(torch.ones(2) + rank, dist.ReduceOp.MAX, dist.new_group())
    """
    assert run("check", "train.py", text=script(before=before))[::2] == (0, [])


@needs_torch
def test_check_a_restart(run):
    from test_resume import RESUME, resumable

    status, report, _ = run("check", "--resume", RESUME, "train.py", text=resumable())
    assert (status, "a restart" in str(report["checked"])) == (0, True)


@needs_torch
def test_watch_a_compiled_job_and_compare_its_log(run):
    parts = {"wrap": "model = DDP(net)\ntorch.compile(model, backend='eager')"}
    assert run("watch", *TORCHRUN, "train.py", text=script(**parts))[1]["verdict"] == "same"
    assert run("compare", "samestep-watch.jsonl")[0] == 0
    drifts = script(**parts, epoch_end="net[2].weight.data += 1e-3 * rank")
    assert run("watch", *TORCHRUN, "train.py", text=drifts)[::2] == (0, ["state-not-synced"])


@needs_torch
def test_towers_gives_the_same_losses_on_one_rank_and_two():
    outputs = [
        subprocess.run([*launcher, EXAMPLES / "wavenet.py"], capture_output=True, text=True, check=True, timeout=300)
        for launcher in ([sys.executable], TORCHRUN)
    ]
    alone, together = ([line for line in done.stdout.splitlines() if line.startswith("epoch")] for done in outputs)
    assert alone == together != []


def test_doctor(run):
    status, report, _ = run("doctor")
    assert (status, "collectives over" in str(report["checked"])) == (0, True)


@needs_tensorflow
def test_check_and_judge_tensorflow(run):
    assert run("check", "python", "train.py", text=fit())[::2] == (0, [])
    status, report, causes = run("check", "--keep", "python", "train.py", text=loop(loss="loss = tf.reduce_mean(each)"))
    assert (status, causes) == (1, ["gradient-scale"])
    assert run("judge", report["folder"])[::2] == (status, causes)


@needs_tensorflow
def test_watch_tensorflow_and_compare_its_log(run):
    assert run("watch", "python", "train.py", text=fit(strategy=TWO_CPUS))[1]["verdict"] == "same"
    assert run("compare", "samestep-watch.jsonl")[0] == 0
