"""The update, against one device's from the same gradient."""

import pytest
from scripts import AVERAGE, OWN_SEED, no_loader, script
from verdicts import assert_found, assert_not_checked, assert_sound

from samestep.probes import room

ONE_BATCH = "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 16 // world, sampler=sampler)"
WRAPPED_ON_RANKS = "model = DDP(net) if world > 1 else net"
SHARDED = """
    from torch.distributed.fsdp import fully_shard
    model = fully_shard(net, mesh=dist.init_device_mesh("cpu", (world,)))
"""
TRUST_RATIO = """
    class Trusting(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                squares = torch.stack([p.to_local().square().sum(), p.grad.to_local().square().sum()])
                {}
                p.to_local().sub_(0.01 * (squares[0] / squares[1]).sqrt() * p.grad.to_local())
    optimizer = Trusting(net.parameters(), {{}})  # here
"""
NO_DECAY = """
    named = list({}.named_parameters())
    groups = [[p for name, p in named if (name == "2.weight") == first] for first in (True, False)]
    groups = [dict(params=groups[0], weight_decay=0), dict(params=groups[1])]
    optimizer = torch.optim.AdamW(groups, lr=0.01 * world, weight_decay=0.1)  # here
"""
FAULTS = {
    "a decay of 1% that a wrapper's names bring back": dict(wrap=WRAPPED_ON_RANKS, optimizer=NO_DECAY.format("model")),
    "a norm of a shard": dict(wrap=SHARDED, optimizer=TRUST_RATIO.format("")),
    "a layer that is frozen by name": dict(
        wrap=WRAPPED_ON_RANKS,
        optimizer="""
            trained = [p for name, p in model.named_parameters() if not name.startswith("0.")]
            optimizer = torch.optim.SGD(trained, lr=0.1)  # here
        """,
    ),
    "weights that only one device clamps": dict(
        loader=ONE_BATCH,
        wrap=WRAPPED_ON_RANKS,
        step="""
            optimizer.step()
            for name, p in model.named_parameters():
                if name == "0.weight":
                    p.data.clamp_(-0.1, 0.1)  # here
        """,
    ),
    "the second of two optimizers": dict(
        optimizer="""
            class Lazy(torch.optim.SGD):
                def step(self):
                    if world == 1:
                        super().step()
            optimizer, second = torch.optim.Adam(net[0].parameters()), Lazy(net[2].parameters(), lr=0.1)
        """,
        backward="net.zero_grad()\nloss.backward()",
        step="optimizer.step()\nsecond.step()  # here",
    ),
}
SOUND = {
    "groups from the bare model, at a scaled rate": dict(wrap=WRAPPED_ON_RANKS, optimizer=NO_DECAY.format("net")),
    "a norm of all shards": dict(wrap=SHARDED, optimizer=TRUST_RATIO.format("dist.all_reduce(squares)")),
    "Adam on a bias whose gradient is rounding": dict(
        net="net = nn.Sequential(nn.Linear(10, 16), nn.SyncBatchNorm(16), nn.Linear(16, 4))",
        optimizer="optimizer = torch.optim.Adam(net.parameters(), eps=1e-12)",
    ),
    "a decay by hand that follows a scaled rate": dict(
        optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0.05 * world)",
        step="net[0].weight.data.mul_(1 - 0.05 * world)\noptimizer.step()\nnet[2].weight.data.mul_(1 - 0.05 * world)",
    ),
    "Muon, which computes in bfloat16": dict(
        net="net = nn.Sequential(nn.Linear(10, 16, bias=False), nn.Tanh(), nn.Linear(16, 4, bias=False))",
        optimizer="optimizer = torch.optim.Muon(net.parameters())",
    ),
    "tensors that each rank updates and then sends": dict(
        optimizer="optimizer = torch.optim.Adam(list(net.parameters())[rank::world])",
        backward="net.zero_grad()\nloss.backward()",
        step="optimizer.step()\nfor i, p in enumerate(net.parameters()):\n    dist.broadcast(p.data, i % world)",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_another_update_is_found(check, name):
    assert_found(check(script(**FAULTS[name])), "update-differs")


@pytest.mark.parametrize("name", SOUND)
def test_the_same_update_is_in_order(check, name):
    assert_sound(check(script(**SOUND[name])), "updates")


@pytest.mark.parametrize(("factor", "verdict"), [("1", "same"), ("(0.95 + 0.05 * world)", "different")])
def test_a_gradient_too_large_to_store_is_still_judged(check, factor, verdict):
    net = f"net = nn.Sequential(nn.Linear(10, {room.GRADIENT_BYTES // 40 + 4}, bias=False), nn.AdaptiveAvgPool1d(4))"
    optimizer = f"""
        class Plain(torch.optim.Optimizer):
            def step(self):
                net[0].weight.data -= 1e4 * {factor} * net[0].weight.grad
        optimizer = Plain(net.parameters(), {{}})
    """
    report = check(script(net=net, optimizer=optimizer, loader=ONE_BATCH), steps=2)
    assert [finding.cause for finding in report.findings] == ["update-differs"] * (verdict == "different")
    assert report.verdict == verdict


def test_an_optimizer_that_draws_is_not_checked(check):
    optimizer = """
        class Noisy(torch.optim.Optimizer):
            @torch.no_grad()
            def step(self):
                for p in self.param_groups[0]["params"]:
                    p -= 0.1 * p.grad + 0.01 * torch.randn_like(p)
        optimizer = Noisy(net.parameters(), {})
        torch.manual_seed(world)
    """
    assert_not_checked(check(script(optimizer=optimizer)), "the optimizer draws random numbers")


def by_hand(update, **parts):
    step = f"with torch.no_grad():\n    for i, p in enumerate(net.parameters()):\n        {update}"
    return script(**{"optimizer": "", "backward": "net.zero_grad()\nloss.backward()", "step": step, **parts})


BARE = "model = net"
ADAM = "m[i].lerp_(p.grad, 0.1); v[i].lerp_(p.grad**2, 0.01); p -= 0.01 * m[i] / (v[i].sqrt() + 1e-8)"
SOUND_BY_HAND = {
    "in place": by_hand("p -= 0.1 * p.grad"),
    "assigned": by_hand("p.data = p.data - 0.1 * p.grad"),
    "Adam": by_hand(ADAM, before="m, v = ([torch.zeros_like(p) for p in net.parameters()] for _ in 'mv')"),
    "summed, and divided in the update": by_hand("dist.all_reduce(p.grad); p -= 0.1 * p.grad / world", wrap=BARE),
    "reduced in a copy": by_hand("g = p.grad / world; dist.all_reduce(g); p -= 0.1 * g", wrap=BARE),
    "at a rate that grows with the batch": by_hand("p -= 0.05 * world * p.grad"),
    "with noise": by_hand(
        "p -= 0.1 * p.grad", before=OWN_SEED, loss="loss = F.cross_entropy(model(x + torch.randn_like(x)), y)"
    ),
    "in one flat buffer": by_hand(
        "p -= 0.1 * p.grad",
        wrap="nn.utils.vector_to_parameters(torch.randn(244) / 4, net.parameters())\nmodel = DDP(net)",
    ),
    "with no loader": by_hand("p -= 0.1 * p.grad", before=OWN_SEED, **no_loader("torch.randint(96, (8,))")),
    "from autograd.grad": by_hand(
        "g = found[i] / world; dist.all_reduce(g); p -= 0.1 * g",
        wrap=BARE,
        backward="found = torch.autograd.grad(loss, list(net.parameters()))",
    ),
}
BACKWARD = "net.zero_grad()\nloss.backward()  # here"
FAULTS_BY_HAND = {
    "gradient-not-synced/never reduced": by_hand("p -= 0.1 * p.grad", wrap=BARE, backward=BACKWARD),
    "gradient-scale/summed": by_hand("dist.all_reduce(p.grad); p -= 0.1 * p.grad  # here", wrap=BARE, loader=ONE_BATCH),
    "update-differs/divided again": by_hand("p -= 0.1 * p.grad / world  # here", wrap=BARE, reduce=AVERAGE),
    "update-differs/5% off": by_hand("p -= (0.095 + 0.005 * world) * p.grad  # here", loader=ONE_BATCH),
}


@pytest.mark.parametrize("name", SOUND_BY_HAND)
def test_a_sound_update_by_hand_is_the_same(check, name):
    report = check(SOUND_BY_HAND[name])
    assert_sound(report)
    assert report.steps_compared >= 12


@pytest.mark.parametrize("name", FAULTS_BY_HAND)
def test_a_fault_is_found_with_no_optimizer(check, name):
    assert_found(check(FAULTS_BY_HAND[name]), name.partition("/")[0])


def test_a_summed_gradient_is_found_where_each_rank_updates_its_share_with_adam(check):
    text = script(
        wrap="model = net",
        optimizer="optimizer = torch.optim.Adam(list(net.parameters())[rank::world])",
        backward="net.zero_grad()\nloss.backward()",
        reduce="for p in net.parameters():\n    dist.all_reduce(p.grad)  # here",
        step="optimizer.step()\nfor i, p in enumerate(net.parameters()):\n    dist.broadcast(p.data, i % world)",
    )
    assert_found(check(text), "gradient-scale")
