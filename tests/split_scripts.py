"""Random small scripts that split one model in each of the ways, with one planted fault or none.

Each starts from the same weights on any number of ranks, has a fixed global batch, and defines `predict`.
"""

import random
from dataclasses import dataclass
from textwrap import dedent

from scripts import script

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.gate, self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(self.gain * F.silu(self.gate(h)) * self.up(h))

net = nn.Sequential(nn.Linear(10, WIDTH), *(Block() for _ in range(4)), nn.Linear(WIDTH, 4))
"""
COLLECTIVES = """
def summed(x, group):
    x = x.contiguous().clone()
    dist.all_reduce(x, group=group)
    return x

class Enter(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: summed(grad, mesh["tp"].get_group()))

class Leave(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: summed(x, mesh["tp"].get_group()))
    backward = staticmethod(lambda ctx, grad: grad)
"""
OVER_REPLICAS = """
for p in net.parameters():
    dist.all_reduce(p.grad, group=mesh["dp"].get_group())
    p.grad /= replicas
"""
# How a fused weight's output is cut into gate and value, and which of its rows a rank must hold for that.
FUSED = {
    "chunk": ("h.chunk(2, -1)", "torch.arange(2 * HIDDEN).view(2, tp, -1)[:, own].flatten()"),
    "slices": (
        "h[..., : HIDDEN // tp], h[..., HIDDEN // tp :]",
        "torch.arange(2 * HIDDEN).view(2, tp, -1)[:, own].flatten()",
    ),
    "sections first": (
        "h.unflatten(-1, (2, -1)).unbind(-2)",
        "torch.arange(2 * HIDDEN).view(2, tp, -1)[:, own].flatten()",
    ),
    "pairs": ("h.unflatten(-1, (-1, 2)).unbind(-1)", "torch.arange(2 * HIDDEN).view(tp, -1)[own]"),
}
OWN_PIECES_NORM = """
held = [p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad for p in net.parameters() if p.grad is not None]
norm = torch.cat([piece.flatten() for piece in held]).norm()
for piece in held:
    piece.mul_(min(1, 0.2 / norm))  # here
"""


@dataclass(frozen=True)
class SplitScript:
    text: str
    num_ranks: int
    cause: str | None


class Chooser(random.Random):
    def __init__(self, seed, cause):
        super().__init__(seed)
        self.cause = cause
        self.may_clip = cause != "gradient-scale"  # a clip that always binds would hide that from the oracle

    def plant(self, cause, wrong, right=""):
        return wrong if cause == self.cause else right


def lines(*texts):
    return "\n".join(dedent(text).strip("\n") for text in texts if text)


def _mesh(tp):
    return f"""
        from torch.distributed.device_mesh import init_device_mesh
        tp = min({tp}, world)
        mesh = init_device_mesh("cpu", (world // tp, tp), mesh_dim_names=("dp", "tp"))
        replicas, replica, own = world // tp, rank // tp, rank % tp
    """


def _loader(choose):
    shard = choose.plant("data-not-shared", "world, rank)  # here", "replicas, replica)")
    shard = choose.plant("data-duplicated", "1, 0)  # here", shard)
    return (
        f"sampler = DistributedSampler(dataset, {shard}\nloader = DataLoader(dataset, 24 // replicas, sampler=sampler)"
    )


def _scaled(choose):
    return "optimizer.zero_grad()\n" + choose.plant(
        "gradient-scale", "(loss / world).backward()  # here", "loss.backward()"
    )


def dtensor(choose):
    num_ranks = 4 if choose.cause in ("clip-before-sync", "data-duplicated") else choose.choice([2, 4])
    by_fsdp = choose.cause == "clip-before-sync" or choose.random() < 0.6
    sum_gain = (
        'for block in net[1:-1]:\n    block.gain.register_hook(lambda grad: summed(grad, mesh["tp"].get_group()))'
    )
    if by_fsdp:
        sum_gain = """
            for block in net[1:-1]:
                dist.all_reduce(block.gain.grad.to_local(), group=mesh["tp"].get_group())
        """
    sum_gain = "" if choose.cause == "gradient-not-synced" else sum_gain
    average = OVER_REPLICAS.replace("p.grad,", 'p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad,')
    clip = """
        norms = [p.grad.norm() for p in net.parameters()]
        norm = torch.stack([n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms]).norm()
        for p in net.parameters():
            p.grad.mul_(min(1.0, 0.2 / norm.item()))
    """
    return num_ranks, dict(
        before_data=lines(_mesh(2), COLLECTIVES),
        wrap=lines(
            """
            from torch.distributed.fsdp import fully_shard
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
            for block in net[1:-1]:
                plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(block, mesh["tp"], plan)
            """,
            'for part in [*net[1:-1], net]:\n    fully_shard(part, mesh=mesh["dp"])' if by_fsdp else sum_gain,
            "model = net",
        ),
        backward=_scaled(choose) + choose.plant("gradient-not-synced", "  # here"),
        reduce=lines(
            sum_gain if by_fsdp else average,
            choose.plant("clip-before-sync", OWN_PIECES_NORM, clip * choose.randint(0, 1) * choose.may_clip),
        ),
    )


def hybrid(choose):
    clip = "nn.utils.clip_grad_norm_(net.parameters(), 0.2)" * choose.randint(0, 1) * choose.may_clip
    return 4, dict(
        before_data=lines(_mesh(2), "replicas, replica = world, rank"),
        wrap="""
            from torch.distributed.fsdp import fully_shard
            for part in [*net[1:-1], net]:
                fully_shard(part, mesh=mesh)
            model = net
        """,
        backward=_scaled(choose),
        reduce=choose.plant("clip-before-sync", OWN_PIECES_NORM, clip),
    )


def fsdp1(choose):
    strategies = ["FULL_SHARD", "SHARD_GRAD_OP"] + ["NO_SHARD"] * (choose.cause != "clip-before-sync")
    options = (
        f"use_orig_params={choose.random() < 0.5}, sharding_strategy=fsdp.ShardingStrategy.{choose.choice(strategies)}"
        + choose.plant("gradient-not-synced", ", ignored_modules=[net[-1]]")
    )
    clip = "model.clip_grad_norm_(0.2)" * choose.randint(0, 1) * choose.may_clip
    return choose.randint(2, 3), dict(
        before_data="replicas, replica = world, rank",
        wrap=f"""
            from torch.distributed import fsdp
            policy = fsdp.wrap.ModuleWrapPolicy({{Block}})
            model = fsdp.FullyShardedDataParallel(net, auto_wrap_policy=policy, device_id="cpu", {options})
        """,
        backward=_scaled(choose) + choose.plant("gradient-not-synced", "  # here"),
        reduce=choose.plant("clip-before-sync", "nn.utils.clip_grad_norm_(model.parameters(), 0.2)  # here", clip),
    )


def zero(choose):
    stage = {"stage": choose.randint(0, 3), "stage3_param_persistence_threshold": choose.choice([0, 20])}
    if stage["stage"] and choose.random() < 0.3:
        stage["offload_optimizer"] = {"device": "cpu"}
    config = {
        "gradient_clipping": choose.choice([0, 0.2]) * (choose.cause is None),
        "zero_optimization": stage,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    weights = choose.plant("loss-weighting", ", weight=torch.tensor([1, 5, 0.2, 2]))  # here", ")")
    return choose.randint(2, 3), dict(
        before_data="""
            os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank))
            import deepspeed
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
            replicas, replica = world, rank
        """,
        wrap="",
        before=f"""
            config = {{"train_micro_batch_size_per_gpu": 24 // world, **{config}}}
            model, *_ = deepspeed.initialize(model=net, optimizer=optimizer, config=config)
        """,
        loss=f"loss = F.cross_entropy(model(x), y{weights}",
        backward=choose.plant("gradient-scale", "model.backward(loss / world)  # here", "model.backward(loss)"),
        step="model.step()",
    )


def plain_shards(choose):
    cut, rows = FUSED[choose.choice(sorted(FUSED))]
    entered = choose.plant("gradient-not-synced", "self.norm(x)", "Enter.apply(self.norm(x))")
    result = choose.plant(
        "split-output-differs",
        "Leave.apply(F.linear(F.silu(gate) * value, self.down, self.bias))  # here",
        "Leave.apply(F.linear(F.silu(gate) * value, self.down)) + self.bias",
    )
    copies = choose.plant("clip-before-sync", "1", '1 if "up." in name or "down" in name else tp')
    clip = f"""
        squares = sum(p.grad.square().sum() / ({copies}) for name, p in net.named_parameters())
        norm = summed(squares, mesh["tp"].get_group()).sqrt()
        for p in net.parameters():
            p.grad.mul_(min(1.0, 0.2 / norm.item())){choose.plant("clip-before-sync", "  # here")}
    """
    return 4 if choose.cause == "data-duplicated" else choose.choice([2, 2, 4]), dict(
        before_data=lines(_mesh(2), COLLECTIVES),
        net=f"""
            class Block(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.norm = nn.LayerNorm(WIDTH)
                    self.up, down = nn.Linear(WIDTH, 2 * HIDDEN), nn.Linear(HIDDEN, WIDTH)
                    rows = {rows}
                    self.up.weight, self.up.bias = (nn.Parameter(p.data[rows]) for p in self.up.parameters())
                    self.down, self.bias = nn.Parameter(down.weight.data.chunk(tp, 1)[own].clone()), down.bias

                def forward(self, x):
                    h = self.up({entered})
                    gate, value = {cut}
                    return x + {result}

            net = nn.Sequential(nn.Linear(10, WIDTH), Block(), Block(), nn.Linear(WIDTH, 4))
        """,
        wrap="model = net",
        backward=_scaled(choose) + choose.plant("gradient-not-synced", "  # here"),
        reduce=lines(
            OVER_REPLICAS, clip * (choose.cause == "clip-before-sync" or choose.randint(0, 1) * choose.may_clip)
        ),
    )


def sends(choose):
    """The first and the last stage share a weight."""
    num_stages = choose.randint(2, 3)
    num_ranks = num_stages * (
        2 if choose.cause == "data-duplicated" or (num_stages == 2 and choose.random() < 0.4) else 1
    )
    share = choose.plant("gradient-scale", "(1 if tp > 1 else count)  # here", "count")
    tie = """
        if tp > 1 and own in (0, tp - 1):
            dist.all_reduce((net[0] if own == 0 else net[-2]).weight.grad, group=ends[replica])
    """
    return num_ranks, dict(
        before_data=lines(
            _mesh(num_stages),
            "ends = [dist.new_group(sorted({first, first + tp - 1})) for first in range(0, world, tp)]",
        ),
        net=lines(
            MODEL,
            """
            layers = [nn.Linear(10, 10), *net[:-1], nn.Linear(WIDTH, 10), nn.Linear(10, 10), nn.Linear(10, 4)]
            layers[-2].weight = layers[0].weight
            net = nn.Sequential(*layers[own * len(layers) // tp : (own + 1) * len(layers) // tp])
            del layers

            def forward(x):
                if own:
                    x = x.new_empty(len(x), WIDTH)
                    dist.recv(x, rank - 1)
                    x.requires_grad_()
                out = net(x)
                if own < tp - 1:
                    dist.send(out.detach(), rank + 1)
                return x, out
            """,
        ),
        wrap="model = lambda x: forward(x)[1] if own == tp - 1 else forward(x) and None",
        loss=f"count = {choose.choice([1, 2, 3]) if choose.cause != 'gradient-scale' else 2}",
        backward=f"""
            optimizer.zero_grad()
            for part, targets in zip(x.chunk(count), y.chunk(count)):
                given, out = forward(part)
                if own == tp - 1:
                    loss = F.cross_entropy(out, targets) / {share}
                    loss.backward(){choose.plant("gradient-not-synced", "  # here")}
                else:
                    gradient = torch.empty_like(out)
                    dist.recv(gradient, rank + 1)
                    out.backward(gradient)
                if own:
                    dist.send(given.grad, rank - 1)
        """,
        reduce=lines("" if choose.cause == "gradient-not-synced" else tie, OVER_REPLICAS),
    )


def pipelining(choose):
    name = choose.choice(["GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble"])
    each = 2 if name.startswith("Interleaved") else 1
    scale = choose.plant("gradient-scale", ", scale_grads=False)  # here", ")")
    return 2, dict(
        before_data=_mesh(2),
        wrap=f"""
            from torch.distributed import pipelining
            if world > 1:
                count = {each} * world
                cuts = [net[index * len(net) // count : (index + 1) * len(net) // count] for index in range(count)]
                stages = [pipelining.PipelineStage(cuts[i], i, count, "cpu") for i in range(rank, count, world)]
                stages = stages if len(stages) > 1 else stages[0]
                schedule = pipelining.Schedule{name}(stages, 4, F.cross_entropy{scale}
            model = net if world == 1 else lambda x: schedule.step(*[x][rank:], target=Y[: len(x)])
        """,
        loss="optimizer.zero_grad()",
        backward="""
            if world == 1:
                F.cross_entropy(net(x), y).backward()
            elif rank == 0:
                schedule.step(x)
            else:
                schedule.step(target=y)
        """,
    )


def experts(choose):
    stacked = choose.random() < 0.5
    held = "nn.Parameter(torch.stack([layer.weight.data for layer in own]))" if stacked else "nn.ModuleList(own)"
    apply = "F.linear(piece, expert)" if stacked else "expert(piece)"
    unreduced = choose.plant("gradient-not-synced", ' and "router" not in name')
    scaled = choose.plant("gradient-scale", '1 if "experts" in name else world  # here', "world")
    return 2, dict(
        before_data="replicas, replica = world, rank",
        net=f"""
            class Exchange(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x, incoming, outgoing):
                    ctx.sizes = outgoing, incoming
                    result = x.new_empty(sum(incoming), x.shape[1])
                    dist.all_to_all_single(result, x.contiguous(), incoming, outgoing)
                    return result

                backward = staticmethod(lambda ctx, grad: (Exchange.apply(grad, *ctx.sizes), None, None))

            class Mixture(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.router = nn.Linear(WIDTH, 4)
                    own = [nn.Linear(WIDTH, WIDTH) for _ in range(4)][rank * 4 // world : (rank + 1) * 4 // world]
                    self.experts = {held}

                def forward(self, x):
                    gate, choice = self.router(x).softmax(-1).max(-1)
                    order, sent = choice.argsort(stable=True), torch.bincount(choice, minlength=4)
                    got = torch.empty_like(sent)
                    dist.all_to_all_single(got, sent)
                    outgoing, incoming = (counts.view(world, -1).sum(1).tolist() for counts in (sent, got))
                    pieces = Exchange.apply(x[order], incoming, outgoing).split(got.tolist())
                    results = [{apply} for piece, expert in zip(pieces, itertools.cycle(self.experts))]
                    return x + gate[:, None] * Exchange.apply(torch.cat(results), outgoing, incoming)[order.argsort()]

            net = nn.Sequential(nn.Linear(10, WIDTH), Mixture(), nn.Tanh(), Mixture(), nn.Linear(WIDTH, 4))
        """,
        wrap="model = net",
        backward="optimizer.zero_grad()\nloss.backward()" + choose.plant("gradient-not-synced", "  # here"),
        reduce=f"""
            for name, p in net.named_parameters():
                if "experts" not in name{unreduced}:
                    dist.all_reduce(p.grad)
                p.grad /= {scaled}
        """,
    )


def context(choose):
    """Each of a sample's ten values is a position, and is scored by itself."""
    positions = choose.plant(
        "split-output-differs", "torch.arange(10 // tp)  # here", "torch.arange(10).chunk(tp)[own]"
    )
    return 4 if choose.cause == "data-duplicated" else choose.choice([2, 2, 4]), dict(
        before_data=_mesh(2),
        net=f"""
            class Gather(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    parts = [torch.empty_like(x) for _ in range(tp)]
                    dist.all_gather(parts, x.contiguous(), group=mesh["tp"].get_group())
                    return torch.cat(parts, 1)

                @staticmethod
                def backward(ctx, grad):
                    grad = grad.contiguous().clone()
                    dist.all_reduce(grad, group=mesh["tp"].get_group())
                    return grad.chunk(tp, 1)[own]

            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.embed, self.place = nn.Linear(1, WIDTH), nn.Embedding(10, WIDTH)
                    self.key, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)

                def forward(self, x):
                    positions = {positions}
                    x = self.embed(x[..., None]) + self.place(positions.to(x.device))
                    keys = Gather.apply(self.key(x))
                    return self.head(x + F.scaled_dot_product_attention(x, keys, keys))

            net = Net()
        """,
        wrap="wrapped = DDP(net)\nmodel = lambda x: wrapped(x.chunk(tp, 1)[own])",
        loss="loss = F.cross_entropy(model(x).flatten(0, 1), y.repeat_interleave(10 // tp))",
        backward=_scaled(choose),
        after="predict = lambda x: Gather.apply(model(x))",
    )


# Each layout's faults.
LAYOUTS = {
    dtensor: ("data-not-shared", "gradient-not-synced", "clip-before-sync", "gradient-scale", "data-duplicated"),
    hybrid: ("clip-before-sync", "gradient-scale", "data-duplicated"),
    fsdp1: ("clip-before-sync", "gradient-not-synced", "gradient-scale", "data-duplicated"),
    zero: ("gradient-scale", "loss-weighting", "data-duplicated"),
    plain_shards: (
        "split-output-differs",
        "clip-before-sync",
        "gradient-not-synced",
        "data-not-shared",
        "gradient-scale",
        "data-duplicated",
    ),
    sends: ("gradient-not-synced", "data-not-shared", "gradient-scale", "data-duplicated"),
    pipelining: ("gradient-scale", "data-not-shared"),
    experts: ("gradient-scale", "gradient-not-synced", "data-duplicated"),
    context: ("split-output-differs", "gradient-scale", "data-duplicated"),
}


def split_script(layout, seed=0, cause=None, **changes):
    """`changes` replace parts of the script, or are functions of them."""
    choose = Chooser(seed, cause)
    num_ranks, parts = layout(choose)
    sizes = f"WIDTH, HIDDEN = {choose.choice([6, 8, 15])}, {choose.choice([8, 12])}"
    parts = {
        "data": lines(sizes, parts.pop("before_data"), "dataset = TensorDataset(X, Y)"),
        "loader": _loader(choose),
        "net": MODEL,
        "optimizer": "optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, foreach=False)",
        "after": "predict = model",
        **parts,
    }
    for name, change in changes.items():
        parts[name] = change(dedent(parts.get(name, ""))) if callable(change) else change
    return SplitScript(script(**parts), num_ranks, cause)


def split_script_for_gpus(layout, cause=None):
    on_the_cpu = split_script(
        layout,
        seed=1,
        cause=cause,
        start='dist.init_process_group("nccl")\ntorch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
        data=lambda data: "X, Y = X.cuda(), Y.cuda()\n" + data,
        net=lambda net: net + "\nnet.cuda()",
    )
    text = on_the_cpu.text.replace('device_id="cpu"', "device_id=rank").replace('"cpu"', '"cuda"')
    return SplitScript(text, on_the_cpu.num_ranks, cause)


def split_mutant(layout, seed, faulty):
    causes = LAYOUTS[layout]
    return split_script(layout, seed, causes[seed % len(causes)] if faulty else None)
