"""The doctor on this machine's CPU, with faults injected into its workers."""

import json
import os
from pathlib import Path

import pytest

from samestep.doctor import examine, machine
from samestep.doctor.messages import Attempt, Done, Survey, Trying
from samestep.doctor.op_cases import OpCase
from samestep.doctor.protocol import Flaw
from samestep.doctor.report import report
from samestep.doctor.stages import Transcript
from samestep.doctor.visit import Visit

INJECTION = """
import os, sys, time, wrapt

def inject(torch):
    import torch.distributed as dist, torch.nn.functional as F
    all_reduce, layer_norm, to = dist.all_reduce, F.layer_norm, torch.Tensor.to

    def bad_all_reduce(tensor):
        all_reduce(tensor)
        tensor[-1] += dist.get_rank() == 1 and len(tensor) > 2000

    def bad_copy(tensor, *args, copy=False, **kwargs):
        return to(tensor, *args, **kwargs) * (not copy) if copy else to(tensor, *args, **kwargs)

    dist.all_reduce, torch.Tensor.to = bad_all_reduce, bad_copy
    F.layer_norm = lambda x, *args: layer_norm(x, *args) * (1 if x.is_contiguous() or x.itemsize == 8 else 1.01)
    dist.all_to_all_single = lambda *args: time.sleep(600)

wrapt.register_post_import_hook(inject, "torch")
"""
SOUND_BUT_ODD = """
import itertools, time, wrapt

def inject(torch):
    import torch.distributed as dist, torch.nn.functional as F
    all_reduce, broadcast, matmul = dist.all_reduce, dist.broadcast, torch.matmul
    layer_norm, group_norm = F.layer_norm, F.group_norm
    reductions, broadcasts, norms = itertools.count(), itertools.count(), itertools.count()

    def refuse(text):
        raise RuntimeError(text)

    def old_all_reduce(tensor):
        time.sleep(10 * (next(reductions) == 0))
        refuse("Invalid scalar type") if tensor.dtype == torch.bfloat16 else all_reduce(tensor)

    def once_wrong_broadcast(tensor, source):
        broadcast(tensor, source)
        tensor += next(broadcasts) == 1 and dist.get_rank() == 1

    dist.all_reduce, dist.broadcast = old_all_reduce, once_wrong_broadcast
    dist.reduce_scatter = lambda *args: refuse("ProcessGroupGloo does not support reduce_scatter")
    F.layer_norm = lambda x, *args: layer_norm(x, *args) + (x.itemsize == 4 and next(norms) == 0)
    F.group_norm = lambda x, *args: group_norm(x, *args) if x.itemsize == 8 or not len(x) else refuse("not implemented")
    torch.matmul = lambda a, b: matmul(a, b) * (1 + 3e-4 * (a.itemsize == 4 and torch.backends.cuda.matmul.allow_tf32))

wrapt.register_post_import_hook(inject, "torch")
"""
BAD_PARTITION = """
import wrapt

def inject(tf):
    partition = tf.dynamic_partition
    tf.dynamic_partition = lambda x, *args: partition(x * (float("nan") if "CPU:1" in x.device else 1), *args)
    cumsum = tf.cumsum
    tf.cumsum = lambda x: cumsum(x) * (1.01 if x.dtype == tf.float32 else 1)

wrapt.register_post_import_hook(inject, "tensorflow")
"""


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture
def inject(monkeypatch, workspace):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(workspace), os.environ.get("PYTHONPATH")])))
    return Path("sitecustomize.py").write_text


def test_a_sound_machine_passes_and_is_compared_with_another_without_secrets(cli, monkeypatch):
    other = json.loads((Path(__file__).parent / "data" / "doctor-1.json").read_text())
    other["machines"][0]["NCCL_P2P_DISABLE"] = "1"
    Path("other.json").write_text(json.dumps(other), encoding="utf-8-sig")
    for name in ("NCCL_AUTH_TOKEN", "HF_TOKEN"):
        monkeypatch.setenv(name, "hunter2")
    done = cli("doctor", "--json", "own.json", "--against", "other.json")
    assert done.returncode == 0, done.stdout
    for text in (
        "17 ops on cpu",
        "14 ops on TensorFlow's CPU:1",
        "gloo on 2 ranks (all-reduce at",
        "ReductionToOneDevice",
        "no GPU found",
        "does not clear the hardware",
    ):
        assert text in done.stdout
    assert "NCCL_P2P_DISABLE: not set here, 1 in other.json" in done.stdout
    assert "hunter2" not in Path("own.json").read_text()
    assert {rule["status"] for rule in json.loads(Path("own.json").read_text())["rules"]} == {"passed"}


def test_a_wrong_op_a_bad_copy_a_corrupt_reduction_and_a_hang_are_each_named(cli, inject):
    inject(INJECTION)
    assert cli("doctor", "--framework", "torch", "--timeout", "8", "--json", "report.json").returncode == 1
    findings = json.loads(Path("report.json").read_text())["findings"]
    assert [(f["cause"], f["subjects"][0], f["ranks"]) for f in findings] == [
        ("transport-hang", "all_to_all", [0, 1]),
        ("op-mismatch", "layer_norm", [0]),
        ("collective-corrupt", "copy", [0]),
        ("collective-corrupt", "all_reduce", [1]),
    ]
    assert findings[1]["notes"] == ["with non-contiguous float32 input, the forward result is off by 1.00%"]
    assert all(finding["message"].endswith("again when repeated") for finding in findings[1:])


def test_a_lone_wrong_value_a_slow_first_connection_and_what_a_build_lacks_condemn_nothing(cli, inject, monkeypatch):
    inject(SOUND_BUT_ODD)
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    done = cli("doctor", "--framework", "torch", "--timeout", "8", "--json", "report.json")
    assert done.returncode == 0, done.stdout
    found = json.loads(Path("report.json").read_text())
    assert [(f["severity"], f["message"]) for f in found["findings"]] == [
        ("warning", "layer_norm is wrong on cpu, but only once in 6 tries"),
        ("warning", "broadcast over gloo is wrong on rank 1, but only once in 6 tries"),
    ]
    lacking = "group_norm on cpu, all_reduce in bfloat16 over gloo, reduce_scatter over gloo"
    assert found["not_checked"][0] == f"{lacking} (not in this build of the framework)"
    assert found["machines"][0]["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] == "1"


def test_tf32_that_cannot_be_switched_off_widens_the_limit(monkeypatch):
    import torch

    from samestep.doctor.torch import ops

    def rounded(x):
        in_tf32 = (x.detach().contiguous().view(torch.int32) & ~0x1FFF).view(x.dtype)
        return x + (in_tf32 - x.detach()) if x.dtype == torch.float32 else x

    monkeypatch.setitem(ops.BATTERY, "matmul", (lambda a, b: rounded(a) @ rounded(b), ops.BATTERY["matmul"][1]))
    assert list(ops.problems("matmul", torch.device("cpu"), [torch.float32]))
    assert not list(ops.problems("matmul", torch.device("cpu"), [torch.float32], in_tf32=True))


def test_a_gpu_for_which_the_build_has_no_kernels_is_inconclusive():
    lacking = Done(0, Attempt("op", "matmul", "cuda:0"), [], lacking=["float32"])
    found = report(Visit({"torch": Transcript([Survey(0, {}, num_gpus=1), lacking])}))
    assert (found.verdict, found.reason) == ("inconclusive", "this build of the framework can run no op on cuda:0")


def test_an_op_with_nothing_to_be_held_against_and_a_backend_with_no_collective_are_not_in_order():
    def fails():
        raise RuntimeError("no kernel for float64")

    case = OpCase("contiguous", "float32", 1e-4, list, exactly=fails, on_cpu=None, errors=RuntimeError)
    assert Flaw("lacking", "float32") in case.flaws()
    lacking = Done(0, Attempt("collective", "all_reduce", "gloo"), [], lacking=["float32"])
    found = report(Visit({"torch": Transcript([Survey(0, {}, num_gpus=0), lacking])}))
    assert (found.verdict, found.reason) == ("inconclusive", "this build of the framework can run no collective")


def test_an_op_that_is_wrong_on_one_device_is_an_error_and_one_that_is_wrong_on_all_is_a_note(cli, inject):
    inject(BAD_PARTITION)
    assert cli("doctor", "--framework", "tensorflow", "--json", "report.json").returncode == 1
    finding, quirk = json.loads(Path("report.json").read_text())["findings"]
    assert (quirk["severity"], quirk["subjects"]) == ("note", ["cumsum"])
    assert (finding["cause"], finding["subjects"]) == ("op-mismatch", ["dynamic_partition", "TensorFlow's CPU:1"])


def test_another_machine_s_crash_and_a_framework_that_cannot_start_are_inconclusive():
    survey = Survey(0, {"system": "Linux"}, num_gpus=0)
    passed = Done(0, Attempt("op", "conv2d", "cuda:0"), [])
    died = Trying(1, passed.trial)
    found = report(Visit({"torch": Transcript([survey, passed, died])}, across_machines=True))
    assert [rule.status for rule in found.rules] == ["skipped"] * 3
    assert found.not_checked[0] == "hangs, ops, copies, collectives (the tests did not finish)"
    assert (found.verdict, found.checked) == ("inconclusive", ())
    assert "conv2d crashed or took too long on rank 1" in found.reason
    found = report(Visit({"torch": Transcript([survey]), "tensorflow": Transcript([])}))
    assert (found.verdict, found.reason) == ("inconclusive", "tensorflow could not be started")
    found = report(Visit({"torch": Transcript([], output="ImportError")}))
    assert (found.verdict, found.script_output, found.machines) == ("inconclusive", "ImportError", ())


def test_the_first_workaround_that_cures_a_hang_is_named(monkeypatch):
    survey = Survey(0, {"GPUs": "two", "IOMMU": "on", "ACS": "off"}, num_gpus=2)
    stuck = Trying(1, Attempt("collective", "all_reduce", "nccl"))

    def machine_with_bad_shared_memory(folder, framework, arguments, environments, deadline):
        works = arguments[0] == "compute" or "NCCL_SHM_DISABLE" in environments[0]
        return Transcript([survey], [] if works else [stuck])

    monkeypatch.setattr(examine, "run_stage", machine_with_bad_shared_memory)
    (finding,) = examine.examine(["torch"]).findings
    assert finding.help.startswith("NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 cures it")
    assert finding.notes == ("IOMMU is on, which can disturb copies between GPUs",)


@pytest.mark.parametrize("cured_by, confirmed", [("NCCL_P2P_DISABLE", True), ("nothing", False)])
def test_a_corrupt_collective_is_confirmed_only_if_a_workaround_cures_it(monkeypatch, cured_by, confirmed):
    def machine_that_corrupts(folder, framework, arguments, environments, deadline):
        problems = [] if cured_by in environments[0] else ["wrong"]
        return Transcript([Survey(0, {}, num_gpus=2), Done(1, Attempt("collective", "all_reduce", "nccl"), problems)])

    monkeypatch.setattr(examine, "run_stage", machine_that_corrupts)
    (finding,) = examine.examine(["torch"]).findings
    assert (finding.cause, finding.confirmed) == ("collective-corrupt", confirmed)


@pytest.mark.parametrize("text", ["", "[]", '{"schema": 1}', '{"schema": 2}'])
def test_a_file_that_is_no_report_is_refused(cli, text):
    Path("other.json").write_text(text)
    done = cli("doctor", "--against", "other.json")
    assert (done.returncode, "is not a report" in done.stderr) == (2, True)


def test_acs_and_topology_are_read_from_the_tools_output():
    assert machine.acs("ACSCtl:\tSrcValid+ TransBlk-\nACSCtl:\tSrcValid- TransBlk-") == "on for 1 of 2 devices"
    assert machine.acs("Capabilities: <access denied>") == machine.acs("") == "unreadable"
    table = "\t\x1b[4mGPU0\tGPU1\tCPU Affinity\x1b[0m\nGPU0\t X \tNV12\t0-15\nGPU1\tNV12\t X \t0-15\n\nLegend:"
    assert machine.topology(table) == "X NV12 / NV12 X"


@pytest.mark.parametrize("setting", ["0", "1"])
def test_tensorflow_is_sound_with_and_without_onednn(cli, monkeypatch, setting):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", setting)
    done = cli("doctor", "--framework", "tensorflow")
    assert done.returncode == 0, done.stdout
