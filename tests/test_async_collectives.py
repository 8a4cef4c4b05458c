"""Gradients that the script reduces with `async_op=True`. A fault is at `# here`."""

import pytest
from scripts import script

REDUCE = """
works = [dist.all_reduce({}, async_op=True) for p in net.parameters()]  {}
for work in works:
    work.wait()
"""
SOUND = {
    "all started, then all awaited": dict(reduce=REDUCE.format("p.grad.div_(world)", "")),
    "started inside the backward pass": dict(
        before="""
            works = []
            def start(p):
                works.append(dist.all_reduce(p.grad.div_(world), async_op=True))
            for p in net.parameters():
                p.register_post_accumulate_grad_hook(start)
        """,
        reduce="while works:\n    works.pop().wait()",
    ),
}
BACKWARD = "optimizer.zero_grad()\nloss.backward()  # here"
FAULTS = {
    "gradient-scale/summed and never divided": dict(reduce=REDUCE.format("p.grad", "# here")),
    "gradient-not-synced/a copy is reduced": dict(backward=BACKWARD, reduce=REDUCE.format("p.grad / world", "")),
    "gradient-not-synced/reduced after the step": dict(
        backward=BACKWARD, step="optimizer.step()" + REDUCE.format("p.grad.div_(world)", "")
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_reduction_that_is_awaited_is_the_same(check, name):
    report = check(script(wrap="model = net", **SOUND[name]))
    assert (report.verdict, report.findings) == ("same", ()), report.reason + report.script_output


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_and_located(check, name):
    report = check(script(wrap="model = net", **FAULTS[name]))
    assert report.verdict == "different", report.reason + report.script_output
    assert [finding.cause for finding in report.findings] == [name.partition("/")[0]]
    assert "# here" in report.findings[0].locations[0].text
