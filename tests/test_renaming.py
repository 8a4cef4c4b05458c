"""No verdict, cause or line comes from what the script calls its variables."""

from textwrap import dedent

import pytest
from renaming import renamed
from scripts import OWN_SEED, no_loader, script, sequences

SIZED_LOADER = """
    batch_size = 8
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=batch_size, sampler=sampler)
"""
SUMMED = 'loss = F.cross_entropy(model(x), y, reduction="sum") / batch_size'
SPAWNED = """
    import torch
    import torch.distributed as dist

    WORLD_SIZE = 2

    def work(rank, world_size):
        dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=world_size)
        torch.manual_seed(0)
        net = torch.nn.Linear(5, 3)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        data = torch.randn(48, 5)
        for x in torch.utils.data.DataLoader(data, 4, sampler=torch.utils.data.DistributedSampler(data)):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            for p in net.parameters():
                dist.all_reduce(p.grad)
                p.grad /= WORLD_SIZE
            optimizer.step()

    if __name__ == "__main__":
        torch.multiprocessing.spawn(work, (WORLD_SIZE,), WORLD_SIZE)
"""
SCRIPTS = {
    "a batch size in a shape": (
        None,
        script(loader=SIZED_LOADER, loss="loss = F.cross_entropy(model(x.view(batch_size, 10)), y)"),
    ),
    "a batch size that the loader is not given": (
        None,
        script(before="batch_size = 8", loss="loss = F.cross_entropy(model(x.view(batch_size, 10)), y)"),
    ),
    "a batch size as the divisor": (None, script(loader=SIZED_LOADER, loss=SUMMED)),
    "a batch size as the divisor, and gradients summed": (
        "gradient-scale",
        script(
            loader=SIZED_LOADER,
            loss=SUMMED,
            wrap="model = net",
            reduce="for p in net.parameters():\n    dist.all_reduce(p.grad)",
        ),
    ),
    "a batch size with no loader": (
        None,
        script(**no_loader("torch.randint(96, (batch_size,))"), data="batch_size = 8", before=OWN_SEED, loss=SUMMED),
    ),
    "a hard-coded world size": (None, dedent(SPAWNED)),
    "a rate that is scaled twice": (
        "schedule-differs",
        script(optimizer="lr = 0.1 * world * world\noptimizer = torch.optim.SGD(net.parameters(), lr=lr)"),
    ),
    "no set_epoch": ("data-order-repeats", script(epoch="")),
    "labels numbered on each rank": (
        "dataset-differs",
        script(
            data="rows = X[rank::world]\ndataset = TensorDataset(rows, (Y[rank::world] + rank) % 4)",
            loader="loader = DataLoader(dataset, batch_size=8, shuffle=True)",
            epoch="",
        ),
    ),
    "positions that count the padding": ("padding-dependent", script(**sequences(side="left"))),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_renaming_the_variables_changes_no_verdict_cause_or_line(check, name):
    cause, text = SCRIPTS[name]
    command = "python train.py" if "spawn" in text else "train.py"
    before, after = (check(version, command, steps=4) for version in renamed(text))

    def essentials(report):
        return report.verdict, [(f.cause, [place.line for place in f.locations]) for f in report.findings]

    assert essentials(after) == essentials(before), after.reason
    assert before.verdict == ("different" if cause else "same"), before.reason
    assert [finding.cause for finding in before.errors] == ([cause] if cause else [])


def test_the_renaming_leaves_no_telling_name():
    _, after = renamed(SCRIPTS["a batch size as the divisor"][1])
    assert "batch_size =" not in after and "world =" not in after and "/ v" in after


def test_only_the_argument_that_gives_the_size_is_taken_for_it(check):
    loader = """
        def make_loader(width):
            return DataLoader(dataset, batch_size=8, sampler=sampler)
        width = 8
        sampler = DistributedSampler(dataset)
        loader = make_loader(width)
    """
    report = check(script(loader=loader, loss='loss = F.cross_entropy(model(x), y, reduction="sum") / width'), steps=3)
    assert not any("width" in entry for entry in report.altered)


def test_only_the_argument_that_counts_the_workers_is_taken_for_the_world_size(check):
    text = (
        dedent(SPAWNED).replace("world_size):", "world_size, epochs):").replace("(WORLD_SIZE,)", "(WORLD_SIZE, epochs)")
    )
    report = check(text.replace("WORLD_SIZE = 2", "WORLD_SIZE = epochs = 2"), "python train.py", steps=3)
    assert report.verdict == "same"
    assert not any("epochs" in entry for entry in report.altered)
