"""`samestep watch` compares the copies that a split model has, and raises no alarm on its shards."""

import json
import os
from pathlib import Path

import pytest
from ranks import run_ranks
from scripts import script
from split_scripts import LAYOUTS, dtensor, fsdp1, hybrid, lines, plain_shards, sends, split_script, zero
from test_watch import watched_rank

from samestep.render.json import from_json

# Each flips a bit of one copy, on the last rank, after the fifth step.
FLIP = """
    seen.append(0)
    if rank == world - 1 and len(seen) == 5:
        held = {}
        getattr(held, "_local_tensor", held).data.view(torch.int32).view(-1)[0] ^= 1 << 12
"""
HYBRID_FSDP1 = """
    from torch.distributed import fsdp
    model = fsdp.FullyShardedDataParallel(
        net, device_id="cpu", device_mesh=mesh, sharding_strategy=fsdp.ShardingStrategy.HYBRID_SHARD
    )
"""


def watch(layout, seed=1, **changes):
    found = split_script(layout, seed, start="seen = []", **changes)
    run_ranks(found.num_ranks, watched_rank, found.text, os.getcwd(), {"every": 1})
    return from_json(Path("report.json").read_text())


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (2, 3, 5))])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shards_raise_no_alarm(layout, seed):
    report = watch(layout, seed)
    assert (report.verdict, report.reason, report.findings) == ("same", "", ())
    assert report.steps_compared == 12


@pytest.mark.parametrize(
    ("layout", "held", "changes", "name"),
    [
        (dtensor, "net[1].norm.weight", {}, "1.norm.weight"),
        (hybrid, "net[1].up.weight", {}, "1.up.weight"),
        (hybrid, "model._flat_param", {"wrap": HYBRID_FSDP1, "reduce": ""}, ""),
        (plain_shards, "net[1].norm.weight", {}, "1.norm.weight"),
    ],
    ids=["dtensor", "hybrid", "hybrid FSDP1", "plain shards"],
)
def test_a_copy_that_parts_is_found(layout, held, changes, name):
    report = watch(layout, step=lambda own: lines(own or "optimizer.step()", FLIP.format(held)), **changes)
    assert [finding.cause for finding in report.errors] == ["state-not-synced"]
    assert any(name in subject for subject in report.errors[0].subjects)


def test_a_loss_that_overflows_only_in_fsdp1s_scaler_raises_no_alarm():
    report = watch(
        fsdp1,
        before="from torch.distributed.fsdp.sharded_grad_scaler import *\nscaler = ShardedGradScaler('cpu')",
        backward="optimizer.zero_grad()\nscaler.scale(loss.half()).backward()",
        reduce="",
        step="scaler.step(optimizer)\nscaler.update()",
        after="assert scaler.get_scale() < 2**16",
    )
    assert (report.verdict, report.reason, report.findings) == ("same", "", ())


def in_float16(stage, loss):
    before = f"""
        deepspeed.get_accelerator().is_fp16_supported = lambda: True  # DeepSpeed denies it on most CPUs
        config = dict(
            train_batch_size=24, fp16=dict(enabled=True, hysteresis=1),
            zero_optimization=dict(stage={stage}), zero_allow_untested_optimizer=True,
        )
        model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
    """
    after = "assert 0 < model.skipped_steps"
    return watch(zero, before=before, loss=f"loss = F.cross_entropy(model(x.half()).float(), y){loss}", after=after)


@pytest.mark.parametrize("stage", [0, *(pytest.param(stage, marks=pytest.mark.slow) for stage in (1, 2, 3))])
def test_an_overflow_that_deepspeed_skips_raises_no_alarm(stage):
    report = in_float16(stage, " * (1 if epoch else 1e7)")
    assert (report.verdict, report.reason, report.findings) == ("same", "", ())


@pytest.mark.slow
def test_a_nan_loss_under_deepspeeds_loss_scale_is_found():
    report = in_float16(2, " * (float('nan') if epoch == 2 else 1)")
    found = [(finding.cause, finding.severity, finding.step) for finding in report.findings]
    assert found == [("non-finite", "error", 9)]
    assert not any("stay finite" in note for note in report.findings[0].notes)


def test_the_log_has_no_gradient_norm_where_a_rank_holds_only_pieces():
    watch(fsdp1)
    rows = [json.loads(line) for line in Path("log.jsonl").read_text().splitlines()]
    assert rows
    assert all("loss" in row and "grad_norm" not in row for row in rows)


def test_a_model_that_is_split_by_hand_says_what_is_not_checked():
    assert any("split by hand" in entry for entry in watch(sends).not_checked)


def test_a_loss_that_gathers_is_no_split_model():
    gathering = """
        from torch.distributed.nn.functional import all_gather

        class Loss(nn.Module):
            def forward(self, out):
                return (out @ torch.cat(all_gather(out)).T).logsumexp(1).mean()
    """
    text = script(start="", before=gathering, wrap="model = net", loss="loss = Loss()(model(x))")
    run_ranks(2, watched_rank, text, os.getcwd(), {})
    assert [finding.cause for finding in from_json(Path("report.json").read_text()).errors] == ["gradient-not-synced"]
