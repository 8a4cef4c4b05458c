"""`watch`, `doctor` and `check` under a real SLURM, in a network namespace that has only a loopback.

They need root, and Debian's slurmd, slurmctld and slurm-client.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from scripts import script
from test_clusters import FROM_SLURM

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("slurmctld"), reason="it needs root and SLURM"),
]

SETTINGS = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
CommunicationParameters=NoAddrCache
NodeName={host} NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=ALL Default=YES
"""
SAMESTEP = [sys.executable, "-m", "samestep"]
ON_GLOO = (
    FROM_SLURM.replace("nccl", "gloo").replace("torch.cuda.set_device", "").replace("hosts.split()[0]", '"127.0.0.1"')
)
DRIFTS = script(start=ON_GLOO, epoch_end="net[2].weight.data += 1e-3 * rank")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Runs a command where the cluster can be reached."""
    folder, name = tmp_path_factory.mktemp("slurm"), f"samestep{os.getpid()}"
    (folder / "slurm.conf").write_text(SETTINGS.format(host=os.uname().nodename.partition(".")[0], folder=folder))
    settings = [f"SLURM_CONF={folder}/slurm.conf", "GLOO_SOCKET_IFNAME=lo", "MASTER_PORT=29500"]
    inside = ["nsenter", f"--net=/run/netns/{name}", "env", *settings]  # `ip netns exec` would hide the cgroups
    subprocess.run(["ip", "netns", "add", name], check=True)
    daemons = []
    try:
        subprocess.run(["ip", "-n", name, "link", "set", "lo", "up"], check=True)
        # SLURM resolves no name on a machine whose only address is 127.0.0.1.
        subprocess.run(["ip", "-n", name, "addr", "add", "127.0.0.2/8", "dev", "lo"], check=True)
        daemons += [subprocess.Popen([*inside, program, "-D"]) for program in ("slurmctld", "slurmd")]

        def run(*words):
            return subprocess.run([*inside, *words], capture_output=True, text=True, timeout=300)

        deadline = time.monotonic() + 60
        while "idle" not in run("sinfo").stdout:
            assert time.monotonic() < deadline and all(daemon.poll() is None for daemon in daemons)
            time.sleep(0.5)
        yield run
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()
        subprocess.run(["ip", "netns", "delete", name], check=True)


def report():
    return json.loads(Path("report.json").read_text())


@pytest.mark.parametrize("watch_comes_first", [True, False])
def test_watch(slurm, watch_comes_first):
    Path("train.py").write_text(DRIFTS)
    watch, srun = [*SAMESTEP, "watch", "--json", "report.json"], ["srun", "-n", "3"]
    done = slurm(*(watch + srun if watch_comes_first else srun + watch), sys.executable, "train.py")
    assert (done.returncode, done.stderr.count("samestep: different"), "inconclusive" in done.stderr) == (
        0,
        1,
        False,
    ), done.stderr
    assert [finding["cause"] for finding in report()["findings"]] == ["state-not-synced"]
    assert not list(Path().glob(".samestep*"))


def test_the_doctor_tests_all_tasks_together(slurm):
    done = slurm("env", "-u", "MASTER_PORT", "srun", "-n", "3", *SAMESTEP, "doctor", "--json", "report.json")
    assert (done.returncode, done.stdout.count("collectives over gloo on 3 ranks")) == (0, 1), done.stdout + done.stderr
    assert len(report()["machines"]) == 3


def test_the_doctor_in_a_batch_script_waits_for_no_other_task(slurm):
    done = slurm("salloc", "-n", "3", *SAMESTEP, "doctor", "--framework", "torch")
    assert (done.returncode, "on 2 ranks" in done.stdout) == (0, True), done.stdout + done.stderr


@pytest.mark.parametrize("in_copy", ["", "1"], ids=["overlay", "copy"])
def test_a_check_inside_a_job_submits_nothing(slurm, in_copy):
    def next_job():
        return int(slurm("srun", "printenv", "SLURM_JOB_ID").stdout)

    submit = f"os.system('{shutil.which('sbatch')} --wrap true; {shutil.which('srun')} true')\nopen('new', 'w')"
    Path("train.py").write_text(script(start=FROM_SLURM, before=submit))
    first = next_job()
    check = [*SAMESTEP, "check", "--steps", "2", "--json", "report.json", "srun", "python", "train.py"]
    done = slurm("env", f"SAMESTEP_NO_OVERLAY={in_copy}", "salloc", "-n", "3", *check)
    assert (done.returncode, len(report()["machines"])) == (0, 3), done.stdout + done.stderr
    assert (next_job(), Path("new").exists()) == (first + 2, False)
