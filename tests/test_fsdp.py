"""Faulty scripts under FSDP2, where each rank holds a piece of every tensor. The fault is at `# here`."""

import pytest
from scripts import script

IMPORT = "from torch.distributed.fsdp import fully_shard\n"
SHARDED = IMPORT + "fully_shard(net[0])\nmodel = fully_shard(net)"
FAULTS = {
    "gradient-scale/divided twice": dict(backward="optimizer.zero_grad()\n(loss / world).backward()  # here"),
    "loss-weighting/class weights": dict(
        loss="loss = F.cross_entropy(model(x), y, weight=torch.tensor([1, 5, 0.2, 2]))  # here"
    ),
    "gradient-not-synced/a layer outside every shard": dict(
        wrap=IMPORT + "fully_shard(net[0])\nmodel = net", backward="optimizer.zero_grad()\nloss.backward()  # here"
    ),
    "clip-before-sync/by the norm of the rank's own pieces": dict(
        reduce="""
            pieces = [p.grad.to_local() for p in net.parameters()]
            norm = torch.cat([piece.flatten() for piece in pieces]).norm()
            for piece in pieces:
                piece.mul_(min(1, 0.1 / norm))  # here
        """
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_and_located(check, name):
    report = check(script(**{"wrap": SHARDED, **FAULTS[name]}))
    assert report.verdict == "different", report.reason + report.script_output
    assert [(finding.cause, finding.confirmed) for finding in report.findings] == [(name.partition("/")[0], True)]
    assert "# here" in report.findings[0].locations[0].text


def test_a_fault_in_the_short_last_piece_of_three_is_found(check):
    # The first layer's 16 rows fall 6, 6 and 4.
    report = check(script(wrap=SHARDED, reduce="if rank == 2:\n    net[0].bias.grad.to_local()[-1] = 0"), n=3)
    assert (report.verdict, report.reason) == ("different", ""), report.script_output
    assert [finding.subjects for finding in report.errors] == [("0.bias",)]


def test_one_number_outside_every_shard_is_not_taken_for_a_clip(check):
    optimizer = "scale = nn.Parameter(torch.ones(()))\n"
    optimizer += "optimizer = torch.optim.SGD([*net.parameters(), scale], lr=0.1, foreach=False)"
    report = check(
        script(wrap=SHARDED, optimizer=optimizer, loss="loss = F.cross_entropy(scale * model(x), y)"), steps=2
    )
    assert [(finding.cause, finding.subjects) for finding in report.findings] == [("gradient-not-synced", ("scale",))]
