"""Replays start from the snapshot of the step in question, wherever that gives the step itself."""

from pathlib import Path

import pytest
from scripts import OWN_SEED, no_loader, script, shuffled_shard

from samestep.recording import reader
from samestep.recording.events import Backward, Fetch, Restored

STANDARDISED = "out = model(x)\nloss = F.cross_entropy((out - out.detach().mean(0)) / 2, y)  # here"
ADAM = "optimizer = torch.optim.Adam(net.parameters(), lr=0.01)"
DECAY = "scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)"


def replays(report):
    """The runs after the recording and the first reference, each as its mode and its first rank."""
    folders = sorted(Path(report.folder).glob("*-re*"), key=lambda folder: int(folder.name.partition("-")[0]))
    return [(folder.name.partition("-")[2], reader.read(folder).ranks[0]) for folder in folders[2:]]


def steps_run(rank):
    return sorted({event.step for event in [*rank.of(Backward), *rank.of(Fetch)]})


def causes(report):
    return [(finding.cause, finding.step, finding.confirmed) for finding in report.errors]


def test_a_late_fault_is_traced_and_confirmed_in_its_own_step_alone(check):
    report = check(script(**shuffled_shard(960), loss=STANDARDISED), from_step=30, steps=2, keep=True)
    assert causes(report) == [("batch-statistics", 30, True)]
    assert [steps_run(rank) for _, rank in replays(report)] == [[30], [30], [30]]


def test_a_script_with_no_loader_starts_from_a_snapshot_too(check):
    loss = STANDARDISED.replace(".detach()", "")
    report = check(script(**no_loader("torch.randint(96, (8,))"), before=OWN_SEED, loss=loss), from_step=9, keep=True)
    assert causes(report) == [("batch-statistics", 9, False)]
    assert [steps_run(rank) for mode, rank in replays(report) if mode == "rerun"] == [[9], [9], [9]]


def test_a_what_if_starts_from_the_snapshot_once_that_has_reproduced_the_run(check):
    net = "net = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))"
    text = script(
        **shuffled_shard(960), net=net, optimizer=ADAM, before=DECAY, step="optimizer.step()\nscheduler.step()"
    )
    report = check(text, from_step=30, steps=3, keep=True)
    assert causes(report) == [("batch-statistics", 30, True)]
    assert [steps_run(rank)[0] for _, rank in replays(report)] == [30, 30]


def test_a_reference_with_a_rate_of_its_own_is_never_replaced_by_one_from_a_snapshot(check):
    net = "net = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))"
    text = script(**shuffled_shard(960), net=net, optimizer=ADAM.replace("0.01", "0.01 * world"))
    report = check(text, from_step=30, steps=3, keep=True, allow=["batch-statistics"])
    assert report.verdict == "same"
    assert [steps_run(rank)[0] for _, rank in replays(report)] == [30, 1]


def test_a_step_that_follows_the_scripts_own_counter_is_walked_to(check):
    loss = "out = model(x)\nloss = F.cross_entropy(out - out.detach().mean(0) * (epoch == 1), y)"
    report = check(script(loss=loss), keep=True)
    assert causes(report) == [("batch-statistics", 7, True)]
    assert [steps_run(rank)[0] for mode, rank in replays(report) if mode == "rerun"] == [7, 1, 1]


def test_a_nan_that_numpy_draws_is_repeated_from_the_snapshots_generators(check):
    loss = "loss = F.cross_entropy(model(x), y) * torch.tensor(np.random.rand() - 0.42).sqrt()"
    report = check(script(before="np.random.seed(0)", loss=loss), keep=True)
    assert [(f.cause, f.step, f.subjects) for f in report.errors] == [("non-finite", 10, ("sqrt",))]
    assert [steps_run(rank) for mode, rank in replays(report) if mode == "rerun"] == [[10]]


def test_the_first_reference_keeps_its_own_counters(check):
    """Started from the snapshot, it would still be in its warm-up as the ranks are, and would agree with them."""
    loss = "loss = F.cross_entropy(model(x), y) * (3 if next(count) > 20 * world else 1)"
    report = check(script(**shuffled_shard(960), before="count = itertools.count()", loss=loss), from_step=30, steps=2)
    assert report.verdict == "different"


SHARDED = {
    "wrap": "from torch.distributed.fsdp import fully_shard\n"
    'model = fully_shard(net, mesh=dist.init_device_mesh("cpu", (world,)))'
}
NORMALISED = """
    class Normalised(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.to_local().sub_(0.05 * p.grad.to_local() / p.grad.to_local().norm())
    optimizer = Normalised(net.parameters(), {})
"""


@pytest.mark.parametrize("parts", [{}, SHARDED], ids=["DDP", "FSDP2"])
def test_from_a_later_step_the_reference_gets_the_optimizers_state(check, parts):
    report = check(script(**parts, optimizer=ADAM), from_step=4, steps=4, keep=True)
    assert report.verdict == "same"
    assert not any("update" in entry for entry in report.not_checked)
    (reference,) = Path(report.folder).glob("*-reference")
    assert reader.read(reference).everywhere(Restored) == [Restored(4, whole=True)]


def test_a_wrong_update_is_found_from_a_later_step_too(check):
    report = check(script(**SHARDED, optimizer=NORMALISED), n=4, from_step=2, steps=3)
    assert [(finding.cause, finding.step) for finding in report.errors] == [("update-differs", 2)]


def test_an_update_whose_state_cannot_be_handed_over_is_not_checked(check):
    optimizer = """
        from torch.distributed.optim import ZeroRedundancyOptimizer
        optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, lr=0.01)
    """
    report = check(script(optimizer=optimizer), from_step=4, steps=4)
    assert report.verdict == "same"
    assert any("could not be handed over" in entry for entry in report.not_checked)
