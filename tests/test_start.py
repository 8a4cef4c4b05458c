"""The first weights, against one device's."""

import pytest
from scripts import script
from verdicts import assert_found, assert_not_checked, assert_sound

WRAPPED_ON_RANKS = "model = DDP(net) if world > 1 else net"
IN_MEMORY = "weights = {'0.weight': torch.randn(16, 10)}\n"
IN_A_FILE = "torch.save({'0.weight': torch.randn(16, 10)}, f'{rank}.pt')\nweights = torch.load(f'{rank}.pt')\n"
BY_NAME = """
for name, p in model.named_parameters():
    if name in weights:
        p.data.copy_(weights[name])  # here
"""
LOST = {
    "a state dict that is not strict": IN_A_FILE + "model.load_state_dict(weights, strict=False)  # here",
    "copied by name": IN_MEMORY + BY_NAME,
    "from NumPy": "weights = {'0.weight': torch.from_numpy(np.linspace(-1, 1, 160).reshape(16, 10))}" + BY_NAME,
    "some rows of it": IN_MEMORY + BY_NAME.replace("p.data.copy_(weights[name])", "p.data[:8].copy_(torch.eye(8, 10))"),
    "a last layer that is zeroed by name": "weights = {'2.weight': torch.zeros(4, 16)}" + BY_NAME,
}
NET = "net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))"
SOUND = {
    "loaded before the wrap": dict(net=f"{NET}\n{IN_A_FILE}net.load_state_dict(weights, strict=False)"),
    "loaded on rank 0, and spread": dict(
        net=f"{NET}\n{IN_A_FILE}if not rank:\n    net.load_state_dict(weights, False)"
    ),
    "a seed that follows the world size": dict(net=f"torch.manual_seed(world)\n{NET}"),
    "another orthogonal start": dict(net=f"torch.manual_seed(world)\n{NET}\nnn.init.orthogonal_(net[0].weight)"),
}


@pytest.mark.parametrize("name", LOST)
def test_weights_that_only_one_device_loads_are_found(check, name):
    finding = assert_found(check(script(wrap=WRAPPED_ON_RANKS, before=LOST[name])), "init-differs")
    assert len(finding.subjects) == 1


@pytest.mark.parametrize("name", SOUND)
def test_a_loaded_or_random_start_is_no_fault(check, name):
    report = check(script(wrap=WRAPPED_ON_RANKS, **SOUND[name]))
    assert_sound(report, "initial weights")
    assert not any("only one device loads" in entry for entry in report.not_checked)


def test_a_start_of_unknown_origin_is_not_checked(check):
    net = f"{NET}\nnet[0].weight.data.copy_(torch.from_numpy(np.random.randn(16, 10)))"
    assert_not_checked(check(script(net=net)), "0.weight start otherwise on one device")
