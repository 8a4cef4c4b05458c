"""`check` on commands for SLURM and Open MPI, with neither installed. test_slurm.py has the real one."""

import os
from pathlib import Path

import pytest
from scripts import script

import samestep
from samestep.probes.cluster import requests
from samestep.probes.nodes import Nodes

FROM_SLURM = """
    import subprocess
    hosts = subprocess.check_output(["scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]], text=True)
    os.environ["MASTER_ADDR"] = hosts.split()[0]
    torch.cuda.set_device(int(os.environ["SLURM_LOCALID"]))
    dist.init_process_group("nccl", rank=int(os.environ["SLURM_PROCID"]), world_size=int(os.environ["SLURM_NTASKS"]))
"""
FROM_MPI = """
    place = {name: int(os.getenv(f"OMPI_COMM_WORLD_{name}", value)) for name, value in (("RANK", 0), ("SIZE", 1))}
    dist.init_process_group("gloo", rank=place["RANK"], world_size=place["SIZE"])
"""
SUMMED = {"wrap": "model = net", "reduce": "for p in net.parameters():\n    dist.all_reduce(p.grad)"}
BATCH_SCRIPT = """#!/bin/bash
#SBATCH --nodes=2 --gres=gpu:a100:1  # a comment
#SBATCH --ntasks-per-node 1
export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
srun mkdir -p out
{}
"""


def causes(report):
    assert report.verdict != "inconclusive", report.reason + report.script_output
    return [finding.cause for finding in report.errors]


@pytest.fixture
def real_programs(tmp_path, monkeypatch):
    """Programs in a cluster's place. What they are called for shows in the logs, which no overlay discards."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in ("srun", "sbatch", "scancel", "ssh"):
        (folder / name).write_text('#!/bin/sh\necho "REACHED the cluster, with $SLURM_CONF"')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return folder


def logs(report):
    return "".join(path.read_text() for path in Path(report.folder).glob("*/output.log"))


@pytest.mark.parametrize(
    "words, tasks, gpus",
    [
        ("-n4 python", Nodes(1, 4), 0),
        ("-u -N 2 --ntasks-per-node=4 --gres=gpu:v100:4 -p batch python", Nodes(2, 4), 4),
        ("--nodes=2-4 --ntasks 8 --gpus-per-task 1 --exclusive -lK1 python", Nodes(2, 4), 4),
        ("-N3 -n4 --cpu-bind none --export=ALL,A=1 -- python", Nodes(1, 4), 0),
        ("--gpus=16 -N2 --gres tmp:10G --kill-on-bad-exit python", Nodes(2, 1), 8),
        ("--gpus=4 --gres=gpumem:20g --ntasks-per-gpu 1 --partition test --some-plugins-switch python", Nodes(1, 4), 4),
        ("--gpus-per-node 4 --gres=tmp:10G --mem 4G -W python", Nodes(1, 1), 4),
    ],
)
def test_sruns_options_are_told_from_the_command(words, tasks, gpus):
    request, command = requests.of_slurm([*words.split(), "-n", "7"])
    assert (request.tasks, request.gpus_on_each_node, command) == (tasks, gpus, ["python", "-n", "7"])


def test_directives_end_at_the_first_command():
    assert requests.directives("#!/bin/sh\n\n#SBATCH -N 2 # two\n##SBATCH -n9\ncat <<E\n#SBATCH -n7\nE") == ["-N", "2"]


def test_mpiruns_options_are_told_from_the_command():
    words = "-np 8 -H a:4,b:4 --oversubscribe -bind-to none -x A=1 -x PATH -mca btl ^openib python -n 7"
    request, command = requests.of_mpi(words.split())
    assert (request.tasks, request.exports, command) == (Nodes(2, 4), (("A", "1"),), ["python", "-n", "7"])


def test_a_step_has_what_it_does_not_name_from_its_job():
    job = requests.of_slurm("-N 4 -n 32".split())[0]
    steps = [requests.of_slurm(words.split())[0].within(job).tasks for words in ("", "-N1", "-n1", "-n8")]
    assert steps == [Nodes(4, 8), Nodes(1, 8), Nodes(1, 1), Nodes(4, 2)]


def test_srun_is_emulated_and_the_real_one_is_never_reached(check, real_programs):
    before = """
        for name in ("sbatch", "scancel", "ssh"):
            os.system(name + " evaluate.sh")
    """
    report = check(
        script(start=FROM_SLURM, before=before, **SUMMED), f"{real_programs}/srun -N2 -n2 python train.py", steps=2
    )
    assert causes(report) == ["gradient-scale"]
    assert "REACHED" not in logs(report)
    for told in ("srun was emulated", "2 machines with 1 rank each", "sbatch was not run", "ssh was not run"):
        assert any(told in entry for entry in report.altered), report.altered


@pytest.mark.parametrize("command", ["train.py", "python train.py"])
@pytest.mark.parametrize("start", [FROM_SLURM, FROM_MPI], ids=["SLURM", "Open MPI"])
def test_a_script_that_looks_for_a_schedulers_variables_gets_them(check, start, command):
    report = check(script(start=start), command, steps=2)
    assert (causes(report), len(report.machines)) == ([], 2)
    assert any("each rank was started as" in entry for entry in report.altered)


def test_a_script_that_trains_without_them_gets_none(check):
    report = check(script(before="assert 'SLURM_PROCID' not in os.environ"), steps=2)
    assert causes(report) == []
    assert len(list(Path(report.folder).glob("*-record"))) == 1


@pytest.mark.parametrize("overlay", [True, False], ids=["overlay", "copy"])
def test_a_wrapper_that_submits_a_job_is_stopped_and_told_what_to_check(real_programs, monkeypatch, overlay):
    if not overlay:
        monkeypatch.setenv("SAMESTEP_NO_OVERLAY", "1")
    report = samestep.check(["sh", "-c", "sbatch job.sh"])
    assert (report.verdict, "REACHED" in logs(report)) == ("inconclusive", False)
    assert "samestep check sbatch job.sh" in report.reason


def test_a_program_that_is_named_by_its_path_reaches_no_cluster(real_programs):
    report = samestep.check(["sh", "-c", f"{real_programs}/sbatch job.sh"])
    if "overlay" in report.altered[-1]:
        assert "sbatch was not run" in report.reason
    else:
        assert "stand-ins/slurm.conf" in logs(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command, line, start",
    [
        ("sbatch job.sh", "srun python train.py", FROM_SLURM),
        ("bash job.sh", "srun torchrun --nnodes $SLURM_NNODES --nproc-per-node 2 --rdzv-backend c10d train.py", None),
        ("sbatch -N1 --gres=gpu:2 job.sh", "torchrun --nproc-per-node $SLURM_GPUS_ON_NODE train.py", None),
        ("sbatch job.sh", "srun bash -c 'torchrun --nnodes $SLURM_NNODES --node-rank $SLURM_NODEID train.py'", None),
        ("mpirun -np 3 -x A=1 python train.py", "", FROM_MPI),
        ("mpiexec -n 2 python train.py", "", "dist.init_process_group('mpi')"),
        ("srun python train.py", "", FROM_SLURM),
        ("torchrun --nproc-per-node 2 train.py", "", "os.environ['SLURM_JOB_ID']\ndist.init_process_group('gloo')"),
    ],
)
def test_ways_to_start_a_job(check, command, line, start):
    Path("job.sh").write_text(BATCH_SCRIPT.format(line))
    report = check(script(**SUMMED, **({"start": start} if start else {})), command, steps=2)
    assert causes(report) == ["gradient-scale"]
    assert not Path("out").exists()


@pytest.mark.slow
def test_a_task_with_several_gpus_starts_its_own_workers(check):
    body = script(start="dist.init_process_group('nccl', rank=NODE * GPUS + gpu, world_size=NODES * GPUS)", **SUMMED)
    text = f"""
import os, torch
NODE, NODES, GPUS = int(os.environ["SLURM_NODEID"]), int(os.environ["SLURM_NNODES"]), torch.cuda.device_count()
def work(gpu):
    exec({body!r}, dict(globals(), gpu=gpu))
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=GPUS)
"""
    report = check(text, "srun -N 8 --ntasks-per-node 1 --gres gpu:8 python train.py", n=4, steps=2)
    assert (causes(report), len(report.machines)) == (["gradient-scale"], 4)
    report = check(text, "srun -N 2 --ntasks-per-node 1 --gres gpu:2 python train.py", steps=2)
    assert (causes(report), len(report.machines)) == (["gradient-scale"], 4)


@pytest.mark.slow
def test_each_machines_launcher_gives_its_own_arguments(check, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "1")  # as in an interactive shell
    Path("job.sh").write_text(
        BATCH_SCRIPT.format("export GLOO_SOCKET_IFNAME=ib7\nsrun bash -c 'torchrun --nnodes 2 train.py $SLURM_NODEID'")
    )
    text = script(optimizer="optimizer = torch.optim.SGD(net.parameters(), 0.1 + 0.1 * int(sys.argv[1]))")
    assert causes(check(text, "sbatch --wait job.sh", steps=2)) == ["hyperparameter-differs"]


def test_data_parallel_is_not_given_up_for_a_branch_that_slurm_would_take(check):
    from test_launchers import DATA_PARALLEL

    text = "import os\nassert 'SLURM_PROCID' not in os.environ\n" + DATA_PARALLEL.format("Dropout()")
    report = check(text, "python train.py", steps=2)
    assert (causes(report), len(list(Path(report.folder).glob("*-record")))) == ([], 1)


@pytest.mark.slow
def test_tasks_that_never_meet_are_not_the_same(check):
    alone = script(start="dist.get_rank, dist.get_world_size = int, lambda: 1", wrap="model = net")
    report = check(
        alone.replace("dist.destroy_process_group()", "").replace("(dataset)", "(dataset, 1, 0)"),
        "srun -n2 python train.py",
    )
    assert report.verdict == "different"
    report = check(script(), "srun -N2 torchrun --standalone --nproc-per-node 2 train.py")
    assert (report.verdict, "do not train together" in report.reason) == ("inconclusive", True)


@pytest.mark.slow
def test_lightning_under_srun(check):
    from test_launchers import LIGHTNING

    report = check(LIGHTNING, "srun -N2 --ntasks-per-node 1 python train.py")
    assert (causes(report), len(report.machines)) == ([], 2)
