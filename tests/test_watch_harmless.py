"""`watch` leaves a healthy job as it is, whatever its habits, and still sees a fault among them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from scripts import script
from test_watch import AT_STEP_5, COUNTED, FAULTS, TORCHRUN, watch

from samestep.render.json import from_json

pytestmark = pytest.mark.forks
STOP = {"on_fault": "stop"}
PROBE = """
    {when}:
            probe = nn.Linear(16, 4)
            side = torch.optim.SGD(probe.parameters(), 0.1)
            for _ in range(5):
                side.zero_grad()
                F.cross_entropy(probe(net[0](x).detach()), y).backward()
                side.step()
"""
DROPS_A_NAN = {
    "loss": f"loss = F.cross_entropy(model(x / (not ({AT_STEP_5}))), y)",
    "step": "if nn.utils.clip_grad_norm_(net.parameters(), 1.0).isfinite():\n    optimizer.step()",
}


@pytest.mark.parametrize("when", ["if rank == 0", "if True"])
def test_a_linear_probe_on_the_side_is_no_part_of_the_job(when):
    report = watch(2, STOP, epoch_end=PROBE.format(when=when))
    assert (report.verdict, report.findings, report.steps_compared) == ("same", (), 18)
    assert "optimizers that only some ranks use" in "".join(report.not_checked)


def test_a_probe_before_the_first_step_is_no_part_of_it_either():
    before = "x, y = X, Y\n" + PROBE.format(when="if rank == 0").strip() + "\ndist.barrier()"
    report = watch(2, STOP, before=before)
    assert (report.verdict, report.findings, report.steps_compared) == ("same", (), 18)


def test_a_drift_is_still_found_beside_a_probe():
    step = "optimizer.step()\nif rank == 1 and len(seen) == 9:\n    net[2].weight.data += 1"
    (finding,) = watch(epoch_end=PROBE.format(when="if rank == 0"), step=step).findings
    assert (finding.cause, finding.ranks, finding.step) == ("state-not-synced", (1,), 10)


def test_a_nan_that_all_ranks_skip_is_a_warning_and_stops_nothing():
    report = watch(2, STOP, **DROPS_A_NAN)
    (finding,) = report.findings
    assert (finding.cause, finding.severity, report.steps_compared, report.folder) == ("non-finite", "warning", 17, "")
    assert "stay finite" not in "".join(finding.notes)


def test_a_nan_that_gets_through_is_an_error_though_earlier_ones_were_skipped():
    step = DROPS_A_NAN["step"].replace("if ", "if len(seen) > 9 or ") + "\ntime.sleep(0.1)"
    loss = DROPS_A_NAN["loss"].replace("len(seen) == 5", "len(seen) in (2, 14)")
    (finding,) = watch(2, loss=loss, step=step).findings
    assert (finding.cause, finding.severity, finding.step) == ("non-finite", "error", 13)


def test_a_scaler_s_overflow_is_no_fault_in_a_second_optimizer_either():
    report = watch(
        2,
        STOP,
        optimizer="optimizer, second = (torch.optim.SGD(net[i].parameters(), 0.1) for i in (0, 2))",
        before='scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-30)\n'
        "net[2].bias.register_hook(lambda g: g * 99)",
        loss="loss = F.cross_entropy(model(x), y) / 2",
        backward="net.zero_grad()\nscaler.scale(loss).backward()",
        step="scaler.step(optimizer)\nscaler.step(second)\nscaler.update()",
        after="assert scaler.get_scale() < 2.0**127",
    )
    assert (report.verdict, report.findings, report.folder) == ("same", (), "")


def test_a_rank_that_dies_is_not_taken_for_an_error_of_ours(cli):
    backward = f"""
        if {AT_STEP_5}:
            os._exit(0)
        try:
            loss.backward()
        except RuntimeError:
            os.write(2, b"the job saw it")
            os._exit(0)
    """
    Path("train.py").write_text(
        script(**{**COUNTED, "start": 'seen = []\ndist.init_process_group("gloo")'}, backward=backward)
    )
    printed = cli("watch", *TORCHRUN, "train.py").stderr
    assert "the job saw it" in printed and "error of its own" not in printed


def test_neither_earlier_batches_nor_finished_models_are_held():
    before = """
        import gc, weakref
        batches = [weakref.ref(x) for _ in range(10) for x, y in loader]
    """
    after = """
        batches += [weakref.ref(x) for _ in range(10) for x, y in loader]
        finished = weakref.ref(net)
        del net, model, optimizer, loss
        gc.collect()
        assert finished() is None and sum(batch() is not None for batch in batches) <= 4
    """
    wrap = "net.register_buffer('level', torch.ones(()))\nmodel = DDP(net)"
    assert watch(2, wrap=wrap, before=before, after=after).verdict == "same"


# As on a GPU: the host goes on past the collective, and a scan that is queued behind it is ready only when it is.
STREAM = """
    from samestep.watching.torch import hooks
    ahead, real_scan = [], hooks.scan
    def queued_scan(*args, **kwargs):
        result, earlier = real_scan(*args, **kwargs), list(ahead)
        def synchronize():
            while not all(work.is_completed() for work in earlier):
                time.sleep(0.05)
            return result()
        return synchronize
    hooks.scan = queued_scan
"""


def test_a_hang_is_named_though_a_scan_waits_behind_the_collective():
    report = watch(
        2,
        {"hang_seconds": 2},
        before=STREAM,
        wrap="model = net",
        optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0)",
        loss=f"time.sleep(5 * ({AT_STEP_5}))\nloss = model(x).square().mean()",
        reduce="net.zero_grad(set_to_none=False)\nahead.append(dist.all_reduce(torch.ones(4), async_op=True))",
        step="optimizer.step()\nahead[-1].wait()",
    )
    assert [(finding.cause, finding.ranks) for finding in report.errors] == [("idle-rank", (1,))]


# CUDA refuses these calls from any thread during a capture, and the capture is then lost.
CAPTURE = """
    from samestep.watching.torch import hooks, unseen
    capturing, touched, real_scan = [], [], hooks.scan
    torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: bool(capturing)
    def scan(*args, **kwargs):
        touched.extend(capturing)
        result = real_scan(*args, **kwargs)
        return lambda: (touched.extend(capturing), result())[1]
    hooks.scan = scan
    begin, end = (entry.around for entry in unseen.patches())
"""


def test_nothing_touches_the_device_while_a_graph_is_captured():
    report = watch(
        2,
        before=CAPTURE,
        loss="if len(seen) == 3:\n    begin(capturing.append, 1)\nloss = F.cross_entropy(model(x), y)",
        step="optimizer.step()\nif capturing:\n    time.sleep(1.2)\n    end(capturing.clear)",
        after="assert not touched",
    )
    assert (report.verdict, report.findings, report.steps_compared) == ("same", (), 17)
    assert "CUDA graph" in "".join(report.not_checked)


@pytest.mark.slow
@pytest.mark.versions
def test_ranks_that_count_their_restarts_differently_still_meet():
    parts = {**FAULTS["a flipped bit"][0], **COUNTED, "start": 'seen = []\ndist.init_process_group("gloo")'}
    Path("train.py").write_text(script(**parts))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "samestep", "watch", "--json"]
    jobs = [
        subprocess.Popen(
            [*command, f"{rank}.json", "python", "train.py"],
            env={**shared, "RANK": rank, "TORCHELASTIC_RESTART_COUNT": rank, "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in "01"
    ]
    assert [job.wait(120) for job in jobs] == [0, 0]
    assert [finding.cause for finding in from_json(Path("0.json").read_text()).errors] == ["state-not-synced"]


@pytest.mark.slow
def test_a_fault_after_a_restart_is_found_though_the_store_outlives_it(cli):
    restarted = "os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'"
    step = f"optimizer.step()\ntime.sleep(0.1)\nif {AT_STEP_5}:\n    assert {restarted}\n    net[2].weight.data += 1"
    start = (
        "seen = []\nstore = dist.TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))\n"
        f"dist.init_process_group('gloo', store=dist.PrefixStore(str({restarted}), store),"
        " rank=int(os.environ['RANK']), world_size=2)"
    )
    Path("train.py").write_text(script(**{**COUNTED, "start": start}, step=step))
    done = cli("watch", "--json", "report.json", *TORCHRUN, "--max-restarts=1", "train.py")
    assert done.returncode == 0, done.stderr
    assert [finding.cause for finding in from_json(Path("report.json").read_text()).errors] == ["state-not-synced"]


OWN_NET = """
    class Net(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias).tanh()
    net = Net(10, 4)
"""
COMPILED = {
    "around the wrapper": dict(net=OWN_NET, wrap="model = torch.compile(DDP(net), backend='eager')"),
    "inside it": dict(wrap="model = DDP(torch.compile(net, backend='eager', fullgraph=True))"),
    "the update": dict(before="update = torch.compile(lambda: optimizer.step(), backend='eager')", step="update()"),
}
COUNT_GRAPHS = """
    counters = torch._dynamo.utils.counters
    if rank == 0:
        print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPILED)
def test_compiled_code_gets_no_new_graph_break(name, cli):
    Path("train.py").write_text(script(**COMPILED[name], after=COUNT_GRAPHS))
    plain = subprocess.run([*TORCHRUN, "train.py"], capture_output=True, text=True)
    done = cli("watch", *TORCHRUN, "train.py")
    (num_graphs, num_breaks), (watched_graphs, watched_breaks) = (map(int, run.stdout.split()) for run in (plain, done))
    assert watched_graphs == num_graphs > 0
    assert watched_breaks <= num_breaks
    assert done.stderr.count("Warning") == plain.stderr.count("Warning"), done.stderr
    assert done.stderr.endswith("samestep: same: 18 steps compared, no error found\n")
