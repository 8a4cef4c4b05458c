"""Each way of splitting a model, correct and with each of its planted faults. The fault is at `# here`."""

import oracle
import pytest
from split_scripts import LAYOUTS, split_script
from verdicts import assert_found, assert_sound

pytestmark = pytest.mark.forks
# The first fault of each layout is its own. `benchmarks/mutation.py split` tries more seeds.
FAULTS = [
    pytest.param(layout, cause, marks=[pytest.mark.slow] * (index > 0), id=f"{layout.__name__}-{cause}")
    for layout, causes in LAYOUTS.items()
    for index, cause in enumerate(causes)
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_correct_script_takes_one_devices_step(check, layout):
    correct = split_script(layout, seed=1)
    report = check(correct.text, n=correct.num_ranks, steps=5)
    assert_sound(report, in_order="gradients against one device")
    assert any(entry.startswith("updates") for entry in report.checked), report.not_checked


@pytest.mark.parametrize(("layout", "cause"), FAULTS)
def test_a_planted_fault_is_named_and_located(check, layout, cause):
    planted = split_script(layout, seed=1, cause=cause)
    assert_found(check(planted.text, n=planted.num_ranks, steps=5), cause)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_plain_runs_agree_with_one_device_unless_a_fault_is_planted(layout):
    assert oracle.distance_of_predictions(split_script(layout, seed=1)) < oracle.MATTERS
    for cause in LAYOUTS[layout]:
        assert oracle.distance_of_predictions(split_script(layout, seed=1, cause=cause)) > oracle.MATTERS, cause
