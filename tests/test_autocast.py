"""Scripts that fail with autocast off."""

import pytest
from scripts import script
from verdicts import assert_found, assert_sound

UNDER = "with torch.autocast('cpu', torch.bfloat16):\n    {}\nloss = F.cross_entropy(out.float(), y{})  # here"
NEEDS_IT = {
    "inputs that it casts": dict(forward="out = model(x.bfloat16())"),
    "data in half precision": dict(data="dataset = TensorDataset(torch.from_numpy(X.numpy().astype('f2')), Y)"),
    "a test that it is on": dict(forward="assert torch.is_autocast_enabled('cpu'); out = model(x)"),
    "a test of the output's type": dict(forward="out = model(x); assert out.dtype == torch.bfloat16"),
}
WEIGHTS = ", weight=torch.tensor([1, 1.2, 0.9, 1])"


def needing(forward="out = model(x)", weights="", **parts):
    return script(loss=UNDER.format(forward, weights), **parts)


@pytest.mark.parametrize("name", NEEDS_IT)
def test_it_is_compared_in_float32(check, name):
    assert_sound(check(needing(**NEEDS_IT[name])), "updates")
    assert_found(check(needing(**NEEDS_IT[name], weights=WEIGHTS)), "loss-weighting")


def test_a_script_that_float32_does_not_satisfy_keeps_its_autocast(check):
    forward = "out = model(x); assert out.element_size() == 2"
    report = check(needing(forward))
    assert_sound(report)
    assert any("half-precision" in entry for entry in report.not_checked)
    assert_found(check(needing(forward, weights=") * (world")), "gradient-scale")
