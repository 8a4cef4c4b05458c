"""Real launchers and training libraries, each started as its users start it.

The tests that take `unforked` replace nothing: each process is a fresh interpreter, which loads the probes before the
framework. Every launcher and library has one.
"""

from pathlib import Path

import pytest
from scripts import script
from tensorflow_scripts import loop

from samestep.render.json import from_json

FAULTY = script(backward="optimizer.zero_grad()\n(loss * world).backward()", start='dist.init_process_group("nccl")')
SPAWNED = """
import torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank, world_size):
    dist.init_process_group("nccl", init_method="tcp://127.0.0.1:1", rank=rank, world_size=world_size)
    model = torch.nn.Linear(3, 1).to(torch.device(rank))
    for tensor in model.state_dict().values():
        dist.broadcast(tensor, 0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.randn(4, 6, 3, generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        model(x.chunk(world_size)[rank].cuda()).square().mean().backward()
        for p in model.parameters():
            dist.all_reduce(p.grad)
            p.grad /= world_size
        optimizer.step()

if __name__ == "__main__":
    mp.spawn(work, args=(2,), nprocs=2)
"""
DATA_PARALLEL = """
import torch
from torch import nn
model = nn.DataParallel(nn.Sequential(nn.Linear(3, 8), nn.{}, nn.Linear(8, 1))).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.utils.data.DataLoader(torch.randn(60, 3), 12):
    optimizer.zero_grad()
    model(x.cuda()).square().mean().backward()
    optimizer.step()
"""
ACCELERATE = """
from accelerate import Accelerator
import torch
accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="fp16")
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
loader = torch.utils.data.DataLoader(torch.randn(400, 3), 4, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters()), loader)
for epoch in range(2):
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
"""
TRAINER = """
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
set_seed(0)
def collate(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
rows = [{"input_ids": torch.randint(1, 30, (int(n),))} for n in torch.randint(3, 16, (64,))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0))
args = TrainingArguments(
    "out", per_device_train_batch_size=4, save_steps=3, save_total_limit=1, bf16=True,
    average_tokens_across_devices=False,
)
Trainer(model, args, data_collator=collate, train_dataset=rows).train()
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
    def training_step(self, x):
        return self.layer(x).square().mean()
    def validation_step(self, x):
        self.log("loss", self.training_step(x), sync_dist=True)
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]
lightning.seed_everything(0)
loaders = [torch.utils.data.DataLoader(torch.randn(200, 3), 4, shuffle=train) for train in (True, False)]
stop = lightning.pytorch.callbacks.EarlyStopping("loss")
trainer = lightning.Trainer(accelerator="gpu", devices=2, max_epochs=3, precision="16-mixed", callbacks=stop)
trainer.fit(Model(), *loaders)
"""
FABRIC = """
import torch
from lightning.fabric import Fabric
fabric = Fabric(accelerator="cuda", devices=2)
fabric.launch()
fabric.seed_everything(0)
model = torch.nn.Linear(3, 1)
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters()))
for x in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(200, 3), 4, shuffle=True)):
    optimizer.zero_grad()
    fabric.backward(model(x).square().mean())
    optimizer.step()
"""


@pytest.fixture
def unforked(cli):
    """Checks a script's text through the command line, and reads the JSON report."""

    def run(text, command, *options):
        Path("train.py").write_text(text)
        done = cli("check", "--device", "cpu", "--json", "report.json", *options, *command.split())
        assert Path("report.json").exists(), done.stderr
        report = from_json(Path("report.json").read_text())
        assert done.returncode == report.exit_code
        return report

    return run


def assert_clean(report, steps=12):
    assert (report.verdict, report.findings) == ("same", ()), report.reason + report.script_output
    assert report.steps_compared >= steps


def test_a_bare_script_with_a_compiled_model(unforked):
    assert_clean(unforked(script(wrap="model = torch.compile(DDP(net))"), "train.py"))


def test_torchrun(unforked):
    report = unforked(FAULTY, "torchrun --nproc-per-node 3 train.py")
    assert [finding.cause for finding in report.findings] == ["gradient-scale"], report.script_output
    assert (report.verdict, "is 3 times" in report.findings[0].message) == ("different", True)


@pytest.mark.parametrize("command", ["python -m torch.distributed.launch --nproc_per_node=gpu train.py", "sh run.sh"])
def test_other_ways_to_start_torchrun(unforked, command):
    Path("package").mkdir()
    Path("package/__main__.py").write_text(FAULTY)
    Path("run.sh").write_text("PYTHONPATH=. torchrun --nnodes 2 --rdzv-endpoint 127.0.0.1:1 -m package")
    report = unforked(FAULTY, command)
    assert [finding.cause for finding in report.findings] == ["gradient-scale"], report.script_output
    assert "is 2 times" in report.findings[0].message


def test_spawn_with_a_hard_coded_world_size(unforked):
    report = unforked(SPAWNED, "python train.py")
    assert_clean(report, steps=4)
    assert "world_size went from 2 to 1 in the reference" in report.altered


def test_fsdp2(unforked):
    wrap = "from torch.distributed.fsdp import fully_shard\nfully_shard(net[0])\nmodel = fully_shard(net)"
    assert_clean(unforked(script(wrap=wrap), "train.py"))


def test_mirrored_strategy(unforked):
    assert_clean(unforked(loop(), "python train.py", "-n", "2", "--steps", "4"), steps=4)


def test_data_parallel(unforked):
    assert_clean(unforked(DATA_PARALLEL.format("Dropout(0.2)"), "python train.py", "-n", "3"), steps=5)


def test_data_parallel_with_batch_norm(check):
    report = check(DATA_PARALLEL.format("BatchNorm1d(8)"), "python train.py", n=3)
    assert (report.verdict, [f.cause for f in report.errors]) == ("different", ["batch-statistics"])


def test_accelerate_launch(unforked):
    assert_clean(unforked(ACCELERATE, "accelerate launch --multi_gpu --num_processes 2 --main_process_port 0 train.py"))


def test_the_trainer_gets_its_own_switch_as_the_fix(unforked):
    finding = unforked(TRAINER, "train.py").findings[0]
    assert (finding.cause, finding.confirmed) == ("loss-weighting", True)
    assert finding.fix.new == ("    average_tokens_across_devices=True,",)
    assert not Path("out").exists()


def test_fabric(unforked):
    assert_clean(unforked(FABRIC, "python train.py"))


def test_lightning(unforked):
    report = unforked(LIGHTNING, "python train.py")
    assert_clean(report)
    # EarlyStopping found its figure though the epoch was shortened, so nothing was recorded twice.
    assert sorted(run.name for run in Path(report.folder).iterdir()) == ["1-record", "2-reference"]
    assert {"scores", "saved tensors"} <= set(report.checked)


KWARGS = """
import torch
from transformers import Trainer, TrainingArguments, set_seed
class Model(torch.nn.Linear):
    def forward(self, x, labels, **kwargs):
        return {"loss": torch.nn.functional.cross_entropy(super().forward(x), labels)}
set_seed(0)
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ({"x": 8 * torch.randn(12), "labels": index % 4} for index in range(256))
model = Model(12, 4)
# MEND
Trainer(model, TrainingArguments("out", max_steps=4, save_strategy="no"), train_dataset=Stream()).train()
"""


def test_the_trainers_own_factor_is_found_behind_its_clip_on_a_stream_and_the_advice_mends_it(check):
    (finding,) = check(KWARGS).findings
    assert (finding.cause, finding.library_locations[0].package.split()[0]) == ("gradient-scale", "transformers")
    assert "model.accepts_loss_kwargs = False" in finding.help
    report = check(KWARGS.replace("# MEND", "model.accepts_loss_kwargs = False"))
    assert (report.verdict, [entry for entry in report.altered if "handed" in entry]) == ("same", [])


def test_data_parallel_on_a_sequence_first_batch(check):
    text = DATA_PARALLEL.format("Softmax(0)").replace("randn(60, 3)", "randn(60, 10, 3)")
    (finding,) = check(text.replace("x.cuda()", "x.cuda().transpose(0, 1)"), "python train.py").findings
    assert (finding.cause, "along axis 1" in finding.message) == ("rows-misaligned", True)


def test_a_command_that_names_its_devices_is_replayed_on_the_first(check):
    text = script(before="assert len(sys.argv[2].split(',')) == world")
    report = check(text, "train.py --gpus 0,1 --sizes 3,4")
    assert (report.verdict, "0,1 became 0 in the reference's command" in report.altered) == ("same", True)
