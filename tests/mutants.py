"""Random small training scripts, each with one planted fault or none."""

import random
from dataclasses import dataclass

from scripts import AVERAGE, script

CAUSES = (
    "init-differs gradient-not-synced state-not-synced stale-gradient gradient-scale loss-weighting batch-statistics "
    "cross-sample-loss clip-before-sync non-finite collective-mismatch data-duplicated data-lost data-order-repeats "
    "rng-shared hyperparameter-differs schedule-differs step-skipped"
).split()
SCHEDULERS = ["ExponentialLR(optimizer, 0.95)", "CosineAnnealingLR(optimizer, 3 * len(loader))"]


@dataclass(frozen=True)
class Mutant:
    seed: int
    text: str
    num_ranks: int
    cause: str | None
    batch: str  # each rank's batch size, as the script writes it


def _model(rng, cause):
    width, activation = rng.choice([8, 12, 24]), rng.choice(["Tanh", "ReLU", "GELU", "SiLU"])
    kind = rng.choice(["mlp", "conv", "attention"])
    layers = {
        "mlp": [f"nn.Linear(10, {width})"],
        "conv": [
            "nn.Unflatten(1, (1, 10))",
            "nn.Conv1d(1, 4, 3)",
            "nn.MaxPool1d(2)",
            "nn.Flatten()",
            f"nn.Linear(16, {width})",
        ],
        "attention": [
            "nn.Unflatten(1, (2, 5))",
            "nn.Linear(5, 8)",
            "nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)",
            "nn.Flatten()",
            f"nn.Linear(16, {width})",
        ],
    }[kind]
    norm = "BatchNorm1d" if cause == "batch-statistics" else rng.choice(["LayerNorm", "Identity", "SyncBatchNorm"])
    layers += [f"nn.{norm}({width})", f"nn.{activation}()"]
    for _ in range(rng.randint(0, 2)):
        layers += [f"nn.Linear({width}, {width})", f"nn.{activation}()", f"nn.Dropout({rng.choice([0, 0.2])})"]
    return (
        f"net = nn.Sequential({', '.join(layers)}, nn.Linear({width}, "
        "4))\nnet.register_buffer('centre', torch.zeros(10))"
    )


def mutant(seed, faulty):
    rng = random.Random(f"{seed} {faulty}")
    cause, num_ranks = CAUSES[seed % len(CAUSES)] if faulty else None, rng.randint(2, 4)

    def plant(name, wrong, right):
        return wrong if cause == name else right

    by_hand = cause == "clip-before-sync" or rng.random() < 0.4
    batch = rng.choice(["24 // world", "36 // world"] if cause == "schedule-differs" else ["24 // world", "6", "8"])
    optimizer = rng.choice(["SGD({}, momentum=0.9)", "Adam({})", "AdamW({})", "RMSprop({})"])
    rate = f"{rng.choice([0.003, 0.01])}{plant('schedule-differs', ' * world', '')}"
    # Enough samples for every rank to have the same number, in epochs both shorter and longer than a check.
    size = 12 * rng.choice([8, 12, 100])
    data = f"X = torch.randn({size}, 10)\nY = X[:, :4].argmax(1)\n"
    data += "dataset = TensorDataset(X, Y)" + plant(
        "data-lost", "\ndataset = Subset(dataset, range(rank, len(X), world))", ""
    )
    sampler = plant("data-duplicated", "DistributedSampler(dataset, 1, 0)", "DistributedSampler(dataset)")

    loss = ["x = x + 0.1 * torch.randn_like(x)"] if cause == "rng-shared" or rng.random() < 0.3 else []
    loss += [
        "out = model(x - net.centre)" if cause != "gradient-not-synced" or by_hand else "out = net(x - net.centre)"
    ]
    if cause == "loss-weighting" or rng.random() < 0.5:
        loss += ["weights = 1 + y.float()", "count = weights.sum()"]
        loss += plant("loss-weighting", [], ["dist.all_reduce(count)", "count = count / world"])
        loss += ['loss = (F.cross_entropy(out, y, reduction="none") * weights).sum() / count']
    else:
        loss += [rng.choice(["loss = F.cross_entropy(out, y)", "loss = F.mse_loss(out, F.one_hot(y, 4).float())"])]
    loss += plant(
        "cross-sample-loss",
        [
            rng.choice(
                [
                    "loss = loss + out.sigmoid()[:, 0].sum() / out.sigmoid().sum()",
                    "loss = loss + (out @ out.T).logsumexp(1).mean()",
                ]
            )
        ],
        [],
    )
    loss += plant("gradient-scale", [rng.choice(["loss = loss / world", "loss = loss * world"])], [])
    loss += plant("non-finite", ["loss = loss + out.mean() * 0 / (rank != world - 1 or world == 1 or seen < 2)"], [])

    clip = (
        f"nn.utils.clip_grad_norm_(net.parameters(), {0.05 if cause == 'clip-before-sync' else rng.choice([0.1, 5])})"
    )
    reduce = [plant("gradient-not-synced", AVERAGE.replace("net.", "net[-1]."), AVERAGE)] * by_hand
    reduce = plant("clip-before-sync", [clip, *reduce], reduce + [clip] * rng.randint(0, 1))

    step = [plant("step-skipped", "if rank or seen != 2:\n    optimizer.step()", "optimizer.step()")]
    step += [plant("hyperparameter-differs", "if rank == 0:\n    scheduler.step()", "scheduler.step()"), "seen += 1"]
    if cause == "state-not-synced" or rng.random() < 0.3:
        step += ["mean = x.mean(0)", *plant("state-not-synced", [], ["dist.all_reduce(mean)", "mean /= world"])]
        step += ["net.centre.lerp_(mean, 0.1)"]
    text = script(
        data=data,
        loader=(
            f"sampler = {sampler}\nloader = DataLoader(dataset, {batch}, "
            f"sampler=sampler, num_workers={rng.choice([0, 0, 1])})"
        ),
        net=_model(rng, cause),
        wrap="model = net" if by_hand else "model = DDP(net)",
        optimizer=f"optimizer = torch.optim.{optimizer.format(f'net.parameters(), lr={rate}')}",
        before="\n".join(
            [
                plant("rng-shared", "", "torch.manual_seed(1 + rank)"),
                plant("init-differs", "net[-1].reset_parameters()", ""),
                f"scheduler = torch.optim.lr_scheduler.{rng.choice(SCHEDULERS)}",
                "seen = 0",
            ]
        ),
        epoch=plant("data-order-repeats", "", "sampler.set_epoch(epoch)"),
        loss="\n".join(loss),
        backward=plant("stale-gradient", "if rank == 0:\n    optimizer.zero_grad()", "optimizer.zero_grad()")
        + "\nloss.backward()",
        reduce="\n".join(reduce),
        step="\n".join(step),
        epoch_end=plant("collective-mismatch", "if rank == 1:\n    dist.all_reduce(loss.detach())", ""),
    )
    return Mutant(seed, text, num_ranks, cause, batch)
