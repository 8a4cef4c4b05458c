"""FSDP1 and DeepSpeed as scripts for GPUs use them: by themselves, and through the training libraries."""

import json
from pathlib import Path

import pytest
from scripts import script
from verdicts import assert_found, assert_sound

TRAINER = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

arguments = TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=3e-3, num_train_epochs=2,
    save_steps=2, report_to="none", disable_tqdm=True, bf16=True, {options}
)
torch.manual_seed(0)
text = torch.randint(1, 4, (48, 12)).cumsum(1) % 32
labels = text.masked_fill(torch.arange(12) < torch.randint(1, 11, (48, 1)), -100)
config = LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2,
    tie_word_embeddings=True,
)
dataset = [dict(input_ids=row, labels=scored) for row, scored in zip(text, labels)]
Trainer(model=LlamaForCausalLM(config), args=arguments, train_dataset=dataset).train()
"""
LIGHTNING = """
import lightning, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

torch.manual_seed(0)
X = torch.randn(96, 10)
trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="{strategy}", max_epochs=2, logger=False)
trainer.fit(Model(), DataLoader(TensorDataset(X, X[:, :4].argmax(1)), 8, shuffle=True))
"""
AUTO = dict.fromkeys(
    ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"
)


def zero_config(stage, **more):
    return {**AUTO, "bf16": {"enabled": "auto"}, "zero_optimization": {"stage": stage, **more}}


def test_fsdp1_runs_with_the_options_that_need_a_gpu(check):
    wrap = """
        from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision
        if rank:
            net[0].reset_parameters()
        model = FullyShardedDataParallel(
            net, device_id=torch.cuda.current_device(), sync_module_states=True, cpu_offload=CPUOffload(True),
            mixed_precision=MixedPrecision(torch.bfloat16, torch.bfloat16),
        )
    """
    report = check(script(start='dist.init_process_group("nccl")', wrap=wrap), steps=3)
    assert_sound(report, "updates")
    assert any("offloading was off" in entry for entry in report.altered)


def test_fsdp1_advises_its_own_clip(check):
    wrap = "from torch.distributed.fsdp import FullyShardedDataParallel as FSDP\nmodel = FSDP(net.cuda())"
    clip = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # here"
    finding = assert_found(check(script(wrap=wrap, reduce=clip), steps=2), "clip-before-sync")
    assert "model.clip_grad_norm_(max_norm)" in finding.help


@pytest.mark.parametrize("fault", ["", pytest.param(" / world  # here", marks=pytest.mark.slow)])
def test_fsdp1s_own_loss_scaler_may_overflow(check, fault):
    wrap = """
        from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        model = FullyShardedDataParallel(net.cuda(), mixed_precision=MixedPrecision(torch.float16, torch.float16))
        scaler = ShardedGradScaler(init_scale=2.0**17)
    """
    text = script(
        wrap=wrap,
        loss=f"loss = F.cross_entropy(model(x), y){fault}",
        backward="optimizer.zero_grad()\nscaler.scale(loss).backward()",
        step="scaler.step(optimizer)\nscaler.update()",
    )
    report = check(text, steps=4)
    if fault:
        assert_found(report, "gradient-scale")
    else:
        assert_sound(report, "updates")


def engine_script(net, **config):
    config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, **config}
    config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01}}
    Path("ds.json").write_text(json.dumps(config))
    return script(
        start="import deepspeed\ndeepspeed.init_distributed()",
        loader="sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 4, sampler=sampler)",
        net=net,
        wrap="",
        optimizer="model, *_ = deepspeed.initialize(model=net, model_parameters=net.parameters(), config='ds.json')",
        loss="loss = F.cross_entropy(model(x.to(model.device, net[0].weight.dtype)), y.to(model.device))",
        backward="model.backward(loss)",
        step="model.step()",
    )


NET = "net = nn.Sequential(nn.Linear(10, 15), nn.Tanh(), nn.Linear(15, 4))"
OFFLOAD = {"device": "cpu", "pin_memory": True}


@pytest.mark.parametrize(
    ("net", "config"),
    [
        pytest.param(
            f"with deepspeed.zero.Init(config_dict_or_path='ds.json'):\n    {NET}",
            {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3, "offload_optimizer": OFFLOAD}},
            id="zero.Init",
        ),
        pytest.param(
            NET,
            {"fp16": {"enabled": True}, "zero_optimization": {"stage": 2, "offload_optimizer": OFFLOAD}},
            id="float16",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            NET,
            {"zero_optimization": {"stage": 3, "offload_optimizer": OFFLOAD, "offload_param": OFFLOAD}},
            id="offloaded weights",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            NET,
            {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}, "zero_optimization": {"stage": 2}},
            id="its own autocast",
            marks=pytest.mark.slow,
        ),
        pytest.param(NET, {"communication_data_type": "bf16", "zero_optimization": {"stage": 2}}, id="half reductions"),
    ],
)
def test_deepspeeds_own_launcher_and_optimizers_need_no_gpu(check, net, config):
    report = check(engine_script(net, **config), "deepspeed --num_gpus 2 train.py", steps=3)
    assert_sound(report, "updates")
    assert "torch's Adam stood in for DeepSpeed's compiled one" in report.altered


@pytest.mark.parametrize("stage", [2, *(pytest.param(stage, marks=pytest.mark.slow) for stage in (0, 3))])
def test_an_overflow_in_one_ranks_partition_is_a_skip_of_all_ranks(check, stage):
    net = f"""
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # DeepSpeed denies it on most CPUs
        {NET}
        net[0].weight.data[:, 0] = 0
        X[:, 0] *= 100
        net[2].weight.data[:, 4:] = 0
    """
    text = engine_script(net, fp16={"enabled": True, "hysteresis": 1}, zero_optimization={"stage": stage})
    assert_sound(check(text, "deepspeed --num_gpus 2 train.py", steps=3), "updates")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "fsdp=True, fsdp_config=dict(version=1)",
        "fsdp=True",
        f"deepspeed={zero_config(2)}",
        f"deepspeed={zero_config(3, stage3_gather_16bit_weights_on_model_save=True)}",
    ],
    ids=["FSDP1", "FSDP2", "ZeRO-2", "ZeRO-3"],
)
def test_the_trainer_takes_one_devices_step(check, options):
    assert_sound(check(TRAINER.format(options=options), steps=4), "updates")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["deepspeed_stage_2", "deepspeed_stage_3", "fsdp"])
def test_lightning_takes_one_devices_step(check, strategy):
    assert_sound(check(LIGHTNING.format(strategy=strategy), "python train.py", steps=4), "updates")


@pytest.mark.slow
@pytest.mark.parametrize("options", ["--use_deepspeed --zero_stage 2", "--use_fsdp --fsdp_version 1"])
def test_accelerate_takes_one_devices_step(check, options):
    text = script(
        start="from accelerate import Accelerator\naccelerator = Accelerator()",
        loader="loader = DataLoader(dataset, 8, shuffle=True)",
        wrap="",
        before="model, optimizer, loader = accelerator.prepare(net, optimizer, loader)",
        epoch="",
        backward="optimizer.zero_grad()\naccelerator.backward(loss)",
    )
    assert_sound(check(text, f"accelerate launch --num_processes 2 {options} train.py", steps=4), "updates")


def test_gradients_that_arrive_in_different_orders_are_named_under_zero_2(check):
    net = """
        class Net(nn.ModuleList):
            def forward(self, x):
                return sum(self[index](x).tanh() * (1 + index) for index in (rank, 1 - rank))  # here

        net = Net(nn.Linear(10, 4) for _ in range(2))
    """
    finding = assert_found(check(engine_script(net, zero_optimization={"stage": 2}), steps=2), "collective-mismatch")
    assert "in different orders" in finding.message
