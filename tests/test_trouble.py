"""Scripts that crash, hang or do nothing, and checks that are interrupted."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from scripts import script

import samestep
from samestep.launch.processes import is_alive
from samestep.probes.room import disk_needed

# The script's parts, words of the reason, and words of the script's output if it has any to show.
INCONCLUSIVE = {
    "a crash": (
        dict(epoch_end="if rank == 1:\n    {}['missing']"),
        "rank 1 crashed before step 7",
        "KeyError: 'missing'",
    ),
    "an exit with an error": (dict(epoch_end="sys.exit('no more disk')"), "exited with status 1", "no more disk"),
    "a killed rank": (
        dict(epoch_end="if rank == 1:\n    os.kill(os.getpid(), 9)"),
        "rank 1 was killed by SIGKILL",
        None,
    ),
    "no step": (dict(step=""), "never stepped an optimizer", None),
    "zero gradients": (dict(loss="loss = model(x).sum() * 0"), "every gradient was zero", None),
    "a replay that fails": (dict(before="assert world > 1, 'two or more'"), "the 1-rank run failed", "two or more"),
    "a model that shrinks with the ranks": (
        dict(net="net = nn.Linear(10, 8 // world)", wrap="model = net"),
        "do not add up to that",
        None,
    ),
    "a custom kernel": (dict(before="raise OSError('libcuda.so.1: not found')"), "cannot be emulated", "libcuda"),
    "a divisor that we cannot raise": (
        dict(loss='loss = F.cross_entropy(model(x), y, reduction="sum") / 8'),
        "divides by a batch size",
        None,
    ),
    "a full disk": (
        dict(epoch_end="import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))"),
        "failed before step 7, since there was no room",
        "File too large",
    ),
}


@pytest.mark.parametrize("name", INCONCLUSIVE)
def test_it_is_inconclusive_and_says_why(check, name):
    parts, reason, output = INCONCLUSIVE[name]
    report = check(script(**parts))
    assert (report.verdict, report.exit_code) == ("inconclusive", 3)
    assert reason in report.reason
    if output is not None:
        assert output in report.script_output


def test_a_script_on_one_device_is_never_the_same(check):
    start = 'dist.init_process_group("gloo", rank=0, world_size=1)'
    report = check(script(start=start), "python train.py")
    assert (report.verdict, "nothing to compare" in report.reason) == ("inconclusive", True)


def test_replica_findings_stand_when_only_the_replay_fails(check):
    report = check(script(wrap="model = net", before="assert world > 1"))
    assert (report.verdict, report.findings[0].cause) == ("different", "gradient-not-synced")
    assert "the 1-rank run failed" in report.reason


def test_a_hang_blames_the_rank_that_left_and_shows_each_line(check):
    finding = check(
        script(loss="if rank == 2 and epoch == 1:\n    dist.barrier()\nloss = model(x).sum() / len(x)"), n=3
    ).findings[0]
    assert (finding.cause, finding.ranks) == ("collective-mismatch", (2,))
    assert [place.text.strip() for place in finding.locations] == [
        "dist.barrier()",
        "if rank == 2 and epoch == 1:",
        "loss.backward()",
    ]


def test_a_slow_rank_is_no_hang_whatever_the_scripts_own_timeout(check):
    start = 'import datetime\ndist.init_process_group("gloo", timeout=datetime.timedelta(seconds=1))'
    assert check(script(start=start, epoch_end="time.sleep(4 * (rank == 1 and epoch == 0))")).verdict == "same"


def test_a_stuck_rank_runs_out_of_time_and_its_stack_is_shown(check):
    report = check(script(epoch_end="time.sleep(999 * rank)"), timeout=10)
    assert report.verdict == "inconclusive"
    assert "rank 0 waits in all_reduce" in report.reason
    assert "train.py" in report.script_output


def test_a_check_that_cannot_fit_is_refused_before_it_starts(check):
    report = check(script(), steps=10**13)
    assert report.verdict == "inconclusive"
    assert "Lower --steps" in report.reason


def test_two_checks_run_at_once_though_both_scripts_name_one_port(check):
    check(
        script(
            start=(
                'dist.init_process_group("gloo", "tcp://127.0.0.1:29511", '
                'rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))'
            )
        )
    )
    with ThreadPoolExecutor(2) as pool:
        assert [report.verdict for report in pool.map(samestep.check, ["train.py"] * 2)] == ["same", "same"]


def test_tensors_are_deleted_unless_asked_for(check):
    def kept(report):
        return {path.suffix for path in Path(report.folder).rglob("*") if path.is_file()}

    assert kept(check(script())) == {".log"}
    assert kept(check(script(), keep=True)) >= {".log", ".jsonl", ""}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_and_no_report(workspace, number):
    # Popen returns only once the daemon has its name, and its parent then leaves it an orphan.
    daemon = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
    (workspace / "train.py").write_text(
        "import subprocess, sys, time\n"
        f"subprocess.run([sys.executable, '-c', {daemon!r}])\n"
        "print('ready')\ntime.sleep(600)"
    )
    process = subprocess.Popen([sys.executable, "-m", "samestep", "check", "--json", "report.json", "train.py"])
    logs = Path(tempfile.gettempdir())
    while sum(log.read_text().count("ready") for log in logs.glob("*/*-record/output.log")) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    started = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    # The reference was started early, but waits for its turn before it starts a daemon of its own.
    assert [psutil.Process(pid).name() for pid in started].count("sleep") == 2
    process.send_signal(number)
    assert process.wait(60) == (-number if number == signal.SIGKILL else 128 + number)
    deadline = time.monotonic() + 30
    while any(map(is_alive, started)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_alive, started))
    assert os.listdir(workspace) == ["train.py"]


def test_ctrl_c_prints_what_was_found_so_far(workspace):
    (workspace / "train.py").write_text(script(wrap="model = net", epoch_end="print('ready')\ntime.sleep(600)"))
    words = [sys.executable, "-m", "samestep", "check", "--device", "cpu", "train.py"]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
    while sum(log.read_text().count("ready") for log in Path(tempfile.gettempdir()).glob("*/*/output.log")) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGINT)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 130
    assert "error[gradient-not-synced]" in output
    assert "interrupted" in output


def test_the_disk_estimate_counts_what_each_small_tensor_costs(check):
    net = "net = nn.Sequential(nn.Linear(10, 4), *(nn.LayerNorm(4) for _ in range(50)))"
    report = check(script(net=net), keep=True)
    used = sum(
        path.lstat().st_blocks * 512
        for run in ("tensors", "1-*", "2-*")
        for path in Path(report.folder).glob(f"{run}/*")
    )
    assert used == pytest.approx(disk_needed([(16, True)] * 102, num_steps=12, num_ranks=2), rel=0.5)


STALLS_WHILE_STORING = """
in_half = torch.bfloat16 != torch.float32
if in_half and rank == 1:
    from pathlib import Path
    real_open = Path.open
    def open_and_stall(path, mode="r", *args, **kwargs):
        file = real_open(path, mode, *args, **kwargs)
        if mode == "xb":
            print("stalled while storing")
            dist.barrier()
            time.sleep(100)
        return file
    Path.open = open_and_stall
elif in_half:
    dist.barrier()
    nn.Linear(10, 4).bfloat16()(X.bfloat16())
"""


def test_a_value_that_a_killed_run_left_half_written_is_stored_again(check):
    """The run in bfloat16 is killed as soon as rank 0 computes in it. The next run stores the same samples."""
    report = check(script(before=STALLS_WHILE_STORING))
    assert "stalled while storing" in Path(report.folder, "1-record", "output.log").read_text()
    assert report.verdict == "same", report.reason


def test_the_json_report_of_a_crash_is_written(cli, workspace):
    (workspace / "train.py").write_text("raise ValueError('bad config')")
    assert cli("check", "--json", "report.json", "train.py").returncode == 3
    report = json.loads((workspace / "report.json").read_text())
    assert (report["schema"], report["verdict"], report["steps_compared"], report["findings"]) == (
        1,
        "inconclusive",
        0,
        [],
    )
    assert "ValueError: bad config" in report["script_output"]
