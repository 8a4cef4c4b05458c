"""Builds small training scripts: one sound loop, with any of its parts replaced."""

from textwrap import dedent, indent

TEMPLATE = """\
import copy, itertools, os, random, sys, time
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import *

{start}
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
X = torch.randn(96, 10)
Y = X[:, :4].argmax(1)
{data}
{loader}
{net}
{wrap}
{optimizer}
{before}
{loop}
{after}
dist.destroy_process_group()
"""
SOUND = {
    "start": 'dist.init_process_group("gloo")',
    "data": "dataset = TensorDataset(X, Y)",
    "loader": "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, batch_size=8, sampler=sampler)",
    "net": "net = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 4))",
    "wrap": "model = DDP(net)",
    "optimizer": "optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)",
    "before": "",
    "epoch": "sampler.set_epoch(epoch)",
    "batches": "for x, y in loader:",
    "loss": "loss = F.cross_entropy(model(x), y)",
    "backward": "optimizer.zero_grad()\nloss.backward()",
    "reduce": "",
    "step": "optimizer.step()",
    "epoch_end": "",
    "after": "",
}
AVERAGE = "for p in net.parameters():\n    dist.all_reduce(p.grad)\n    p.grad /= world"
OWN_SEED = "torch.manual_seed(rank)"


def script(**changes):
    assert set(changes) <= set(SOUND), set(changes) - set(SOUND)
    parts = {name: dedent(text).strip("\n") for name, text in {**SOUND, **changes}.items()}
    body = "\n".join(filter(None, (parts[name] for name in ("loss", "backward", "reduce", "step"))))
    epoch = "\n".join(filter(None, (parts["epoch"], parts["batches"], indent(body, " " * 8), parts["epoch_end"])))
    return TEMPLATE.format(**parts, loop="for epoch in range(3):\n" + indent(epoch, " " * 4))


def shuffled_shard(size):
    """Parts for data that is sharded by hand."""
    return {
        "data": f"X = torch.randn({size}, 10)\nY = X[:, :4].argmax(1)\n"
        "dataset = TensorDataset(X[rank::world], Y[rank::world])",
        "loader": "loader = DataLoader(dataset, batch_size=8, shuffle=True)",
        "epoch": "",
    }


def no_loader(pick):
    return {"loader": "", "epoch": "", "batches": f"for x, y in ((X[i], Y[i]) for i in ({pick} for _ in range(5))):"}


def sequences(side="right", positions="torch.arange(x.shape[1])", collated="x, x"):
    """Parts for a token model on padded batches, with a sound loss."""
    return {
        "data": f"""
            dataset = [torch.randint(2, 20, (int(n),)) for n in torch.randint(3, 12, (64,))]
            def collate(rows):
                x = pad_sequence(rows, batch_first=True, padding_side="{side}")
                return {collated}
        """,
        "loader": "sampler = DistributedSampler(dataset)\n"
        "loader = DataLoader(dataset, batch_size=4, sampler=sampler, collate_fn=collate)",
        "net": f"""
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.tokens, self.positions = nn.Embedding(20, 8), nn.Embedding(16, 8)
                    self.head = nn.Sequential(nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 20))
                def forward(self, x):
                    return self.head(self.tokens(x) + self.positions({positions})).transpose(1, 2)
            net = Net()
        """,
        "before": OWN_SEED,
        "loss": """
            count = (y != 0).sum()
            dist.all_reduce(count)
            loss = F.cross_entropy(model(x), y, ignore_index=0, reduction="sum") * world / count
        """,
    }


def reducing_optimizer(divisor):
    """Parts for a script with no wrapper, whose optimizer reduces the gradients itself."""
    return {
        "wrap": "model = net",
        "optimizer": f"""
            class Reducing(torch.optim.Optimizer):
                @torch.no_grad()
                def step(self):
                    for p in self.param_groups[0]["params"]:
                        dist.all_reduce(p.grad)  # here
                        p -= 0.1 * p.grad / {divisor}
            optimizer = Reducing(net.parameters(), {{}})
        """,
    }
