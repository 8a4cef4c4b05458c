"""The smallest faults that a check finds. The manual puts a tensor's tolerance at 5e-5 of its norm."""

import pytest
from scripts import script

SCALED = "optimizer.zero_grad()\n(loss * (1 + {})).backward()"
SMALL_FAULTS = {
    "gradient-scale/by a thousandth": dict(backward=SCALED.format("1e-3 * (world - 1)")),
    "gradient-scale/by four tolerances": dict(backward=SCALED.format("2e-4 * (world - 1)")),
    "loss-weighting/by a thousandth each way": dict(backward=SCALED.format("1e-3 * (2 * rank + 1 - world)")),
}


@pytest.mark.parametrize("name", SMALL_FAULTS)
def test_a_small_fault_is_found_at_the_first_step(check, name):
    report = check(script(**SMALL_FAULTS[name]), steps=4)
    assert report.verdict == "different", report.reason + report.script_output
    assert [(f.cause, f.step, f.confirmed) for f in report.findings] == [(name.partition("/")[0], 1, True)]


def test_a_thousandth_in_one_small_tensor_is_found_and_the_tensor_named(check):
    report = check(script(reduce="net[2].bias.grad *= 1 + 1e-3 * (world - 1)"), steps=4)
    assert [(f.cause, f.subjects) for f in report.errors] == [("gradient-scale", ("2.bias",))]
    assert "1.001 times" in report.errors[0].message


def test_a_difference_as_small_as_rounding_is_the_same(check):
    report = check(script(backward=SCALED.format("1e-6 * (world - 1)")), steps=4)
    assert (report.verdict, report.findings) == ("same", ())
