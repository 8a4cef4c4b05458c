import os
import subprocess
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from samestep.watching.torch import device_reads, scan


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_the_kernel_agrees_with_the_cpu_path_in_tritons_interpreter():
    command = [sys.executable, Path(__file__).with_name("kernel_cases.py"), "cpu"]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Opaque(torch.Tensor):
    """As 8-bit optimizer state is: it looks like floats, and its address is 0."""

    def __new__(cls, codes):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)
        wrapper.codes = codes
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


class Packed(Opaque):
    def __tensor_flatten__(self):
        return ["codes"], None


def test_only_plain_memory_is_handed_to_the_kernel():
    codes, freed = torch.arange(64, dtype=torch.uint8), torch.ones(64)
    freed.untyped_storage().resize_(0)
    assert torch.equal(scan.dense(Packed(codes)), codes)
    for tensor in (Opaque(codes), freed, torch.ones(3, device="meta"), torch.ones(3).to_mkldnn()):
        readable = scan.dense(tensor)
        assert (type(readable), readable.numel()) == (torch.Tensor, 0)
    assert {"NaNs in tensors of type Packed", "tensors of type Opaque, which cannot be read"} <= set(scan.LEFT_OUT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_nan_is_counted_where_triton_cannot_be_had(monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "samestep.watching.torch.kernel", None)
    monkeypatch.setattr(device_reads, "_no_triton", threading.Event())
    tensors = [torch.tensor(values, dtype=dtype) for values in ([1, 2], [float("nan"), 2])]
    rows = scan.unpack(device_reads.read_on_device(tensors))
    assert (rows["non_finite"].tolist(), rows["squares"][0]) == ([0, 1], 5)
