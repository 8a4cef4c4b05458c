"""Holds the Triton kernel against the CPU path. Its argument is the device: `cpu` needs TRITON_INTERPRET=1."""

import sys

import numpy as np
import torch

from samestep.watching.torch import device_reads, kernel, scan


def cases(device):
    generator = torch.Generator().manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        whole = torch.randn(2 * kernel.CHUNK + 4, generator=generator).to(device, dtype)
        swapped, flipped, holed = whole.clone(), whole.clone(), whole.clone()
        swapped[[5, kernel.CHUNK + 5]] = whole[[kernel.CHUNK + 5, 5]]
        flipped.view(torch.uint8)[-8] ^= 1
        holed[[0, 77, -1]] = torch.tensor([float("nan"), float("inf"), -float("inf")]).to(whole)
        # The slice is unaligned, and its clone is not.
        yield from (whole, whole.clone(), whole[1:], whole[1:].clone(), -whole, swapped, flipped, holed, whole[:3])
    yield from (torch.arange(9, device=device), torch.arange(9, device=device).flip(0), torch.zeros(0, device=device))


def main(device):
    tensors = list(cases(device))
    found = scan.unpack(kernel.launch(tensors).cpu())
    expected = scan.scan([tensor.cpu() for tensor in tensors])()
    same, should_be_same = (rows["hash"][:, None] == rows["hash"] for rows in (found, expected))
    assert (same == should_be_same).all()
    assert should_be_same.sum() == len(tensors) + 3 * 4
    assert found["non_finite"].tolist() == expected["non_finite"].tolist()
    finite = expected["non_finite"] == 0
    np.testing.assert_allclose(found["squares"][finite], expected["squares"][finite], rtol=1e-4)
    np.testing.assert_allclose(found["total"][finite], expected["total"][finite], atol=1e-2)
    device_reads.PIECE = kernel.CHUNK + 7
    in_ops = scan.unpack(device_reads.in_torch_ops(tensors).cpu())
    assert in_ops[["hash", "non_finite"]].tolist() == found[["hash", "non_finite"]].tolist()
    np.testing.assert_allclose(in_ops["squares"][finite], found["squares"][finite], rtol=1e-4)


if __name__ == "__main__":
    main(sys.argv[1])
