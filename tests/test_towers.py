"""Towers against a plain one-device loop, on real ranks."""

import copy
import os
import random
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ranks import run_ranks
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate, get_worker_info

from samestep import Towers
from samestep.towers.batches import share
from samestep.towers.skips import Skips
from samestep.towers.tree import add_up, subtrees

RANK_COUNTS = [1, 2, 3, 4]
SAMPLE_CHECKPOINT = Path(__file__).parent / "data" / "checkpoint-1.pt"


def rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def dataset(size=26):
    """Batches of 8 end in one of 2, which leaves ranks empty. Samples 8 to 11 are masked: a whole shard."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(size, 6, generator=generator), torch.randint(3, (size,), generator=generator)
    y[8:12] = -100
    return TensorDataset(x.double(), y)


def mlp(*middle):
    torch.manual_seed(rank())  # Towers must make the replicas equal
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3)).double()


def masked_loss(model, batch):
    x, y = batch
    return F.cross_entropy(model(x), y, reduction="sum"), (y != -100).sum()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def train_both(model, loss, clip_norm=None, between_epochs=lambda model, optimizer: None, held=None, **options):
    """Trains with Towers and with a plain loop, and demands the same figures and state. `held` is all that trains."""
    held = held or model
    towers = Towers(
        model, sgd(p for p in held.parameters() if p.requires_grad), clip_norm=clip_norm, device="cpu", **options
    )
    plain = copy.deepcopy(held)
    optimizer = sgd(p for p in plain.parameters() if p.requires_grad)
    data = dataset()
    loader = towers.loader(data, batch_size=8)
    for _ in range(2):
        for batch, whole in zip(loader, DataLoader(data, batch_size=8), strict=True):
            result = towers.step(lambda _, batch: loss(held, batch), batch)
            with one_device():
                total, count = loss(plain, whole)
            optimizer.zero_grad()
            (total / count).backward()
            norm = nn.utils.clip_grad_norm_(plain.parameters(), clip_norm or float("inf"))
            optimizer.step()
            assert (result.loss, result.grad_norm) == pytest.approx(((total / count).item(), norm.item()), rel=1e-9)
            assert all(parameter.grad is None for parameter in held.parameters())
        between_epochs(held, towers.optimizer)
        between_epochs(plain, optimizer)
    torch.testing.assert_close(held.state_dict(), plain.state_dict(), rtol=1e-9, atol=1e-11)


class one_device:
    """The helpers as one device has them."""

    def __enter__(self):
        self.saved = Towers.sum, Towers.gather, Towers.offset
        Towers.sum, Towers.gather, Towers.offset = (lambda t: t), (lambda t: t), (lambda t: 0)

    def __exit__(self, *error):
        Towers.sum, Towers.gather, Towers.offset = map(staticmethod, self.saved)


def uneven_empty_and_masked_shards():
    train_both(mlp(), masked_loss, clip_norm=0.3)


def micro_batches():
    train_both(mlp(), masked_loss, micro_batch=1)


def fixed_towers():
    train_both(mlp(), masked_loss, clip_norm=0.3, towers=5)


def batch_norm():
    train_both(mlp(nn.BatchNorm1d(8)), masked_loss)


def parameter_outside_the_model():
    held = nn.ModuleDict({"model": mlp(), "extra": nn.Linear(3, 3).double()})
    train_both(held.model, lambda held, batch: masked_loss(lambda x: held.extra(held.model(x)), batch), held=held)


def parameters_unused_on_some_ranks_or_all():
    def loss(heads, batch):
        x, y = batch
        return sum(heads[int(label)](row).square().sum() for row, label in zip(x, y.clamp(min=0))), len(y)

    train_both(nn.ModuleList(mlp() for _ in range(4)), loss)


def parameters_unfrozen_later():
    def unfreeze(model, optimizer):
        if not model[0].weight.requires_grad:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})

    model = mlp()
    model[0].requires_grad_(False)
    train_both(model, masked_loss, between_epochs=unfreeze)


def contrastive_loss():
    def loss(model, batch):
        z = model(batch[0])
        targets = torch.arange(len(z)) + Towers.offset(z)
        return F.cross_entropy(z @ Towers.gather(z.sin()).T, targets, reduction="sum"), len(z)

    train_both(mlp(), loss)


def ratio_of_global_sums():
    def loss(model, batch):
        z = model(batch[0]).sigmoid()
        return Towers.sum(z[:, 0].sum()) / Towers.sum(z.sum()), 1

    train_both(mlp(), loss)


@pytest.mark.parametrize("world_size", RANK_COUNTS)
@pytest.mark.parametrize(
    "scenario",
    [
        uneven_empty_and_masked_shards,
        micro_batches,
        fixed_towers,
        batch_norm,
        parameter_outside_the_model,
        parameters_unused_on_some_ranks_or_all,
        parameters_unfrozen_later,
        contrastive_loss,
        ratio_of_global_sums,
    ],
)
def test_equals_a_plain_loop(scenario, world_size):
    run_ranks(world_size, scenario)


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 23, worker.num_workers) if worker else range(23))


def negated(samples):
    return -default_collate(samples)


def read_epochs():
    towers = Towers(model := mlp(), sgd(model.parameters()), device="cpu")
    loaders = [
        towers.loader(range(23), 7, shuffle=True, seed=3),
        towers.loader(
            range(23),
            7,
            shuffle=True,
            seed=3,
            num_workers=2,
            persistent_workers=True,
            collate_fn=negated,
            multiprocessing_context="fork",
        ),
        towers.loader(Stream(), 7),
        towers.loader(Stream(), 7, num_workers=2, multiprocessing_context="fork"),
    ]
    return [[[Towers.gather(batch).tolist() for batch in loader] for _ in range(2)] for loader in loaders]


def test_samples_and_their_order_do_not_depend_on_the_rank_count():
    first, *others = (run_ranks(world_size, read_epochs)[0] for world_size in RANK_COUNTS)
    assert all(other == first for other in others)
    for epochs in first:
        assert all(sorted(abs(i) for batch in epoch for i in batch) == list(range(23)) for epoch in epochs)
    shuffled, with_workers, *_ = first
    assert shuffled[0] != shuffled[1]
    assert with_workers[1] == [[-i for i in batch] for batch in shuffled[1]]


def peek_repack_and_resume():
    def loss(model, batch):
        return model(batch["x"].view(len(batch["x"]), -1)).sum(), len(batch["x"])

    towers = Towers(model := mlp(), sgd(model.parameters()), device="cpu")
    loader = towers.loader(dataset(), 8)
    next(iter(loader))
    assert sum(towers.step(loss, {"x": x}).count for x, _ in loader) == 26
    assert loader.epoch == 1
    towers.optimizer.param_groups[0]["lr"] = np.cos(1.0)
    towers.save("run.pt")
    towers.load("run.pt")


def test_a_peek_a_repacked_batch_and_a_numpy_rate_do_no_harm():
    run_ranks(3, peek_repack_and_resume)


def evaluate():
    towers = Towers(model := mlp(nn.Dropout(0.5)), sgd(model.parameters()), device="cpu")
    scores = towers.evaluate(
        lambda m, b: {"loss": masked_loss(m, b), "x": (b[0].sum(), len(b[0]))}, towers.loader(dataset(), 8)
    )
    assert model.training
    x, y = dataset().tensors
    assert scores == pytest.approx({"loss": F.cross_entropy(model.eval()(x), y).item(), "x": x.sum().item() / 26})


@pytest.mark.parametrize("world_size", RANK_COUNTS)
def test_evaluation_counts_each_sample_once(world_size):
    run_ranks(world_size, evaluate)


def poisoned_step():
    towers = Towers(model := mlp(nn.BatchNorm1d(8)), sgd(model.parameters()), device="cpu")
    x, y = dataset()[:8]
    x[7] = float("nan")
    before = copy.deepcopy(model.state_dict())
    result = towers.step(masked_loss, towers.split((x, y)))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not towers.step(masked_loss, towers.split(dataset()[:8])).skipped
    nothing = towers.step(masked_loss, towers.split(dataset()[8:12]))
    assert nothing.skipped and nothing.loss == 0 and not nothing.non_finite_towers
    return result.skipped, result.non_finite_towers


@pytest.mark.parametrize("world_size", RANK_COUNTS)
def test_all_ranks_skip_a_nan_and_name_its_tower_though_batch_norm_spreads_it(world_size):
    assert run_ranks(world_size, poisoned_step) == [(True, (world_size - 1,))] * world_size


def skip_every_step(options):
    towers = Towers(model := mlp().float(), sgd(model.parameters()), device="cpu", **options)
    x, y = dataset()[:8]
    x[7] = float("nan")
    with warnings.catch_warnings(record=True) as caught, suppress(FloatingPointError):
        warnings.simplefilter("always")
        for _ in range(12):
            towers.step(masked_loss, towers.split((x.float(), y)))
    return towers.num_steps, [str(warning.message) for warning in caught if "Towers" in str(warning.message)]


@pytest.mark.parametrize("options", [{}, {"autocast": torch.float16}], ids=["float32", "a loss scale"])
def test_rank_0_warns_of_skipped_steps_ever_more_rarely(options):
    told = [f"Towers skipped step {n}, since the loss is not finite in tower 1. That makes {n}" for n in (1, 10)]
    assert run_ranks(2, skip_every_step, options) == [(12, told), (12, [])]


def test_all_ranks_raise_once_the_skips_pass_the_limit():
    assert [num_steps for num_steps, _ in run_ranks(2, skip_every_step, {"max_skips": 3})] == [4, 4]


def test_a_loss_scale_that_is_still_falling_counts_as_no_skip():
    skips = Skips(0, scales_loss=True, is_first_rank=True)
    for step in range(1, 17):
        skips.skipped(step, (0,), loss_is_finite=True)
    with pytest.raises(FloatingPointError, match="skipped step 17, since the gradient is not finite in tower 0"):
        skips.skipped(17, (0,), loss_is_finite=True)


def draw_noise():
    drawn = []

    def loss(model, batch):
        drawn.append(torch.rand(()).item())
        return masked_loss(model, batch)

    towers = Towers(model := mlp(), sgd(model.parameters()), device="cpu")
    torch.manual_seed(0)
    for _ in range(2):
        towers.step(loss, towers.split(dataset()[:8]))
    return drawn


def test_ranks_and_steps_draw_distinct_noise():
    assert len({value for drawn in run_ranks(3, draw_noise) for value in drawn}) == 6


def mixed_precision(dtype):
    results = []
    for autocast in (None, dtype):
        towers = Towers(model := mlp().float(), sgd(model.parameters()), autocast=autocast, device="cpu")
        x, y = dataset()[:8]
        results.append([towers.step(masked_loss, towers.split((x.float(), y))) for _ in range(3)][-1])
    assert results[1].grad_norm == pytest.approx(results[0].grad_norm, rel=0.03)
    assert results[1].grad_norm != results[0].grad_norm


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_follows_float32(dtype, world_size):
    run_ranks(world_size, mixed_precision, dtype)


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x.float() + 0.1 * torch.randn(6) * random.random(), y


def train_with_dropout(stop=9, load=None, save=None, towers=8, dropout=0.2):
    model = mlp(nn.Dropout(dropout)).float()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
    trainer = Towers(model, optimizer, clip_norm=0.5, towers=towers, device="cpu")
    x, y = dataset(41).tensors
    loader = trainer.loader(Augmented(x, y) if dropout else TensorDataset(x.float(), y), batch_size=12, shuffle=True)
    if load:
        trainer.load(load, scheduler=scheduler)
    while True:
        for batch in loader:
            trainer.step(masked_loss, batch)
            scheduler.step()
            if trainer.num_steps == stop:
                if save:
                    trainer.save(save, scheduler=scheduler)
                return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def test_eight_towers_give_the_same_bits_on_one_to_eight_ranks():
    assert len({weights.tobytes() for size in range(1, 9) for weights in run_ranks(size, train_with_dropout)}) == 1


def test_a_resume_in_mid_epoch_on_another_rank_count_gives_the_same_bits(workspace):
    path = workspace / "run.pt"
    run_ranks(3, train_with_dropout, 6, None, path)
    assert run_ranks(2, train_with_dropout, 9, path)[0].tobytes() == run_ranks(1, train_with_dropout)[0].tobytes()


def test_the_default_mode_resumes_on_another_rank_count(workspace):
    path = workspace / "run.pt"
    run_ranks(4, train_with_dropout, 6, None, path, None, 0)
    resumed = run_ranks(3, train_with_dropout, 9, path, None, None, 0)[0]
    assert resumed == pytest.approx(run_ranks(1, train_with_dropout, 9, None, None, None, 0)[0], abs=1e-5)


def test_a_checkpoint_of_format_1_still_resumes():
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        if torch.empty(4).bernoulli_(0.5).tolist() != [0, 0, 1, 0]:
            pytest.skip("this build draws other dropout masks than the one that wrote the sample")
    resumed = run_ranks(1, train_with_dropout, 9, SAMPLE_CHECKPOINT)[0]
    assert resumed == pytest.approx(run_ranks(1, train_with_dropout)[0], abs=1e-5)


def test_a_kill_during_a_save_keeps_the_last_checkpoint():
    script = """
import os, signal, torch
from samestep import Towers
model = torch.nn.Linear(2, 2)
towers = Towers(model, torch.optim.SGD(model.parameters(), 0.1), device="cpu")
towers.save("run.pt")
towers.num_steps = 1
os.fsync = lambda descriptor: (os.ftruncate(descriptor, 100), os.kill(os.getpid(), signal.SIGKILL))
towers.save("run.pt")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert torch.load("run.pt")["towers"]["num_steps"] == 0


@pytest.mark.parametrize("seed", range(20))
def test_any_split_of_any_tree_adds_in_the_same_order(seed):
    class Sum(str):
        def add_(self, other):
            return Sum(f"({self}+{other})")

    def reduce(known):
        add_up(root, known, lambda spare: None)
        return known

    rng = random.Random(seed)
    root = range(rng.randint(1, 40))
    num_ranks = rng.randint(1, len(root))
    shares = [share(len(root), num_ranks, r) for r in range(num_ranks)]
    partial = [reduce({range(t, t + 1): Sum(t) for t in own}) for own in shares]
    assert [set(known) for known in partial] == [set(subtrees(root, own)) for own in shares]
    joined = reduce({node: total for known in partial for node, total in known.items()})
    assert joined == reduce({range(t, t + 1): Sum(t) for t in root})


def misuse(name):
    def step(model, loss=masked_loss, **options):
        towers = Towers(model, sgd(model.parameters()), device="cpu", **options)
        before = copy.deepcopy(list(model.parameters()))
        try:
            towers.step(loss, towers.split(dataset()[:8]))
        finally:
            assert all(map(torch.equal, model.parameters(), before))

    def counting(model, batch):
        model.calls += 1
        return masked_loss(model, batch)

    counter = mlp()
    counter.register_buffer("calls", torch.zeros(()))
    attempts = {
        "no count": lambda: step(mlp(), lambda model, batch: masked_loss(model, batch)[0]),
        "swapped": lambda: step(mlp(), lambda model, batch: masked_loss(model, batch)[::-1]),
        "too many ranks": lambda: step(mlp(), towers=1),
        "wrapped": lambda: step(nn.parallel.DistributedDataParallel(mlp())),
        "norm in towers": lambda: step(mlp(nn.BatchNorm1d(8)), towers=4),
        "norm in micro-batches": lambda: step(mlp(nn.BatchNorm1d(8)), micro_batch=2),
        "helper in towers": lambda: step(mlp(), lambda m, b: (Towers.sum(m(b[0]).sum()), 1), towers=4),
        "ragged rows": lambda: step(mlp(), lambda m, b: (Towers.gather(m(b[0])[:, rank() :]).sum(), 1)),
        "state in towers": lambda: step(counter, counting, towers=4),
        "no checkpoint": lambda: Towers(counter, sgd(counter.parameters()), device="cpu").load(os.devnull),
    }
    with pytest.raises((TypeError, ValueError)) as error:
        attempts[name]()
    return str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no count", "must return a sum and its count"),
        ("swapped", "must not depend on the weights"),
        ("too many ranks", "2 ranks cannot share 1 towers"),
        ("wrapped", "already wrapped in DistributedDataParallel"),
        ("norm in towers", "BatchNorm in training mode needs the whole batch"),
        ("norm in micro-batches", "micro_batch cuts it up"),
        ("helper in towers", "towers.sum needs the whole batch"),
        ("ragged rows", "rank 0 has [3] of torch.float64 and rank 1 has [2] of torch.float64"),
        ("state in towers", "changes the buffer calls"),
        ("no checkpoint", "cannot be read as a checkpoint"),
    ],
)
def test_misuse_gets_a_clear_error_on_every_rank_before_any_update(name, message):
    assert all(message in text for text in run_ranks(2, misuse, name))
