"""The script under a check is the user's script: observers change nothing, and stand-ins act as the real thing."""

import re
import subprocess
from pathlib import Path

import pytest
from scripts import script

TORCHRUN = ["torchrun", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]
BITS = """
import hashlib, os, torch
def show(model):
    tensors = [*model.parameters(), *model.buffers()]
    tensors = [t.to_local() if hasattr(t, "to_local") else t for t in tensors]
    digest = hashlib.sha1(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()
    os.write(1, f"bits {os.environ.get('RANK')} {digest}\\n".encode())
torch.manual_seed(0)
data = torch.randint(30, (32, 6))
def network():
    nn = torch.nn
    return nn.Sequential(nn.Embedding(30, 8), nn.Dropout(0.2), nn.Flatten(), nn.Linear(48, 4), nn.BatchNorm1d(4))
"""
LOOP = """
for x in loader:
    optimizer.zero_grad()
    {backward}(model(x).sin().mean())
    optimizer.step()
show(model)
"""
LIBRARIES = {
    "the Trainer, from_pretrained": """
import tempfile, transformers as t
config = t.LlamaConfig(vocab_size=30, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
    attention_dropout=0.1)
with tempfile.TemporaryDirectory() as folder:
    t.LlamaForCausalLM(config).save_pretrained(folder)
    model = t.LlamaForCausalLM.from_pretrained(folder)
args = t.TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1, use_cpu=True, ddp_backend="gloo",
    save_strategy="no")
t.Trainer(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in data]).train()
show(model)
""",
    "Accelerate": """
import accelerate
accelerator, model = accelerate.Accelerator(cpu=True), network()
loader = torch.utils.data.DataLoader(data, 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
"""
    + LOOP.format(backward="accelerator.backward"),
    "Fabric": """
import lightning
fabric, model = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp"), network()
fabric.launch()
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(data, 4, shuffle=True))
"""
    + LOOP.format(backward="fabric.backward"),
    "Lightning": """
import lightning
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()
    def training_step(self, x):
        return self.net(x).sin().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(model := Model(), torch.utils.data.DataLoader(data, 4, shuffle=True))
show(model)
""",
    "FSDP2, built on the meta device": """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
with torch.device("meta"):
    model = network()
assert model[0].weight.is_meta
model.to_empty(device="cpu")
for layer in (model[0], model[3], model[4]):
    layer.reset_parameters()
fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
optimizer = torch.optim.Adam(model.parameters())
loader = torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data))
"""
    + LOOP.format(backward="torch.Tensor.backward"),
}
KERAS = """
import hashlib, keras, numpy as np, tensorflow as tf
tf.config.run_functions_eagerly(True)  # as a check does, and says
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
keras.utils.set_random_seed(0)
class Double(keras.layers.Layer):
    def call(self, x):
        return 2 * x
x = np.random.randn(64, 8).astype("float32")
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4), Double(), keras.layers.Dense(8)])
    model.compile(keras.optimizers.SGD(0.01), "mse")
model.fit(x, x, batch_size=16, verbose=0)
print("bits 0", hashlib.sha1(b"".join(w.tobytes() for w in model.get_weights())).hexdigest())
"""


def recorded_output(report):
    return next(Path(report.folder).glob("1-record/output.log")).read_text()


def bits(output):
    return sorted(re.findall(r"bits \d \w+", output))


@pytest.mark.parametrize("name", LIBRARIES)
def test_weights_and_buffers_are_bit_equal_to_a_plain_runs(check, name):
    report = check(BITS + LIBRARIES[name], allow=["batch-statistics"])
    plain = subprocess.run([*TORCHRUN, "train.py"], capture_output=True, text=True)
    assert len(bits(plain.stdout)) == 2, plain.stderr
    assert bits(recorded_output(report)) == bits(plain.stdout)
    assert report.verdict == "same", report.reason


@pytest.mark.parametrize("framework", ["tensorflow"])
def test_keras_weights_are_bit_equal_to_a_plain_runs(check):
    report = check(KERAS, "python train.py")
    plain = subprocess.run(["python", "train.py"], capture_output=True, text=True)
    assert len(bits(plain.stdout)) == 1, plain.stderr
    assert (report.verdict, bits(recorded_output(report))) == ("same", bits(plain.stdout))


ASSERTIONS = {
    "default devices": """
        with torch.device("meta"):
            assert nn.Linear(2, 2).weight.is_meta
        with torch.device("cuda"):
            assert torch.ones(2).sum() == 2
        torch.set_default_device("meta")
        assert torch.zeros(1).is_meta
        torch.set_default_device(None)
    """,
    "patched functions pass for the originals": """
        import inspect, pickle
        class Marked(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                return "seen" if function in {torch.Tensor.to, torch.zeros_like} else NotImplemented
        marked = torch.ones(1).as_subclass(Marked)
        assert torch.zeros_like(marked) == "seen"
        assert "dataset" in inspect.getfullargspec(DataLoader.__init__).args
        assert pickle.loads(pickle.dumps(torch.zeros)) is copy.deepcopy(torch.zeros) is torch.zeros
    """,
    "a script that asks for no GPU gets none": """
        assert not X.is_cuda and X.get_device() == -1 and X.cpu() is X and dist.get_backend() == "gloo"
    """,
    "leaving a virtual GPU makes a copy": """
        on_gpu = torch.ones(2).cuda()
        on_gpu.cpu().zero_()
        assert on_gpu.is_cuda and on_gpu.sum() == 2
    """,
}


@pytest.mark.parametrize("name", ASSERTIONS)
def test_the_script_finds_things_as_they_would_be(check, name):
    report = check(script(before=ASSERTIONS[name]), steps=2)
    assert report.verdict == "same", report.script_output


NCCL = """
    assert dist.get_backend() == "nccl"
    ranks = torch.arange(world)
    own = torch.full((2, 3), float(rank)).cuda()
    for shape in [(6 * world,), (world, 2, 3), (2 * world, 3)]:
        whole = torch.empty(shape)
        (returned,) = dist.all_gather_into_tensor(whole, own, async_op=True).get_future().wait()
        assert returned.shape == shape and torch.equal(whole.view(world, 6), ranks[:, None].expand(-1, 6).float())
    pieces = [torch.empty(r + 1) for r in range(world)]
    dist.all_gather(pieces, torch.full((rank + 1,), float(rank)))
    assert [piece.tolist() for piece in pieces] == [[r] * (r + 1) for r in range(world)]
    scalars = [torch.empty(1) for _ in range(world)]
    dist.all_gather(scalars, torch.tensor(float(rank)))
    assert torch.cat(scalars).tolist() == ranks.tolist()
    part, whole = torch.empty(6), torch.arange(6.0 * world).view(-1, 3) + rank
    dist.reduce_scatter_tensor(part, whole, dist.ReduceOp.AVG, async_op=True).get_future().wait()
    assert torch.equal(part, torch.arange(6.0) + 6 * rank + (world - 1) / 2)
    dist.reduce_scatter(part := torch.empty(rank + 1), [torch.ones(r + 1) for r in range(world)])
    assert part.tolist() == [world] * (rank + 1)
    dist.all_reduce(total := torch.ones(2), dist._make_nccl_premul_sum(0.25))
    assert total.tolist() == [world / 4] * 2
    dist.all_reduce(count := torch.tensor([3 + rank]), dist.ReduceOp.AVG)
    assert count.tolist() == [3 + (world - 1) // 2]
    dist.broadcast(small := torch.full((3,), rank + 7, dtype=torch.int16), 0)
    assert small.tolist() == [7] * 3
    dist.all_reduce(half := torch.ones(3, dtype=torch.bfloat16))
    dist.broadcast(half, 0)
    assert half.tolist() == [world] * 3
"""


def test_gloo_takes_the_shapes_reductions_and_futures_that_nccl_takes(check):
    report = check(script(start='dist.init_process_group("nccl")', before=NCCL), n=3, steps=2)
    assert report.verdict == "same", report.script_output


def test_a_script_that_chose_gloo_keeps_gloos_limits(check):
    report = check(script(before="dist.all_gather_into_tensor(torch.empty(6 * world), torch.ones(2, 3))"))
    assert "invalid tensor size" in report.script_output
    assert "does so with samestep's observers off" in report.reason


def test_ranks_whose_gpu_seeds_differ_are_not_said_to_share_noise(check):
    noisy = "x = x.cuda()\nloss = F.cross_entropy(model(x + torch.randn_like(x)), y)"
    report = check(script(before="torch.cuda.manual_seed(rank)", loss=noisy))
    assert (report.verdict, report.findings) == ("same", ())
    assert any("GPU seeds differ" in entry for entry in report.not_checked)


def test_half_precision_is_checked_in_float32_and_the_report_says_so(check):
    loss = "assert net[0].weight.dtype == torch.bfloat16\nout = model(x.bfloat16()).float()\n"
    loss += "loss = F.cross_entropy(out, y, weight=torch.tensor([1, 1.1, 1, 0.9]))"
    report = check(script(wrap="model = DDP(net.to(torch.bfloat16))", loss=loss))
    assert [(finding.cause, finding.confirmed) for finding in report.findings] == [("loss-weighting", True)]
    assert any("were float32" in entry for entry in report.altered)


def test_a_download_is_kept_for_the_next_run_and_a_checkpoint_is_not(check, workspace):
    start = """
        from pathlib import Path
        dist.init_process_group("gloo")
        weights = Path("cache/models--someone--tiny/blobs/0")
        if dist.get_rank() == 0:
            assert not Path("last.pt").exists()
            Path("last.pt").touch()
            if not weights.exists():
                print("downloading")
                weights.parent.mkdir(parents=True)
                weights.write_text("weights")
    """
    report = check(script(start=start))
    if not any("overlay" in entry for entry in report.altered):
        pytest.skip("no overlay can be mounted here")
    logs = [log.read_text() for log in Path(report.folder).glob("*/output.log")]
    assert (report.verdict, len(logs), sum("downloading" in log for log in logs)) == ("same", 2, 1)
    assert not (workspace / "cache").exists()
