"""The stand-ins for CUDA-only attention compute what the real kernels are documented to."""

import pytest
from scripts import script
from verdicts import assert_sound

ATTENDS = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.head = nn.Linear(1, 24), nn.Linear(8, 4)

        def forward(self, x):
            q, k, v = self.qkv(x[..., None]).unflatten(-1, (3, 2, 4)).unbind(2)
            return self.head({}.flatten(2))

    net = Net().cuda()
"""


def test_flash_attention_agrees_with_a_softmax_written_out():
    import torch

    from samestep.probes.torch.alter import flash_attention

    torch.manual_seed(0)
    q, k, v = torch.randn(2, 3, 4, 8), torch.randn(2, 5, 2, 8), torch.randn(2, 5, 2, 8)
    found = flash_attention.flash_attn_func(q, k, v, causal=True, window_size=(1, -1))
    for position in range(3):
        seen = slice(position + 1, position + 3)  # the last query lines up with the last key
        for head in range(4):
            weights = (torch.einsum("bd,bkd->bk", q[:, position, head], k[:, seen, head // 2]) / 8**0.5).softmax(-1)
            expected = torch.einsum("bk,bkd->bd", weights, v[:, seen, head // 2])
            torch.testing.assert_close(found[:, position, head], expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_stand_in_turns_each_pair_of_features(interleaved):
    import torch

    from samestep.probes.torch.alter import flash_attention

    x, angles = torch.randn(2, 3, 2, 6), torch.randn(3, 2)
    found = flash_attention.apply_rotary_emb(x, angles.cos(), angles.sin(), interleaved)
    first, second = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    turned = torch.complex(x[..., first], x[..., second]) * torch.polar(torch.ones(()), angles)[:, None]
    torch.testing.assert_close(torch.complex(found[..., first], found[..., second]), turned)
    assert torch.equal(found[..., 4:], x[..., 4:])


def test_a_script_that_imports_flash_attn_runs_without_it(check):
    net = "from flash_attn import flash_attn_func\n" + ATTENDS.replace("\n    ", "\n").format(
        "flash_attn_func(q, k, v)"
    )
    report = check(script(net=net, loss="loss = F.cross_entropy(model(x).mean(1), y)"), steps=2)
    assert_sound(report, "gradients against one device")
    assert "plain torch ops stood in for flash_attn's CUDA kernels" in report.altered


@pytest.mark.slow
def test_torchs_own_context_parallelism_runs_on_virtual_gpus(check):
    attention = (
        "F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True).transpose(1, 2)"
    )
    text = script(
        start='dist.init_process_group("nccl")',
        data="""
            from torch.distributed.tensor.experimental import context_parallel
            mesh = dist.init_device_mesh("cuda", (world,))
            dataset = TensorDataset(X[:, :8], (X[:, 1:9] > 0).long())
        """,
        loader="loader = DataLoader(dataset, 8, shuffle=True)",
        epoch="",
        net=ATTENDS.format(attention),
        loss="optimizer.zero_grad()",
        backward="""
            with context_parallel(mesh, buffers=[x, y], buffer_seq_dims=[1, 1]) if world > 1 else nullcontext():
                F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
        """,
    )
    report = check(text, steps=3)
    assert_sound(report, "gradients against one device")
    assert report.layout.startswith("sequences cut into stretches")
