"""Real launchers and training libraries, each started as its users start it."""

from pathlib import Path

import pytest
from scripts import script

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
        self.log("loss", self.training_step(x))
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


@pytest.mark.parametrize(
    ("command", "num_ranks"),
    [
        ("torchrun --nproc-per-node 3 train.py", 3),
        ("python -m torch.distributed.launch --nproc_per_node=gpu train.py", 2),
        ("sh run.sh", 2),
    ],
)
def test_launchers(check, command, num_ranks):
    Path("package").mkdir()
    Path("package/__main__.py").write_text(FAULTY)
    Path("run.sh").write_text("PYTHONPATH=. torchrun --nnodes 2 --rdzv-endpoint 127.0.0.1:1 -m package")
    report = check(FAULTY, command)
    assert [finding.cause for finding in report.findings] == ["gradient-scale"], report.script_output
    assert f"is {num_ranks} times" in report.findings[0].message


@pytest.mark.slow
def test_spawn_with_a_hard_coded_world_size(check):
    report = check(SPAWNED, "python train.py")
    assert report.verdict == "same", report.script_output
    assert "world_size went from 2 to 1 in the reference" in report.altered


@pytest.mark.parametrize(("layer", "causes"), [("Dropout(0.2)", []), ("BatchNorm1d(8)", ["batch-statistics"])])
def test_data_parallel(check, layer, causes):
    report = check(DATA_PARALLEL.format(layer), "python train.py", n=3)
    assert [f.cause for f in report.errors] == causes
    assert report.verdict == ("different" if causes else "same")


def test_accelerate_launch(check):
    report = check(ACCELERATE, "accelerate launch --multi_gpu --num_processes 2 --main_process_port 0 train.py")
    assert (report.verdict, report.findings) == ("same", ()), report.script_output


def test_the_trainer_gets_its_own_switch_as_the_fix(check):
    finding = check(TRAINER).findings[0]
    assert (finding.cause, finding.confirmed) == ("loss-weighting", True)
    assert finding.fix.new == ("    average_tokens_across_devices=True,",)
    assert not Path("out").exists()


def test_lightning(check):
    report = check(LIGHTNING, "python train.py")
    assert (report.verdict, report.findings) == ("same", ()), report.script_output
    # EarlyStopping found its figure though the epoch was shortened, so nothing was recorded twice.
    assert sorted(run.name for run in Path(report.folder).iterdir()) == ["1-record", "2-reference"]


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
