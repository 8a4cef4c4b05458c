"""An allowed cause is looked past, and hides nothing else."""

import pytest
from scripts import script

NORMALISED = "reward = (x[:, 0] - x[:, 0].mean()) / x[:, 0].std()\nloss = (model(x)[:, 0] * reward).mean()"
DICE = "p = model(x)[:, 0].sigmoid()\nloss = 1 - 2 * (p * (y > 0)).sum() / (p.sum() + (y > 0).sum())"
# Causes that only a trace finds.
TRACED = {"batch-statistics": NORMALISED, "cross-sample-loss": DICE}


def errors(report):
    return [(finding.cause, finding.step) for finding in report.errors]


@pytest.mark.parametrize("cause", TRACED)
def test_a_traced_cause_leaves_a_sound_script_the_same(check, cause):
    report = check(script(loss=TRACED[cause]), allow=cause, steps=8)
    assert report.verdict == "same", report.reason
    assert [(finding.cause, finding.confirmed) for finding in report.findings] == [(cause, True)]


@pytest.mark.parametrize("cause", TRACED)
def test_a_fault_that_begins_after_the_traced_step_is_found(check, cause):
    loss = TRACED[cause] + "\nif epoch:\n    loss = loss * world"
    assert errors(check(script(loss=loss), allow=cause, steps=8)) == [("gradient-scale", 7)]


@pytest.mark.parametrize("scale", ["/ world", pytest.param("* world", marks=pytest.mark.slow)])
@pytest.mark.parametrize("cause", ["batch-statistics", pytest.param("cross-sample-loss", marks=pytest.mark.slow)])
def test_a_factor_of_the_scripts_own_is_not_put_down_to_the_traced_cause(check, cause, scale):
    report = check(script(loss=f"{TRACED[cause]}\nloss = loss {scale}"), allow=cause, steps=8)
    assert errors(report) == [("gradient-scale", 1)]


def with_shards_apart(reduction):
    """Each shard's `y.std()` is about half of the whole batch's, which doubles the ranks' gradient."""
    return script(
        data="dataset = TensorDataset(X, torch.randn(96) + torch.tensor([2, -2]).repeat(48))",
        loader="sampler = DistributedSampler(dataset, shuffle=False)\nloader = DataLoader(dataset, 8, sampler=sampler)",
        loss=f"loss = (model(x)[:, 0] * (x[:, 0] - x[:, 0].mean()) / y.std()).{reduction}",
    )


@pytest.mark.parametrize("reduction", [pytest.param("mean()", marks=pytest.mark.slow), "sum() / len(x)"])
def test_a_statistic_that_makes_the_gradient_larger_is_not_taken_for_a_wrong_scale(check, reduction):
    report = check(with_shards_apart(reduction), allow="batch-statistics", steps=6)
    assert (report.verdict, errors(report)) == ("same", [])


def test_a_statistic_that_makes_the_gradient_larger_does_not_hide_a_scale_that_is_too_small(check):
    report = check(with_shards_apart("sum() / len(x) / world"), allow="batch-statistics", steps=6)
    assert errors(report) == [("gradient-scale", 1)]


def test_a_difference_with_no_name_cannot_be_looked_past(check):
    report = check(script(loss="loss = F.cross_entropy(model(x) + rank * x[:, :4], y)"), allow="unexplained", steps=2)
    assert report.verdict == "inconclusive"
    assert report.reason.startswith("unexplained is allowed, but")
