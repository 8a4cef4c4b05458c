"""Gradients that the script reduces with `async_op=True`. A fault is at `# here`."""

import pytest
from scripts import script
from verdicts import assert_found, assert_not_checked, assert_sound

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


START = "works = [dist.all_reduce(p.grad.div_(world), async_op=True) for p in net.parameters()]\n"
WAIT = "for work in works:\n    work.wait()"
LOGGED = "total = loss.detach().clone()\nwork = dist.all_reduce(total, async_op=True)\n"
RACES = {
    "never awaited": dict(reduce=START, step="optimizer.step()  # here"),
    "only the last is awaited": dict(reduce=START + "works[-1].wait()", step="optimizer.step()  # here"),
    "clipped before the wait": dict(reduce=START + "nn.utils.clip_grad_norm_(net.parameters(), 9)  # here\n" + WAIT),
    "read as a list": dict(reduce=START + WAIT + "\n" + LOGGED + "total.tolist()  # here\nwork.wait()"),
    "what is sent is overwritten": dict(
        reduce=START + WAIT,
        step="""
            optimizer.step()
            work = dist.all_gather([torch.empty_like(x) for _ in range(world)], x, async_op=True)
            x.zero_()  # here
            work.wait()
        """,
    ),
}
NO_RACES = {
    "a barrier": dict(reduce=START + "dist.barrier()"),
    "polled": dict(reduce=START + "while not all([work.is_completed() for work in works]):\n    pass"),
    "awaited after other work": dict(reduce=START + WAIT + "\n" + LOGGED, step="optimizer.step()\nwork.wait()"),
    "each part of a buffer in turn": dict(
        reduce="""
            flat = torch.cat([p.grad.flatten() for p in net.parameters()]) / world
            parts = flat.split([p.numel() for p in net.parameters()])
            works = [dist.all_reduce(part, async_op=True) for part in parts]
            for work, part, p in zip(works, parts, net.parameters()):
                work.wait()
                p.grad.copy_(part.view_as(p))
        """
    ),
    "the source of a broadcast reads its own": dict(
        reduce=START + WAIT,
        step="optimizer.step()\nwork = dist.broadcast(y, 0, async_op=True)\nrank or y.sum()\nwork.wait()",
    ),
}


@pytest.mark.parametrize("name", RACES)
def test_a_use_before_the_wait_is_a_race(check, name):
    assert_found(check(script(wrap="model = net", **RACES[name])), "collective-race")


@pytest.mark.parametrize("name", NO_RACES)
def test_any_way_of_waiting_is_no_race(check, name):
    assert_sound(check(script(wrap="model = net", **NO_RACES[name])))


@pytest.mark.parametrize(
    "reduce",
    [
        START + "torch.futures.wait_all([work.get_future() for work in works])",
        "dist.all_reduce_coalesced([p.grad.div_(world) for p in net.parameters()], async_op=True).wait()",
    ],
    ids=["asked for", "returned"],
)
def test_a_wait_through_a_future_is_not_checked(check, reduce):
    assert_not_checked(check(script(wrap="model = net", reduce=reduce)), "through a future")
