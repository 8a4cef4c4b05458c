"""`samestep watch` on real ranks, with faults injected into a running job."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from forking import start_server
from ranks import run_ranks
from scripts import AVERAGE, OWN_SEED, script

from samestep.recording.events import Collective, LibraryLine, Site
from samestep.render.json import from_json
from samestep.watching import messages
from samestep.watching.cadence import Cadence

LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
TORCHRUN = ["torchrun", *LOOPBACK, "--nproc-per-node=2"]
AT_STEP_5 = "rank == 1 and len(seen) == 5"
COUNTED = {"start": "seen = []", "batches": "for x, y in loader:\n        seen.append(0)"}
NORMALISED = "net = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 4))"
# Below our own kernel, where a faulty transport would be.
CORRUPT = """
    library, cpu = torch.library.Library("c10d", "IMPL"), torch.library.get_kernel("c10d::allreduce_", "CPU")
    def all_reduce(keys, tensors, *args):
        result = cpu.call_boxed(keys, tensors, *args)
        dist.Work.unbox(result[1]).wait()
        if {}:
            tensors[0].data[64:128] = 0
        return result
    library.impl("allreduce_", all_reduce, "CPU", with_keyset=True)
"""
PRINT_BITS = (
    'print("bits", nn.utils.parameters_to_vector(net.parameters()).detach().numpy().tobytes().hex()) '
    "if rank == 0 else 0"
)


def watched_rank(text, folder, options):
    from samestep.watching import start
    from samestep.watching.settings import Settings

    os.chdir(folder)
    os.environ["XDG_STATE_HOME"] = folder
    Path(f"train{os.getpid()}.py").write_text(text)
    start._arm(Settings(log=f"{folder}/log.jsonl", report=f"{folder}/report.json", **options))
    exec(compile(text, f"{folder}/train{os.getpid()}.py", "exec"), {})


def watch(num_ranks=3, options=None, **parts):
    start_server("torch")
    run_ranks(num_ranks, watched_rank, script(**{**COUNTED, **parts}), os.getcwd(), options or {})
    return from_json(Path("report.json").read_text())


FAULTS = {
    "a flipped bit": (
        dict(step=f"optimizer.step()\nif {AT_STEP_5}:\n    net[2].weight.data.view(torch.int32)[1, 3] ^= 1"),
        ("state-not-synced", (1,), 6, "2.weight"),
    ),
    "a corrupt reduction on one rank": (
        dict(before=CORRUPT.format(AT_STEP_5)),
        ("collective-corrupt", (1,), 5, "all_reduce"),
    ),
    "a corrupt reduction on all": (
        dict(before=CORRUPT.format("len(seen) == 5")),
        ("collective-corrupt", (0, 1, 2), 5, "all_reduce"),
    ),
    "a NaN in a layer": (
        dict(before=f"net[0].register_forward_hook(lambda m, x, out: out.sqrt() if {AT_STEP_5} else out)"),
        ("non-finite", (1,), 5, "0"),
    ),
    "an overflow in a normalisation's own figures": (
        dict(
            net="net = nn.Sequential(nn.Linear(10, 16), nn.LayerNorm(16), nn.Linear(16, 4))",
            before=f"net[0].register_forward_hook(lambda m, x, out: out.sign() * 3e38 if {AT_STEP_5} else out)",
        ),
        ("non-finite", (1,), 5, "1"),
    ),
    "a NaN in the backward pass": (
        dict(before=f"net[1].register_full_backward_hook(lambda m, g, _: (g[0] / 0,) if {AT_STEP_5} else None)"),
        ("non-finite", (1,), 5, "0"),
    ),
    "another start": (
        dict(before="if rank == 2:\n    nn.init.zeros_(net[0].bias)"),
        ("init-differs", (2,), 1, "0.bias"),
    ),
    "no reduction": (dict(wrap="model = net"), ("gradient-not-synced", (0, 1, 2), 1, "0.weight")),
    "a buffer of its own": (
        dict(
            wrap='net.register_buffer("centre", torch.zeros(10))\nmodel = DDP(net)',
            reduce="net.centre.lerp_(x.mean(0), 0.1)",
        ),
        ("state-not-synced", (0, 1, 2), 1, "centre"),
    ),
    "another rate": (
        dict(reduce=f"if {AT_STEP_5}:\n    optimizer.param_groups[0]['lr'] /= 2"),
        ("hyperparameter-differs", (1,), 5, "lr"),
    ),
    "a skipped step": (dict(reduce=f"if {AT_STEP_5}:\n    continue"), ("step-skipped", (1,), 5, None)),
    "a flipped bit in the second of two models": (
        dict(
            wrap="head = nn.Sequential(nn.Linear(4, 4))\nmodel, wrapped_head = DDP(net), DDP(head)",
            optimizer="optimizer = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.1)",
            loss="loss = F.cross_entropy(wrapped_head(model(x)), y)",
            step=f"optimizer.step()\nif {AT_STEP_5}:\n    head[0].weight.data.view(torch.int32)[1, 3] ^= 1",
        ),
        ("state-not-synced", (1,), 6, "Sequential#2.0.weight"),
    ),
    "the same batches": (
        dict(loader="loader = DataLoader(dataset, 24)", epoch=""),
        ("data-duplicated", (0, 1, 2), 1, None),
    ),
    "a huge gradient": (
        dict(loss="loss = F.cross_entropy(model(x), y) * (1 if rank == 2 else 1e-4)"),
        ("gradient-outlier", (2,), 1, None),
    ),
    "no gradient": (dict(loss="loss = F.cross_entropy(model(x), y) * (rank != 1)"), ("idle-rank", (1,), 1, None)),
    "a slow rank": (
        dict(loss="time.sleep(0.3 * (rank == 1))\nloss = F.cross_entropy(model(x), y)"),
        ("idle-rank", (1,), 1, None),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_named_once_with_its_rank_and_step(name):
    parts, (cause, ranks, step, subject) = FAULTS[name]
    (finding,) = watch(**parts).findings
    assert (finding.cause, finding.ranks, finding.step) == (cause, ranks, step)
    assert subject is None or subject in finding.subjects
    assert Path(f"log.{cause}.jsonl").read_text()


def test_a_nan_between_checks_is_still_caught_where_it_was_born():
    loss = "loss = F.cross_entropy(model(x), y) / (rank != 1 or len(seen) != 33)"
    (finding,) = watch(
        data="dataset = TensorDataset(X.repeat(4, 1), Y.repeat(4))", loss=loss, options={"every": 64}
    ).findings
    assert (finding.cause, finding.ranks, finding.step) == ("non-finite", (1,), 33)


def test_a_stalled_rank_is_named_with_every_ranks_stack():
    loss = f"time.sleep(5 * ({AT_STEP_5}))\nloss = F.cross_entropy(model(x), y)"
    (finding,) = watch(loss=loss, options={"hang_seconds": 2}).findings
    assert (finding.cause, finding.severity, finding.ranks) == ("idle-rank", "error", (1,))
    assert "time.sleep" in finding.locations[0].text
    assert [note[:12] for note in finding.notes] == [f"rank {rank} is at" for rank in range(3)]


SOUND = {
    "BatchNorm of each rank's own": dict(net=NORMALISED, before=OWN_SEED),
    "a scaler that skips": dict(
        before='scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-30)',
        loss=(
            "loss = 100 * F.cross_entropy(model(x), "
            "y) * 1e-2 + (100 * net[0].weight - 100 * net[0].weight.detach()).sum()"
        ),
        backward="optimizer.zero_grad()\nscaler.scale(loss).backward()",
        step="scaler.step(optimizer)\nscaler.update()",
    ),
    "reduced by hand": dict(wrap="model = net", reduce=AVERAGE),
    "FSDP2": dict(wrap="from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net)"),
    "weights averaged": dict(
        wrap="model = net",
        step="optimizer.step()\nfor p in net.parameters():\n    dist.all_reduce(p.data)\n    p.data /= world",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_job_raises_nothing(name):
    report = watch(**SOUND[name])
    assert (report.verdict, report.findings, report.steps_compared) == ("same", (), 12)


def test_a_failure_of_ours_does_not_harm_the_job():
    report = watch(
        reduce=(
            f"if {AT_STEP_5}:\n    import samestep.watching.torch.hooks\n    samestep.watching.torch.hooks.scan = None"
        )
    )
    assert (report.verdict, report.reason) == ("inconclusive", "watching failed on rank 1")


def test_the_job_keeps_its_bits_output_and_exit_code(cli):
    # Some versions of gloo greet from every rank, in any order, so that goes to stderr.
    start = 'stdout = os.dup(1)\nos.dup2(2, 1)\ndist.init_process_group("gloo")\nos.dup2(stdout, 1)'
    Path("train.py").write_text(
        script(start=start, net=NORMALISED, after=f"{PRINT_BITS}\nsys.exit(3 * (rank == 0) * (len(sys.argv) > 1))")
    )
    plain = subprocess.run([*TORCHRUN, "train.py"], capture_output=True, text=True)
    done = cli(
        "watch", "--json", "report.json", "--html", "report.html", "--tensorboard", "board", *TORCHRUN, "train.py"
    )
    assert (done.returncode, done.stdout) == (0, plain.stdout), done.stderr
    assert done.stderr.endswith("samestep: same: 18 steps compared, no error found\n")
    rows = [json.loads(line) for line in Path("samestep-watch.jsonl").read_text().splitlines()]
    assert len(rows) == 36 and set(rows[0]) == {"step", "rank", "loss", "grad_norm", "local_grad_norm", "lr", "seconds"}
    assert any(b"loss/rank 1" in path.read_bytes() for path in Path("board").iterdir())
    assert "<polyline" in Path("report.html").read_text()
    assert cli("watch", "python", "-c", "exit(7)").returncode == 7


def test_one_line_turns_it_on_and_stops_a_job_that_would_hang():
    Path("train.py").write_text(
        script(before='import samestep\nsamestep.watch(on_fault="stop")', epoch_end="if rank == 1:\n    dist.barrier()")
    )
    done = subprocess.run([*TORCHRUN, "train.py"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr.count("error[collective-mismatch]: rank 1 calls barrier") == 1


def test_the_first_steps_are_always_checked_and_then_only_what_the_budget_allows():
    def checked_steps(cost, seconds):
        cadence, steps = Cadence(None), [1]
        for step in range(1, 5000):
            cadence.spent(cost * (step == steps[-1]))
            steps += [step + 1] * cadence.next_is_checked(step, step == steps[-1], seconds + cost * (step == steps[-1]))
        return steps

    assert len(checked_steps(0.001, 0.2)) == 5000
    rare = checked_steps(0.001, 0.001)
    assert rare[:20] == list(range(1, 21))
    assert 25 < len(rare) - 20 <= 0.01 * 5000
    assert {step % 2 for step in rare[20:]} == {0, 1}


def test_the_log_and_the_curves_stay_bounded(workspace, monkeypatch):
    from samestep.watching import journal
    from samestep.watching.messages import StepFacts, StepSummary
    from samestep.watching.settings import Settings

    monkeypatch.setattr(journal, "MAX_LOG_BYTES", 20_000)
    book = journal.Journal(Settings(log="log.jsonl", report="report.json"), 1, {}, ())
    for step in range(20_000):
        summary = StepSummary(step, StepFacts(seconds=0.1), loss=1.0, grad_norm=1.0, local_grad_norm=1.0, digests={})
        book.log(0, summary)
        book.checked([summary])
        if step % 100 == 99:
            book.publish([], step, [], final=True)
    assert sum(path.stat().st_size for path in workspace.iterdir()) < 100_000


def test_a_message_arrives_as_it_was_sent():
    site = Site("train.py", 3, LibraryLine("accelerate 1.0", "accelerator.py", 7))
    facts = messages.StepFacts(settings=({"lr": 0.1},), site=site)
    summary = messages.StepSummary(1, facts, math.inf, 1.0, None, {"weights": "ab"})
    tables = {"weights": (messages.TensorFigures("Net:bias", 2**64 - 1, 0.5),)}
    details = messages.StepDetails(summary, tables, (), messages.NanOrigin("sqrt", "Net:0"))
    call = Collective(1, "0", (0, 1), 4, "barrier", 0, "", site)
    position = messages.Position((call,), True, (messages.Frame("train.py", 3, "main"),), False)
    status = messages.Status((summary,), answer=messages.Answer(1, (details,)), position=position)
    assert messages.decode(messages.encode(status)) == status


@pytest.fixture
def two_machines():
    names = [f"samestep{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("network namespaces cannot be made here")
    try:
        commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer wire netns {names[1]}"]
        for host, name in enumerate(names, start=1):
            commands += [
                f"-n {name} addr add 10.77.0.{host}/24 dev wire",
                f"-n {name} link set wire up",
                f"-n {name} link set lo up",
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)

        def run(before, *after):
            """The same job on both, each in a folder of its own."""
            jobs = []
            for node, name in enumerate(names):
                Path(name).mkdir(exist_ok=True)
                launch = (
                    f"torchrun --nnodes=2 --node-rank={node} --master-addr=10.77.0.1 --local-addr=10.77.0.{node + 1}"
                )
                # No name server can be reached from here, so torch must not ask one.
                private = 'mount --bind /dev/null /etc/resolv.conf; GLOO_SOCKET_IFNAME=wire exec "$@"'
                argv = [
                    "ip",
                    "netns",
                    "exec",
                    name,
                    "sh",
                    "-c",
                    private,
                    "-",
                    *before,
                    *launch.split(),
                    *map(str, after),
                ]
                jobs.append(
                    subprocess.Popen(argv, cwd=name, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
                )
            try:
                return [job.communicate(timeout=200)[0] for job in jobs]
            finally:
                for job in jobs:
                    job.terminate()

        yield run
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def test_across_two_machines_with_no_shared_folder(two_machines, workspace):
    parts = {**FAULTS["a flipped bit"][0], **COUNTED, "start": 'seen = []\ndist.init_process_group("gloo")'}
    Path("train.py").write_text(script(**parts))
    first, second = two_machines([sys.executable, "-m", "samestep", "watch"], workspace / "train.py")
    assert "error[state-not-synced]: 2.weight is no longer the same" in first, first + second
    assert "the report is on rank 0's" in second


@pytest.mark.slow
def test_towers_and_the_doctor_across_two_machines(two_machines):
    example = Path(__file__).parent.parent / "examples" / "wavenet.py"
    alone = subprocess.run(
        [sys.executable, example], capture_output=True, text=True, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    )
    assert alone.stdout.splitlines()[-1] in two_machines([], example)[0]
    assert "collectives over gloo on 2 ranks" in two_machines([], "-m", "samestep", "doctor")[0]
