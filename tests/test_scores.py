"""The numbers that a script reports after an evaluation, against one device's."""

from textwrap import dedent

import pytest
from scripts import script
from verdicts import assert_found, assert_not_checked, assert_sound

HELD_OUT = """
    import logging
    logging.basicConfig(level=logging.INFO)
    V = torch.randn({size}, 10)
    held_out = TensorDataset(V, V[:, :4].argmax(1))
    valid = DataLoader(held_out, 4, sampler=range(rank, len(V), world))
    began = time.time()
"""
EVALUATE = """
    net.eval()
    with torch.no_grad():
        total = sum(F.cross_entropy(net(x), y, reduction="sum") for x, y in {batches})
    net.train()
"""
RIGHT = "dist.all_reduce(total)\nscore = total.item() / len(V)"
PRINT = "if rank == 0:\n    print(f'train {loss.item():.4f} val {score:.4f} in {time.time() - began:.2f} s')  # here"
BY_HAND = "[(V[rank::world], held_out.tensors[1][rank::world])]"


def scoring(combine, report=PRINT, size=24, batches="valid", when="epoch_end", **parts):
    evaluation = "\n".join([dedent(EVALUATE).format(batches=batches).strip(), combine, report])
    return script(before=HELD_OUT.format(size=size), **{when: evaluation}, **parts)


NEVER_REDUCED = "score = total.item() / len(V)"
SUMMED = "total /= len(valid.sampler)\ndist.all_reduce(total)\nscore = total.item()"
LONG = "X = torch.randn(4000, 10)\ndataset = TensorDataset(X, X[:, :4].argmax(1))"
ERRORS = {
    "never reduced": scoring(NEVER_REDUCED),
    "summed": scoring(SUMMED),
    "of a model that knows nothing yet": scoring(
        SUMMED, optimizer="optimizer = torch.optim.SGD(net.parameters(), 1e-4)"
    ),
    "not a number": scoring("dist.all_reduce(total)\nscore = (total * (2 - world) / (2 - world)).item()"),
    "logged": scoring(SUMMED, "logging.info('val %.3f', score)  # here"),
    "cut by hand": scoring(NEVER_REDUCED, batches=BY_HAND),
    "only at the very end, after long epochs": scoring(SUMMED, when="after", data=LONG),
}
WARNINGS = {
    "the mean of rank 0's shard": scoring("score = total.item() / len(valid.sampler)"),
    "samples that no rank scores": scoring(RIGHT).replace("len(V), world))", "len(V), 2 * world - 1))  # here"),
    "a mean of unequal shards' means": scoring(SUMMED + " / world", size=5),
    "summed, and too long to read whole": scoring(SUMMED, size=400),
}
SOUND = {
    "beside a time and a local training loss": scoring(RIGHT),
    "unequal shards": scoring(RIGHT, size=23),
    "too long to read whole": scoring(RIGHT, size=400),
    "cut by hand": scoring(RIGHT, batches=BY_HAND),
    "gathered as Python's numbers": scoring(
        "totals = [None] * world\ndist.all_gather_object(totals, total.item())\nscore = sum(totals) / len(V)"
    ),
    "each rank's own first": scoring("print(f'own {total.item() / len(valid.sampler):.4f}')\n" + RIGHT),
    "counted in batches of a fixed size": scoring(
        "dist.all_reduce(total)\nscore = total.item() / (4 * len(valid) * world)"
    ),
}


@pytest.mark.parametrize("name", ERRORS)
def test_a_score_of_another_scale_is_an_error(check, name):
    assert assert_found(check(ERRORS[name]), "metric-differs").subjects == ("val",)


@pytest.mark.parametrize("name", WARNINGS)
def test_a_score_that_is_near_or_uncertain_is_a_warning(check, name):
    assert_found(check(WARNINGS[name]), "metric-differs", "warning")


@pytest.mark.parametrize("name", SOUND)
def test_the_same_score_is_in_order(check, name):
    assert_sound(check(SOUND[name]), "scores")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (scoring(RIGHT, report=""), "printed or logged no number"),
        (scoring(RIGHT, report="print(f'{time.time() - began:.9f}')"), "could be shown to be a score"),
        (scoring(RIGHT, batches="((x + torch.randn_like(x), y) for x, y in valid)"), "it draws random numbers"),
        (scoring(RIGHT, batches="[(V + rank, held_out.tensors[1])]"), "evaluated other samples"),
    ],
    ids=["silent", "only a time", "noisy", "on data of each rank's own"],
)
def test_a_score_that_cannot_be_compared_is_not_checked(check, text, why):
    assert_not_checked(check(text), why)


def test_a_difference_on_the_way_to_an_evaluation_is_not_passed_over(check):
    loss = "loss = F.cross_entropy(model(x), y) * (world if epoch == 2 else 1)"
    report = check(scoring(RIGHT, when="after", data=LONG, loss=loss))
    assert report.verdict == "inconclusive"
    assert "on its way to the first evaluation" in report.reason


def test_noise_that_rank_0_alone_samples_with_does_not_shift_that_of_training(check):
    before = "torch.manual_seed(rank)\nnoisy = lambda x: x + torch.randn_like(x)"
    end = "if rank == 0:\n    with torch.no_grad():\n        net(noisy(X))"
    assert_sound(check(script(before=before, loss="loss = F.cross_entropy(model(noisy(x)), y)", epoch_end=end)))
