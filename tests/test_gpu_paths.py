"""The code for real GPUs, on the CPU: on virtual GPUs, against fakes, and piece by piece."""

import os
import sys
import threading
from pathlib import Path

import pytest
import torch
from gpu_scripts import CASES
from scripts import script
from test_devices import TWO_GPUS
from torch.nn import functional

import samestep
from samestep.probes.sites import Sites
from samestep.probes.torch.cpu_forms import is_repeatable, on_cpu
from samestep.towers.losses import LossesByRow

# Tensors stay on the CPU. The errors are torch's own, and as with NCCL, a group's shutdown waits for all its ranks.
FAKE_GPUS = (
    TWO_GPUS
    + """
import os, sys, time

def to_gpu(tensor, device=None):
    import torch
    if (torch.device(device or "cuda").index or 0) >= count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    if tensor.dim() == 2 and len(tensor) > int(os.environ.get("MAX_ROWS", 1000)):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
    if "FAILS_IF_OBSERVED" in os.environ and torch._C._len_torch_dispatch_stack():
        raise RuntimeError("an op that cannot be observed")
    return tensor

def slow_shutdown(module):
    module.ProcessGroup.shutdown = lambda group: time.sleep(600 if count() else 0)

wrapt.register_post_import_hook(lambda module: setattr(module.Tensor, "cuda", to_gpu), "torch._tensor")
wrapt.register_post_import_hook(slow_shutdown, "torch.distributed.distributed_c10d")
"""
)
ON_OWN_GPU = "loss = F.cross_entropy(model(x.cuda(rank)), y)"


@pytest.fixture
def on_fakes(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAKE_GPUS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def check(text, **options):
        Path("train.py").write_text(text)
        return samestep.check("train.py", steps=2, timeout=100, **options)

    return check


@pytest.mark.parametrize("name", CASES)
def test_on_virtual_gpus(check, name):
    text, command, cause = CASES[name]
    report = check(text, command, steps=2)
    assert report.verdict != "inconclusive", report.reason + report.script_output
    assert [finding.cause for finding in report.errors] == ([cause] if cause else [])


def test_a_reference_that_runs_out_of_memory_is_repeated_on_virtual_gpus(on_fakes, monkeypatch):
    monkeypatch.setenv("MAX_ROWS", "12")
    text = script(loss=ON_OWN_GPU, net="net = nn.Linear(10, 4)")
    report = on_fakes(text, keep=True)
    assert (report.verdict, report.machines[0]["device"]) == ("same", "cpu"), report.reason + report.script_output
    assert "the GPUs ran out of memory, so the check was repeated on virtual GPUs" in report.altered
    assert samestep.judge(report.folder).altered == report.altered


@pytest.mark.slow
def test_under_device_cuda_the_lack_of_memory_is_named_and_the_script_is_not_blamed(on_fakes, monkeypatch):
    monkeypatch.setenv("MAX_ROWS", "12")
    report = on_fakes(script(loss=ON_OWN_GPU), device="cuda")
    assert (report.verdict, report.machines[0]["device"]) == ("inconclusive", "2 x cuda 13.0")
    assert report.reason.startswith("the GPUs ran out of memory, which says nothing about the script")


@pytest.mark.slow
def test_our_own_failure_on_gpus_is_repeated_and_the_scripts_is_not(on_fakes, monkeypatch):
    report = on_fakes(script(loss=ON_OWN_GPU, step="1 / 0"))
    assert (report.verdict, report.machines[0]["device"]) == ("inconclusive", "2 x cuda 13.0")
    monkeypatch.setenv("FAILS_IF_OBSERVED", "1")
    report = on_fakes(script(loss=ON_OWN_GPU))
    assert (report.verdict, report.machines[0]["device"]) == ("same", "cpu")
    assert any("samestep failed on the GPUs" in entry and "cannot be observed" in entry for entry in report.altered)


def test_ranks_that_share_a_gpu_name_one_that_exists_and_one_that_ends_early_is_seen(on_fakes):
    before = """
        assert torch.device("cuda", rank).index == rank
        assert torch.cuda._get_device_index(f"cuda:{rank}") == rank % 2
        X.cuda(rank)
        if rank == 2:
            dist.destroy_process_group()
            sys.exit()
    """
    report = on_fakes(script(before=before), n=3)
    assert [finding.cause for finding in report.errors] == ["collective-mismatch"], report.reason + report.script_output
    assert "3 ranks shared 2 GPU(s)" in report.altered


@pytest.mark.slow
def test_a_fault_that_only_the_gpus_showed_is_not_lost_in_the_repeat(on_fakes, monkeypatch):
    monkeypatch.setenv("MAX_ROWS", "12")
    step = "optimizer.step()\nimport sitecustomize\nnet[0].weight.data += 1e-3 * rank * sitecustomize.count()"
    report = on_fakes(script(loss=ON_OWN_GPU, step=step))
    assert (report.verdict, [finding.cause for finding in report.findings]) == ("inconclusive", ["state-not-synced"])


@pytest.mark.slow
@pytest.mark.parametrize("after_torch", [True, False])
def test_a_rank_that_hides_all_gpus_is_repeated_on_virtual_ones(on_fakes, after_torch):
    hides = "import os\nif os.environ['RANK'] == '1':\n    os.environ['CUDA_VISIBLE_DEVICES'] = ''\n"
    report = on_fakes("import torch\n" * after_torch + hides + script(loss=ON_OWN_GPU))
    assert report.verdict == "same", report.reason + report.script_output
    assert any(entry.startswith("a rank chose a GPU that this machine") for entry in report.altered)


def test_work_that_another_thread_does_has_the_line_that_waits_for_it():
    sites, found = Sites(os.path.dirname(__file__)), []
    ask = eval("lambda: found.append(sites.here())", {"found": found, "sites": sites})
    for sites.waiting_frame in (None, sys._getframe()):
        thread = threading.Thread(target=ask)
        thread.start()
        thread.join()
    assert (found[0], found[1].file) == (None, "test_gpu_paths.py")


@pytest.mark.parametrize("reduction", ["sum", "mean", "none"])
def test_a_loss_over_images_is_the_same_by_rows(reduction):
    scores, labels, weight = torch.randn(2, 4, 3, 5, requires_grad=True), torch.randint(4, (2, 3, 5)), torch.rand(4)
    expected = functional.cross_entropy(scores, labels, weight, ignore_index=0, reduction=reduction)
    with LossesByRow():
        found = functional.cross_entropy(scores, labels, weight, ignore_index=0, reduction=reduction)
    torch.testing.assert_close(found, expected)
    assert ("2D" in found.grad_fn.name()) == (reduction == "none")


def test_fused_attention_and_cudnns_batch_norm_are_recomputed_on_the_cpu():
    aten, nothing = torch.ops.aten, torch.empty(0)
    query, key, value, upstream = torch.randn(4, 2, 2, 5, 8).unbind()
    output = functional.scaled_dot_product_attention(query.requires_grad_(), key, value, is_causal=True)
    forward = aten._scaled_dot_product_efficient_attention.default
    given = (query.detach(), key, value, None, True)
    assert [is_repeatable(forward, (*given, dropout, True), {}) for dropout in (0.0, 0.1)] == [True, False]
    torch.testing.assert_close(on_cpu(forward, (*given, 0.0, True), {}).float(), output)
    backward = aten._scaled_dot_product_efficient_attention_backward.default
    found = on_cpu(backward, (upstream, *given[:4], *[nothing] * 4, 0.0, [True] * 4, True), {})
    torch.testing.assert_close(found.float(), torch.autograd.grad(output, query, upstream)[0])

    weight, bias = torch.rand(2, 2)
    output = functional.batch_norm(query, None, None, weight, bias, True, 0.1, 1e-5)
    found = on_cpu(aten.cudnn_batch_norm.default, (query.detach(), weight, bias, None, None, True, 0.1, 1e-5), {})
    torch.testing.assert_close(found, output)
    given = (query.detach(), upstream, weight, None, None, None, None, 1e-5, nothing)
    found = on_cpu(aten.cudnn_batch_norm_backward.default, given, {})
    torch.testing.assert_close(found.float(), torch.autograd.grad(output, query, upstream)[0])
