"""Each fault, end to end: the right cause leads, alone, and points at the line marked `# here`."""

import pytest
from scripts import AVERAGE, OWN_SEED, no_loader, reducing_optimizer, script, sequences, shuffled_shard
from verdicts import assert_found

from samestep.rules.registry import rules

BATCH_NORM = "net = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))  # here"
WEIGHTED = "loss = F.cross_entropy(model(x), y, weight=torch.tensor([1, 5, 0.2, 2]))  # here"
SAMPLER = "sampler = DistributedSampler({})  # here\nloader = DataLoader(dataset, batch_size=8, sampler=sampler)"
# A dispatch mode below the probes' own sees what they pass on, as a faulty driver would.
BELOW_THE_PROBES = """
    from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
    class Faulty(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {{}}))
            if "allreduce" in str(op):
                result[1].wait()
            if rank == 1 and "{op}" in str(op):
                {damage}
            return result
    probes = _pop_mode()
    _push_mode(faulty := Faulty())
    _push_mode(probes)
"""
BACKWARD = "optimizer.zero_grad()\nloss.backward()  # here"

FAULTS = {
    "init-differs/loaded on one rank": dict(
        before="if rank == 0:\n    net.load_state_dict({k: v / 2 for k, v in net.state_dict().items()})  # here"
    ),
    "gradient-not-synced/wrapper bypassed": dict(loss="loss = F.cross_entropy(model.module(x), y)  # here"),
    "gradient-not-synced/unfrozen after wrapping": dict(
        wrap="net[0].requires_grad_(False)\nmodel = DDP(net)  # here", epoch_end="net[0].requires_grad_(True)"
    ),
    "gradient-not-synced/parameter outside any module": dict(
        optimizer="scale = nn.Parameter(torch.ones(()))\noptimizer = torch.optim.Adam([*net.parameters(), scale])",
        loss="loss = F.cross_entropy(model(x) * scale, y)",
        backward=BACKWARD,
    ),
    "state-not-synced/buffer updated after the step": dict(
        wrap='net.register_buffer("centre", torch.zeros(10))\nmodel = DDP(net)',
        loss="loss = F.cross_entropy(model(x - net.centre), y)",
        step="optimizer.step()\nnet.centre.lerp_(x.mean(0), 0.1)  # here",
    ),
    "state-not-synced/running baseline in a float": dict(
        before="baseline = 0.0",
        loss="loss = (model(x)[:, 0] * (x[:, 0] - baseline)).mean()  # here\nbaseline += x[:, 0].mean().item() / 10",
    ),
    "state-not-synced/optimizer reset on one rank": dict(
        step="optimizer.step()  # here", epoch_end="if rank == 0:\n    optimizer.state.clear()"
    ),
    "stale-gradient/cleared on one rank": dict(
        backward="if rank == 0:\n    optimizer.zero_grad()\nloss.backward()  # here"
    ),
    "gradient-scale/divided twice": dict(backward="optimizer.zero_grad()\n(loss / world).backward()  # here"),
    "gradient-scale/a sum that clipping hides": dict(
        wrap="model = net",
        reduce="for p in net.parameters():\n    dist.all_reduce(p.grad)  # here\n"
        "nn.utils.clip_grad_norm_(net.parameters(), 0.01)",
    ),
    "gradient-scale/a sum beside a penalty": dict(
        loss='loss = F.cross_entropy(model(x), y, reduction="sum") + net[0].weight.square().sum()  # here'
    ),
    "loss-weighting/class weights": dict(loss=WEIGHTED),
    "loss-weighting/a floor under each shard's count": dict(
        loss="count = x[:, 0].abs().sum().clamp(min=11)\n"
        'loss = F.cross_entropy(model(x), y, reduction="sum") * world / count  # here'
    ),
    "loss-weighting/one term of two": dict(
        loss="out = model(x)\nloss = F.cross_entropy(out, y) + out[y > 0].square().mean()  # here"
    ),
    "loss-weighting/the last batch of a long epoch": dict(
        shuffled_shard(811), loss="loss = F.cross_entropy(model(x), y)  # here"
    ),
    "batch-statistics/BatchNorm": dict(net=BATCH_NORM),
    "batch-statistics/inputs standardised": dict(
        loss="x = (x - x.mean(0)) / x.std(0)  # here\nloss = F.cross_entropy(model(x), y)"
    ),
    "batch-statistics/with no loader": dict(
        no_loader("rng.choice(96, 16 // world)"),
        before="rng = np.random.default_rng(rank)",
        loss="reward = x[:, 0] - x[:, 0].mean()  # here\nloss = (model(x)[:, 0] * reward).mean()",
    ),
    "cross-sample-loss/local negatives": dict(
        loss="z = model(x)\nloss = F.cross_entropy(z @ z.tanh().T, torch.arange(len(z)))  # here"
    ),
    "cross-sample-loss/load balancing": dict(
        loss="out = model(x)\nloss = F.cross_entropy(out, y) + out.softmax(1).mean(0).square().sum()  # here"
    ),
    "cross-sample-loss/gather": dict(
        loss="""
            z = model(x)
            parts = [torch.empty_like(z) for _ in range(world)]
            dist.all_gather(parts, z)  # here
            parts[rank] = z
            loss = F.cross_entropy(z.tanh() @ torch.cat(parts).T, torch.arange(len(z)) + rank * len(z))
        """
    ),
    "clip-before-sync/by value": dict(
        wrap="model = net", reduce=f"nn.utils.clip_grad_value_(net.parameters(), 0.02)  # here\n{AVERAGE}"
    ),
    "clip-before-sync/by hand": dict(
        wrap="model = net",
        reduce="norm = torch.cat([p.grad.flatten() for p in net.parameters()]).norm()\n"
        f"for p in net.parameters():\n    p.grad.mul_(min(1, 0.3 / norm))  # here\n{AVERAGE}",
    ),
    "padding-dependent/left padding": sequences("left"),
    "non-finite/empty shard": dict(
        loss="""
            y = y.masked_fill(torch.arange(len(y)) >= 8, -100) if world == 1 else y * (1 - rank) - 100 * rank
            loss = F.cross_entropy(model(x), y)  # here
        """
    ),
    "non-finite/in backward": dict(loss="loss = (model(x) * 0).square().sum().sqrt()  # here"),
    "collective-mismatch/reduced on one rank": dict(
        epoch_end="if rank == 0:\n    dist.all_reduce(loss.detach())  # here"
    ),
    "collective-mismatch/unequal long epochs": dict(shuffled_shard(801), backward=BACKWARD),
    "collective-corrupt/flipped bit": dict(
        before=BELOW_THE_PROBES.format(op="allreduce", damage="args[0][0].view(torch.int32)[3] ^= 1"), backward=BACKWARD
    ),
    "collective-corrupt/zeroed block": dict(
        before=BELOW_THE_PROBES.format(op="allreduce", damage="args[0][0][64:128] = 0"), backward=BACKWARD
    ),
    "op-mismatch/forward": dict(
        before=BELOW_THE_PROBES.format(op="tanh.default", damage="result *= 1.05"),
        loss="loss = F.cross_entropy(model(x), y)  # here",
    ),
    "op-mismatch/backward": dict(
        before=BELOW_THE_PROBES.format(op="tanh_backward", damage="result[0] = 0"),
        loss="loss = F.cross_entropy(model(x), y)  # here",
    ),
    "data-duplicated/no sampler": dict(
        loader=f"{OWN_SEED}\nloader = DataLoader(dataset, batch_size=8, shuffle=True)  # here", epoch=""
    ),
    "data-duplicated/no loader, one seed": dict(
        no_loader("torch.randint(96, (8,))"), loss="loss = F.cross_entropy(model(x), y)  # here"
    ),
    "data-lost/sharded twice": dict(data=shuffled_shard(96)["data"], loader=SAMPLER.format("dataset")),
    "data-lost/with a teacher called after the student": dict(
        data=shuffled_shard(96)["data"],
        loader=SAMPLER.format("dataset"),
        before="teacher = nn.Linear(10, 4).eval()",
        loss="out = model(x)\nwith torch.no_grad():\n    target = teacher(x)\nloss = F.mse_loss(out, target)",
    ),
    "data-order-repeats/long epoch": dict(
        data="dataset = TensorDataset(torch.randn(9600, 10), Y.repeat(100))", loader=SAMPLER.format("dataset"), epoch=""
    ),
    "dataset-differs/labels numbered by each shard": dict(
        shuffled_shard(96),
        data="labels = Y[rank::world].tolist()\nids = list(dict.fromkeys(labels))\n"
        "dataset = TensorDataset(X[rank::world], torch.tensor([ids.index(label) for label in labels]))  # here",
    ),
    "rng-shared/torch": dict(loss="loss = F.cross_entropy(model(x + torch.randn_like(x)), y)  # here"),
    "rng-shared/numpy": dict(
        before="np.random.seed(0)",
        loss=(
            "noise = torch.tensor(np.random.randn(*x.shape)).float()  # "
            "here\nloss = F.cross_entropy(model(x + noise), y)"
        ),
    ),
    "hyperparameter-differs/scheduler on one rank": dict(
        before="scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)  # here",
        epoch_end="if rank == 0:\n    scheduler.step()",
    ),
    "schedule-differs/steps divided twice": dict(
        before="scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(loader) // world)  # here",
        step="optimizer.step()\nscheduler.step()",
    ),
    "schedule-differs/rate scaled twice": dict(
        optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0.01 * world * world)  # here"
    ),
    "step-skipped/batch dropped": dict(
        loss="if (y == 0).sum() > 3:  # here\n    continue\nloss = F.cross_entropy(model(x), y)"
    ),
    "step-skipped/one rank never steps": dict(step="if rank == 0:\n    optimizer.step()  # here"),
    "metric-differs/padded validation": dict(
        before="held_out = TensorDataset(X[1:22], Y[1:22])\n"
        "validation = DataLoader(held_out, 4, sampler=DistributedSampler(held_out, shuffle=False))  # here",
        epoch_end="""
            with torch.no_grad():
                totals = sum(torch.tensor([F.cross_entropy(net(a), b, reduction="sum"), len(b)]) for a, b in validation)
            dist.all_reduce(totals)
            print((totals[0] / totals[1]).item())
        """,
    ),
    "idle-rank/slice too wide": dict(
        no_loader("torch.randperm(96)[:16][16 * rank :]"),
        loss='loss = F.cross_entropy(model(x), y, reduction="sum") * world / 16  # here',
    ),
    "gradient-scale/summed inside the optimizer": reducing_optimizer(1),
    "gradient-scale/a forward all_reduce": dict(
        loss="mean = model(x).mean(0) / world\ndist.all_reduce(mean)  # here\nloss = mean.square().sum()"
    ),
    "hyperparameter-differs/loss scale": dict(
        before='scaler = torch.amp.GradScaler("cpu", init_scale=256 * (1 + rank))',
        backward="optimizer.zero_grad()\nscaler.scale(loss).backward()  # here",
        step="scaler.step(optimizer)\nscaler.update()",
    ),
    "hyperparameter-differs/loss scale under a fused optimizer": dict(
        optimizer="optimizer = torch.optim.AdamW(net.parameters(), fused=True)",
        before='scaler = torch.amp.GradScaler("cpu", init_scale=256 * (1 + rank))',
        backward="optimizer.zero_grad()\nscaler.scale(loss).backward()  # here",
        step="scaler.step(optimizer)\nscaler.update()",
    ),
    "state-not-synced/updated before the first forward pass": dict(
        wrap='net.register_buffer("centre", torch.zeros(10))\nmodel = DDP(net, broadcast_buffers=False)',
        loss="net.centre.lerp_(x.mean(0), 0.1)  # here\nloss = F.cross_entropy(model(x - net.centre), y)",
    ),
    "data-duplicated/an endless sampler that ignores the rank": dict(
        loader="order = itertools.chain(torch.randperm(96).tolist()[rank * 8 :], range(96))\n"
        "loader = DataLoader(dataset, 8, sampler=order)  # here",
        epoch="",
        batches="for x, y in itertools.islice(loader, 5):",
    ),
    "rows-misaligned/labels cut otherwise": dict(
        loader="loader = DataLoader(dataset, 16, shuffle=True)",
        epoch="",
        loss="x = x[rank::world]\ny = y.chunk(world)[rank]  # here\nloss = F.cross_entropy(model(x), y)",
    ),
    "rows-misaligned/pairs dealt apart": dict(
        loader=SAMPLER.format("dataset, shuffle=False"),
        epoch="if epoch:\n    break",
        loss="out = model(x)\nloss = F.softplus(out[1::2] - out[::2]).mean()",
    ),
    "rows-misaligned/no offset after a gather": dict(
        loss="""
            from torch.distributed.nn.functional import all_gather
            z = model(x)
            targets = torch.arange(len(z))  # here
            loss = F.cross_entropy(z.tanh() @ torch.cat(all_gather(z)).T, targets)
        """
    ),
    "unexplained/a term that follows the rank": dict(
        loss="loss = F.cross_entropy(model(x).add(rank * x[:, :4]), y)  # here"
    ),
}
CONFIRMED = (
    "gradient-not-synced/w",
    "stale",
    "gradient-scale/d",
    "loss-weighting/c",
    "batch-statistics/B",
    "clip",
    "pad",
    "rows",
)
WARNINGS = ("metric-differs", "idle-rank")


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_and_located(check, name):
    cause, text = name.partition("/")[0], script(**FAULTS[name])
    report = check(text)
    raised = [finding for finding in report.findings if finding.severity != "note"]
    assert [finding.cause for finding in raised] == [cause], report.reason + report.script_output
    assert report.verdict == ("same" if cause in WARNINGS else "different")
    assert "# here" not in text or any("# here" in place.text for place in raised[0].locations)
    assert raised[0].help
    if name.startswith(CONFIRMED):
        assert raised[0].confirmed
    if cause in ("op-mismatch", "idle-rank"):
        assert raised[0].ranks == (1,)


def test_every_cause_has_a_script_here_or_a_recording_or_a_watched_run():
    in_files_of_their_own = {"collective-race", "update-differs", "state-differs", "resume-differs"}
    in_files_of_their_own |= {"data-not-shared", "split-output-differs"}
    elsewhere = {"transport-hang", "gradient-outlier", *in_files_of_their_own}
    assert set(rules()) - {name.partition("/")[0] for name in FAULTS} == elsewhere


def test_a_second_fault_shows_behind_batch_norm_even_when_that_is_allowed(check):
    report = check(script(net=BATCH_NORM, loss=WEIGHTED), allow=["batch-statistics"], n=3)
    assert [(f.cause, f.severity, f.confirmed) for f in report.findings] == [
        ("loss-weighting", "error", True),
        ("batch-statistics", "note", True),
    ]


def test_batch_norm_over_many_pixels_is_found_beside_a_larger_fault(check):
    masked = """
        X = torch.randn(96, 1, 24, 24)
        Y = torch.where(torch.rand(96, 24, 24) < torch.rand(96, 1, 1), -100, X[:, 0] > 0.5)
        dataset = TensorDataset(X, Y)
    """
    net = "net = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 1))"
    report = check(script(data=masked, net=net), steps=2)
    assert [(f.cause, f.confirmed) for f in report.errors] == [("batch-statistics", True), ("loss-weighting", True)]
    assert report.errors[0].message == "layer 1 normalises over 8 samples, where one device has 16"


def test_a_statistic_of_a_large_shard_is_named(check):
    data = "X = torch.randn(96, 10_000)\ndataset = TensorDataset(X, Y)"
    net = "net = nn.Sequential(nn.Linear(10_000, 16), nn.Tanh(), nn.Linear(16, 4))"
    report = check(
        script(data=data, net=net, loss="x = x / x.std()  # here\nloss = F.cross_entropy(model(x), y)"), steps=2
    )
    assert_found(report, "batch-statistics")


def test_allowing_batch_norm_leaves_a_sound_script_the_same(check, workspace):
    (workspace / "pyproject.toml").write_text('[tool.samestep]\nallow = ["batch-statistics"]\n')
    assert check(script(net=BATCH_NORM)).verdict == "same"


def test_a_nan_is_traced_to_its_op_rank_and_inputs(check):
    loss = "keep = (y == 0) & (x[:, 0] > 1)\nn = keep.sum()\ndist.all_reduce(n)\n"
    loss += "loss = (model(x)[:, 0] * keep).sum() / keep.sum() * (keep.sum() * world / n.clamp(min=1))"
    finding = check(script(loss=loss)).findings[0]
    assert (finding.cause, finding.subjects, len(finding.ranks)) == ("non-finite", ("div",), 1)
    assert finding.notes[0].replace("-", "") == "its inputs: 0; 0"
    assert "stays finite" in finding.notes[1]
    assert f"carried it to rank {1 - finding.ranks[0]}" in finding.notes[2]


def test_a_nan_that_all_ranks_skip_hides_no_later_fault(check):
    backward = "optimizer.zero_grad()\n(loss * world * next(factors)).backward()"
    skip = "if net[0].weight.grad.isnan().any():\n    continue"
    report = check(script(before="factors = iter([float('nan')] + [1] * 99)", backward=backward, reduce=skip))
    assert [(f.cause, f.severity) for f in report.findings] == [("gradient-scale", "error"), ("non-finite", "warning")]


def test_an_allowed_cause_that_parts_the_ranks_is_never_the_same(check):
    report = check(script(**FAULTS["hyperparameter-differs/scheduler on one rank"]), allow=["hyperparameter-differs"])
    assert (report.verdict, report.reason) == ("different", ""), report.script_output
    assert [(f.cause, f.severity, f.step) for f in report.findings if f.allowed] == [
        ("hyperparameter-differs", "note", 7)
    ]


def test_two_runs_on_one_device_are_never_the_same(check):
    report = check(TOWERS.format(**SOUND_TOWERS), "python train.py 1", single="python train.py 1")
    assert (report.verdict, "nothing to compare" in report.reason) == ("inconclusive", True)


def test_a_fault_that_starts_late_needs_from_step(check):
    text = script(**shuffled_shard(640), loss="loss = F.cross_entropy(model(x), y) / (world if epoch == 2 else 1)")
    assert check(text).verdict == "same"
    finding = check(text, from_step=78, steps=6).findings[0]
    assert (finding.cause, finding.step) == ("gradient-scale", 81)


TOWERS = """
import copy, sys, torch
from torch import nn
count = int(sys.argv[1])
torch.manual_seed(0)
towers = [nn.Linear(5, 3)]
towers += [copy.deepcopy(towers[0]) for _ in range(count - 1)]
optimizer = torch.optim.SGD(towers[0].parameters(), lr=0.1)
for x in torch.randn(6, 12, 5):
    for tower, rows in zip(towers, x.chunk(count)):
        {clear}
        tower(rows).square().mean().backward()
    for copies in zip(*(tower.parameters() for tower in towers)):
        copies[0].grad = torch.stack([p.grad for p in copies]).{combine}
    optimizer.step()
    for tower in towers[1:]:
        {share}
"""
SOUND_TOWERS = {
    "clear": "tower.zero_grad()",
    "combine": "mean(0)",
    "share": "tower.load_state_dict(towers[0].state_dict())",
}


@pytest.mark.parametrize(
    ("change", "causes"),
    [
        ({}, []),
        ({"clear": "if tower is towers[0]: optimizer.zero_grad()"}, ["stale-gradient"]),
        ({"combine": "sum(0)"}, ["gradient-scale"]),
        ({"combine": "select(0, 0)"}, ["gradient-not-synced"]),
        ({"share": "pass"}, ["state-not-synced"]),
    ],
)
def test_towers_in_one_process(check, change, causes):
    report = check(TOWERS.format(**{**SOUND_TOWERS, **change}), "python train.py 3", single="python train.py 1")
    assert [finding.cause for finding in report.findings] == causes
    assert report.verdict == ("different" if causes else "same")
