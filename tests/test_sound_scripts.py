"""Correct scripts that tempt a false alarm."""

import subprocess

import pytest
from scripts import AVERAGE, OWN_SEED, no_loader, reducing_optimizer, script, sequences, shuffled_shard

STREAM = """
    class Stream(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            index, count = (worker.id, worker.num_workers) if worker else (0, 1)
            order = torch.randperm(96, generator=torch.Generator().manual_seed(epoch))
            return ((X[i], Y[i]) for i in order[rank * count + index :: world * count])
"""
CUDA = {
    "start": 'dist.init_process_group("nccl")\ntorch.cuda.set_device(int(os.environ["LOCAL_RANK"]))',
    "wrap": "model = DDP(net.cuda(), device_ids=[rank])",
}
ON_CUDA = "x, y = x.to(rank), y.cuda()\n"

SOUND = {
    "reduced by hand": dict(wrap="model = net", reduce=AVERAGE),
    "weights averaged after each step": dict(
        wrap="model = net",
        step="optimizer.step()\nfor p in net.parameters():\n    dist.all_reduce(p.data)\n    p.data /= world",
    ),
    "gradients summed at a lower rate": dict(
        wrap="model = net",
        optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0.1 / world)",
        reduce="for p in net.parameters():\n    dist.all_reduce(p.grad)",
    ),
    "a closure": dict(
        optimizer="optimizer = torch.optim.LBFGS(net.parameters(), max_iter=3)",
        loss="""
            def closure():
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                dist.all_reduce(loss := loss.detach())
                return loss / world
        """,
        backward="",
        step="optimizer.step(closure)",
    ),
    "ZeroRedundancyOptimizer": dict(
        optimizer="from torch.distributed.optim import ZeroRedundancyOptimizer\n"
        "optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.Adam, lr=0.01)"
    ),
    "two optimizers": dict(
        optimizer="optimizer, other = (torch.optim.Adam(layer.parameters()) for layer in net[::2])",
        backward="net.zero_grad()\nloss.backward()",
        step="optimizer.step()\nother.step()",
    ),
    "a stream with workers": dict(data=STREAM, loader="loader = DataLoader(Stream(), 8, num_workers=2)", epoch=""),
    "accumulation divided by the world size": dict(
        batches="for window in zip(*[iter(loader)] * (4 // world)):",
        net="net = nn.Sequential(nn.Linear(10, 16), nn.Dropout(0.2), nn.Linear(16, 4))",
        before=OWN_SEED,
        loss="",
        backward=(
            "optimizer.zero_grad()\nfor x, y in window:\n    (F.cross_entropy(model(x), y) / len(window)).backward()"
        ),
    ),
    "mixup with a NumPy share": dict(
        before=f"np.random.seed(rank)\n{OWN_SEED}",
        loss="""
            share, partners = np.random.beta(1, 1), torch.randperm(len(x))
            out = model(share * x + (1 - share) * x[partners])
            loss = share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[partners])
        """,
    ),
    "a compression hook": dict(
        before="from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook\n"
        "model.register_comm_hook(None, fp16_compress_hook)"
    ),
    "gradients that are reduced by hand in bfloat16": dict(
        wrap="model = net",
        reduce="for p in net.parameters():\n    sent = p.grad.bfloat16()\n    dist.all_reduce(sent)\n"
        "    p.grad.copy_(sent / world)",
    ),
    "a moving-average teacher": dict(
        before="teacher = copy.deepcopy(net).requires_grad_(False)",
        loss="with torch.no_grad():\n    target = teacher(x)\nloss = F.mse_loss(model(x), target + x[:, :4])",
        step="optimizer.step()\nfor t, p in zip(teacher.parameters(), net.parameters()):\n    t.lerp_(p.detach(), 0.1)",
    ),
    "dropout under activation checkpointing": dict(
        net="""
            from torch.utils.checkpoint import checkpoint
            class Net(nn.Sequential):
                def forward(self, x):
                    return checkpoint(super().forward, x, use_reentrant=False)
            net = Net(nn.Linear(10, 16), nn.Dropout(0.2), nn.GELU(), nn.Linear(16, 4))
        """,
        before=OWN_SEED,
    ),
    "one loader, sliced by rank": dict(
        loader="loader = DataLoader(dataset, 16, shuffle=True)",
        epoch="",
        loss="loss = F.cross_entropy(model(x[rank::world]), y[rank::world])",
    ),
    "no loader": dict(no_loader("torch.randint(96, (8,))"), before=OWN_SEED),
    "no loader, and a count of valid targets": dict(
        no_loader("rng.choice(96, 32 // world)"),
        before="rng = np.random.default_rng(rank)",
        loss=sequences()["loss"],
    ),
    "a hard-coded batch size": dict(
        before="BATCH = 8", loss='loss = F.cross_entropy(model(x.view(BATCH, -1)), y, reduction="sum") / BATCH'
    ),
    "Join": dict(
        shuffled_shard(81),
        optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0.1)",
        batches="with model.join():\n    for x, y in loader:",
    ),
    "unequal epochs cut to one length": dict(
        shuffled_shard(801),
        batches="for x, y in itertools.islice(loader, 800 // world // 8):",
        epoch_end="dist.barrier()",
    ),
    "a step that all ranks skip": dict(
        reduce="dist.all_reduce(loss := loss.detach())\nif loss / world > 1.42:\n    continue"
    ),
    "sparse gradients": dict(
        data="dataset = TensorDataset(torch.randint(50, (96, 5)), Y)",
        net="net = nn.Sequential(nn.EmbeddingBag(50, 8, sparse=True), nn.Linear(8, 4))",
        optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0.1)",
    ),
    "sampling with replacement": dict(
        loader=(
            f"{OWN_SEED}\nloader = DataLoader(dataset, 8, sampler=WeightedRandomSampler(torch.ones(96), 96 // world))"
        ),
        epoch="",
    ),
    "a schedule counted from the dataset": dict(
        before="scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(dataset) // (8 * world))",
        step="optimizer.step()\nscheduler.step()",
    ),
    "a scaled rate above a fixed floor": dict(
        optimizer="optimizer = torch.optim.SGD(net.parameters(), lr=0.05 * world)",
        before="scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 3 * len(loader), eta_min=0.001)",
        step="optimizer.step()\nscheduler.step()",
    ),
    "one seed that picks rows of each rank's own shard": dict(
        no_loader("torch.randint(len(X), (16 // world,))"), before="X, Y = X[rank::world], Y[rank::world]"
    ),
    "a dataset that samples at random": dict(
        data="""
            class Windows(TensorDataset):
                def __getitem__(self, index):
                    return torch.randn(10), index % 1
        """,
        loader=f"{OWN_SEED}\nloader = DataLoader(Windows(X), 8)",
        epoch="",
    ),
    "a peek at the loader": dict(before="net(next(iter(loader))[0])"),
    "bfloat16 weights": dict(
        wrap="model = DDP(net.bfloat16())", loss="loss = F.cross_entropy(model(x.bfloat16()).float(), y)"
    ),
    "left padding with positions from the mask": sequences("left", positions="(x != 0).cumsum(1)"),
    "a collate_fn that masks at random": sequences(collated="x, x * (torch.rand(x.shape) < 0.7)"),
    "a mask of minus infinity": dict(
        loss='loss = F.cross_entropy(model(x).masked_fill(torch.arange(4) == 3, float("-inf")), y.clamp(max=2))'
    ),
    "an optimizer that reduces for itself": reducing_optimizer("world"),
    "an optimizer whose noise is broadcast": dict(
        optimizer="""
            class Noisy(torch.optim.SGD):
                def step(self):
                    super().step()
                    for p in self.param_groups[0]["params"]:
                        dist.broadcast(noise := torch.randn_like(p), 0)
                        p.data += 0.05 * noise
            optimizer = Noisy(net.parameters(), lr=0.01)
        """,
        before=OWN_SEED,
    ),
    "trial forward passes before the wrap, one on a single rank": dict(
        net=f"{OWN_SEED}\nnet = nn.Sequential(nn.Linear(10, 16), nn.Dropout(0.2), nn.Linear(16, 4))",
        wrap="with torch.no_grad():\n    net(X[:2])\nif rank == 0:\n    net(X[:3])\nmodel = DDP(net)",
    ),
    "an average that its first update overwrites": dict(
        net=f"""
            {OWN_SEED}
            class Task(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.average, self.net = copy.deepcopy(net), DDP(net)
                def forward(self, x):
                    return self.net(x)
            net = nn.Linear(10, 4)
        """,
        wrap="model, share = Task(), 1.0",
        step="optimizer.step()\nfor a, p in zip(model.average.parameters(), net.parameters()):\n"
        "    a.data.lerp_(p.data, share)\nshare = 0.1",
    ),
    "a running mean that is zero but for rounding": dict(
        CUDA,
        net="net = nn.Sequential(nn.SyncBatchNorm(10), nn.Linear(10, 8, bias=False), nn.SyncBatchNorm(8), nn.Tanh())",
        before="net[0].bias.requires_grad_(False)\nmodel = DDP(net)",
    ),
    "ranks that keep stretches of the same rows": dict(
        data="dataset = TensorDataset(torch.randn(96, 6, 10), torch.randint(4, (96, 6)))",
        loader="loader = DataLoader(dataset, 8, shuffle=True, generator=torch.Generator().manual_seed(1))",
        epoch="",
        loss="x, y = (t.chunk(world, 1)[rank] for t in (x, y))\n"
        "loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())",
    ),
    "an endless sampler that repeats on one device too": dict(
        loader="rng = random.Random(rank)\n"
        "loader = DataLoader(dataset, 8, sampler=iter(lambda: rng.randrange(96), None))",
        epoch="",
    ),
    "each sample repeated on purpose, with its copies on all ranks": dict(
        loader="loader = DataLoader(dataset, 8, sampler=torch.arange(96).repeat_interleave(4).tolist()[rank::world])",
        epoch="if epoch:\n    break",
    ),
    "a batch fetched ahead, and an evaluation on one rank before it trains": dict(
        epoch="""
            sampler.set_epoch(epoch)
            batches = iter(loader)
            first = next(batches)
            if rank == 0:
                with torch.no_grad():
                    for held_out, _ in itertools.islice(DataLoader(dataset, 8), 3):
                        net.eval()(held_out)
                net.train()
        """,
        batches="for x, y in itertools.chain([first], batches):",
    ),
    "a profiler's adapter that runs the model before the wrap": dict(
        net=f"{OWN_SEED}\nnet = nn.Linear(10, 4)\nwith torch.no_grad():\n    nn.Sequential(net)(X)\n"
        "    (spare := copy.deepcopy(net))(X)"
    ),
    "a spare model that only one device builds": dict(
        net="spare = nn.Linear(10, 4) if world == 1 else torch.sin\nspare(X[:1])\nnet = nn.Linear(10, 4)\nnet(X[:1])"
    ),
    "a loader that keeps its iterator, and numbers its rows": dict(
        loader="""
            class Kept(DataLoader):
                def __iter__(self):
                    return self._get_iterator()
            def collate(items):
                return *default_collate(items), torch.arange(len(items)).repeat(2)
            sampler = DistributedSampler(dataset)
            loader = Kept(dataset, 8, sampler=sampler, collate_fn=collate)
        """,
        batches="for x, y, owners in loader:",
        loss="loss = F.cross_entropy(model(x)[owners], y[owners])",
    ),
    "a collate_fn that sorts, with dropout": dict(
        loader="sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 8, sampler=sampler, "
        "collate_fn=lambda items: default_collate(sorted(items, key=lambda item: float(item[0][0]))))",
        net="net = nn.Sequential(nn.Linear(10, 16), nn.Dropout(0.3), nn.Linear(16, 4))",
        before=OWN_SEED,
    ),
    "a packed RNN on sorted rows, with dropout": dict(
        sequences(collated="x, torch.tensor([len(row) for row in rows])"),
        loader="sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 4, sampler=sampler, "
        "collate_fn=lambda rows: collate(sorted(rows, key=len, reverse=True)))",
        net="""
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.tokens, self.rnn = nn.Embedding(20, 8), nn.GRU(8, 8, 2, dropout=0.2)
                def forward(self, x, lengths):
                    hidden = F.dropout(self.tokens(x), 0.2)
                    return self.rnn(nn.utils.rnn.pack_padded_sequence(hidden, lengths, batch_first=True))[1]
            net = Net()
        """,
        loss="loss = model(x, y).square().mean()",
    ),
    "a batch object and no loader": dict(
        no_loader("torch.randint(96, (8,))"),
        net="""
            from dataclasses import dataclass
            Batch = dataclass(type("Batch", (), {"__annotations__": {"x": object}}), frozen=True)
            class Net(nn.Linear):
                def forward(self, batch):
                    return super().forward(batch.x)
            net = Net(10, 4)
        """,
        before=OWN_SEED,
        loss="loss = F.cross_entropy(model(Batch(x)), y)",
    ),
    "a TensorDict": dict(
        no_loader("torch.randint(96, (8,))"),
        net="""
            from tensordict import TensorDict
            class Net(nn.Linear):
                def forward(self, state):
                    return super().forward(state["seen", "x"])
            net = Net(10, 4)
        """,
        before=OWN_SEED,
        loss='loss = F.cross_entropy(model(TensorDict({"seen": {"x": x}}, batch_size=[8])), y)',
    ),
    "a dataset that drops labels with a generator of its own": dict(
        data="""
            class Dropping(TensorDataset):
                rng = np.random.RandomState(rank)
                def __getitem__(self, index):
                    return X[index], 0 if self.rng.rand() < 0.1 else int(Y[index])
            dataset = Dropping(X)
        """
    ),
    "one random matrix for the whole batch": dict(
        before="shared = torch.Generator().manual_seed(5)",
        net="net = nn.Linear(10, 8)",
        loss="loss = (model(x) @ torch.randn(8, 20, generator=shared)).square().mean()",
    ),
    "FSDP2": dict(wrap="from torch.distributed.fsdp import fully_shard\nmodel = fully_shard(net)"),
    "CUDA, with SyncBatchNorm, autocast, a scaler and compile": dict(
        CUDA,
        net="net = nn.Sequential(nn.Linear(10, 16), nn.SyncBatchNorm(16), nn.Tanh(), nn.Linear(16, 4))",
        before="scaler = torch.amp.GradScaler()\nmodel = torch.compile(model)",
        loss=ON_CUDA + 'with torch.autocast("cuda"):\n    loss = F.cross_entropy(model(x), y)',
        backward="optimizer.zero_grad()\nscaler.scale(loss).backward()",
        step="scaler.step(optimizer)\nscaler.update()",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_it_is_the_same_with_no_warning(check, name):
    report = check(script(**SOUND[name]))
    assert (report.verdict, [f for f in report.findings if f.severity != "note"]) == ("same", []), (
        report.script_output or report.reason
    )
    assert report.steps_compared > 0


def test_five_ranks_with_a_padded_epoch(check):
    report = check(script(), n=5)
    assert (report.verdict, [(f.cause, f.severity) for f in report.findings]) == ("same", [("data-duplicated", "note")])
    assert report.changes[0] == "global batch 8 -> 40"


def test_a_long_epoch_and_a_long_evaluation_are_shortened_and_the_report_says_so(check):
    report = check(
        script(
            **shuffled_shard(16000),
            epoch_end=(
                "net.eval()\nwith torch.no_grad():\n    for x, _ in DataLoader(dataset):\n        net(x)\nnet.train()"
            ),
        )
    )
    assert (report.verdict, report.steps_compared) == ("same", 15)
    assert "986 batches in the middle of an epoch were skipped, to reach its end" in report.altered
    assert "a long evaluation was cut short" in report.altered


def test_observing_changes_no_bit_of_the_weights(check, workspace):

    text = script(
        net="net = nn.Sequential(nn.Linear(10, 16), nn.Dropout(0.3), nn.LayerNorm(16), nn.Linear(16, 4))",
        loader="loader = DataLoader(Subset(dataset, range(rank, 96, world)), 16, shuffle=True, num_workers=1)",
        epoch="",
        before=OWN_SEED,
        reduce="nn.utils.clip_grad_norm_(net.parameters(), 0.5)",
        after=(
            'if rank == 0:\n    print("bits", '
            "nn.utils.parameters_to_vector(net.parameters()).detach().numpy().tobytes().hex())"
        ),
    )
    report = check(text)
    observed = next(workspace.joinpath(report.folder).glob("1-record/output.log")).read_text()
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    plain = subprocess.run(["torchrun", *loopback, "--nproc-per-node=2", "train.py"], capture_output=True, text=True)
    assert observed.partition("bits ")[2].split()[0] == plain.stdout.partition("bits ")[2].split()[0]
