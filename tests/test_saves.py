"""What a script keeps and saves, against one device's."""

import pytest
from scripts import no_loader, script
from verdicts import assert_found, assert_not_checked, assert_sound

ONE_BATCH = "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 16 // world, sampler=sampler)"
WRAPPED_ON_RANKS = "model = DDP(net) if world > 1 else net"
SHARDED = """
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(net, mesh=dist.init_device_mesh("cpu", (world,)))
"""


def average(named="net", share="0.01", save="epoch_end", when="rank == 0", **parts):
    step = f"""
        optimizer.step()
        for name, p in {named}.named_parameters():
            if name in kept:
                kept[name].lerp_(p.detach(), {share})  # here
    """
    before = "kept = {name: p.detach().clone() for name, p in net.named_parameters()}"
    saving = {save: f"if {when}:\n    torch.save(dict(kept=kept, loss=loss, model=model.state_dict()), 'last.pt')"}
    return script(**{"loader": ONE_BATCH, "wrap": WRAPPED_ON_RANKS, "before": before, "step": step, **saving, **parts})


def normaliser(divisor, name="mean"):
    step = f"""
        optimizer.step()
        batch_mean = x.mean(0)
        dist.all_reduce(batch_mean)
        {name}.lerp_(batch_mean / {divisor}, 0.1)  # here
    """
    before = "mean = torch.zeros(10)" if name == "mean" else ""
    net = "net = nn.Linear(10, 4)" + "\nnet.register_buffer('mean', torch.zeros(10))" * (name != "mean")
    return script(loader=ONE_BATCH, net=net, before=before, step=step, epoch_end=f"torch.save({name}, f'{{rank}}.pt')")


LONG = "X = torch.randn(4000, 10)\ndataset = TensorDataset(X, X[:, :4].argmax(1))"
FAULTS = {
    "an average that is paired by name": average("model"),
    "the same, at a rate that follows the batch": average(
        "model", share="0.01 * world", loader=ONE_BATCH.replace("16 // world", "8")
    ),
    "the same, saved only at the very end": average("model", save="after"),
    "the same, after long epochs": average("model", save="after", data=LONG),
    "the same, with no seed": average("model")
    .replace("torch.manual_seed(0)", "")
    .replace("torch.randn(96, 10)", "torch.arange(960.0).view(96, 10).sin()"),
    "a decay that follows the ranks": average(share="0.01 * world"),
    "a statistic that is summed": normaliser(1),
    "a statistic that is not finite": normaliser("(2 - world)"),
    "a buffer that is summed": normaliser(1, "net.mean"),
    "tensors that are picked by name": script(
        wrap=WRAPPED_ON_RANKS,
        epoch_end="""
            picked = {key: value for key, value in model.state_dict().items() if key < "3" or "bias" in key}
            torch.save(picked, "last.pt")  # here
        """,
    ),
    "rank 0's shard alone": script(
        wrap=SHARDED, epoch_end="if rank == 0:\n    torch.save(net.state_dict(), 'last.pt')  # here"
    ),
}
SOUND = {
    "an average of the bare model": average(),
    "saved at the very end, after long epochs": average(save="after", data=LONG),
    "a statistic that is averaged": normaliser("world"),
    "a whole module": script(epoch_end="if rank == 0:\n    torch.save(net, 'last.pt')"),
    "safetensors": script(
        epoch_end="from safetensors.torch import save_file\nsave_file(model.state_dict(), f'{rank}.safetensors')"
    ),
    "each rank's shard": script(wrap=SHARDED, epoch_end="torch.save(net.state_dict(), f'{rank}.pt')"),
    "a distributed checkpoint": script(
        wrap=SHARDED,
        epoch_end="import torch.distributed.checkpoint as dcp\ndcp.save(net.state_dict(), checkpoint_id='last')",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_other_state_is_found(check, name):
    assert_found(check(FAULTS[name]), "state-differs")


@pytest.mark.parametrize("name", SOUND)
def test_the_same_checkpoint_is_in_order(check, name):
    assert_sound(check(SOUND[name]), "saved tensors")


def test_an_average_that_may_follow_the_batch_is_not_checked(check):
    report = check(average(share="0.01 * world", loader=ONE_BATCH.replace("16 // world", "8")))
    assert_not_checked(report, "they may follow the batch")


def test_a_ranks_own_results_are_no_fault(check):
    report = check(script(epoch_end="torch.save({'means': x.mean(0)}, f'{rank}.pt')"))
    assert_not_checked(report, "the saved means")


def test_a_save_that_never_comes_is_not_checked(check):
    report = check(average(when="epoch == 9999").replace("range(3)", "range(9999)"))
    assert_not_checked(report, "saved tensors, scores (none came in the")


def test_a_crash_on_the_way_to_the_save_is_told(check):
    report = check(script(after="torch.save(net.module.state_dict(), 'last.pt')"), steps=4)
    assert_not_checked(report, "and in a longer run rank")
    assert_not_checked(report, "has no attribute 'module'")


def test_a_saved_tensor_can_be_ignored(check):
    assert_sound(check(average("model"), ignore="kept.*"))


def test_a_failure_after_the_last_step_of_one_device_spoils_nothing(check):
    report = check(script(after="assert world > 1\ntorch.save(net.state_dict(), f'{rank}.pt')"), steps=99)
    assert_not_checked(report, "did not save at the same step")


def test_a_helper_that_holds_the_model_on_rank_0_alone_renames_nothing(check):
    before = "if rank == 0:\n    helper = nn.ModuleDict(dict(online=net, average=copy.deepcopy(net)))"
    end = """
        if rank == 0:
            with torch.no_grad():
                helper.average(X)
            torch.save(helper.state_dict(), "last.pt")
    """
    assert_sound(check(script(before=before, epoch_end=end)), "saved tensors")


def test_a_model_that_is_put_inside_another_after_its_first_call_is_still_followed(check):
    before = "net(X)\nmodel = DDP(nn.Sequential(net, nn.Identity()))"
    assert_sound(check(script(wrap="", before=before)), "updates")


def test_a_summed_buffer_that_goes_into_inputs_cut_by_hand_is_found(check):
    parts = no_loader("torch.arange(rank * 16 // world, (rank + 1) * 16 // world) + 16 * _")
    step = "optimizer.step()\nmean = x.mean(0)\ndist.all_reduce(mean)\nnet.mean.lerp_(mean, 0.1)  # here"
    net = "net = nn.Linear(10, 4)\nnet.register_buffer('mean', torch.zeros(10))"
    text = script(**parts, net=net, loss="loss = F.cross_entropy(model(x - net.mean), y)", step=step)
    assert_found(check(text), "state-differs")
