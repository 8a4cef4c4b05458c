"""Tests a mutant's label without samestep: plain runs on its N ranks and on one, compared in what they leave."""

import copy
import multiprocessing

import numpy as np
from ranks import run_ranks

# Shared noise and a repeated order are faults that one rank has too, and a mismatch of collectives never finishes.
NOT_IN_WEIGHTS = ("rng-shared", "data-order-repeats", "collective-mismatch")
# The runs are in float64. Adam magnifies its rounding to about 1e-11 where a gradient is zero in exact arithmetic.
ROUNDING = 1e-9
MATTERS = 1e-4  # Adam all but cancels a factor on the gradient, and then either verdict is right
TOO_LITTLE = ["the weights, by under 0.01%"]
HANG_SECONDS = 10
DOES_NOT_FINISH = ["a crash or a hang"]
# A plain run cannot give one rank the draws of several, so they go. torch's own SyncBatchNorm needs a GPU.
REWRITES = {
    'dist.init_process_group("gloo")': "",
    "Dropout(0.2)": "Dropout(0)",
    "batch_first=True": "dropout=0, batch_first=True",
    "torch.randn_like(x)": "x.sin()",
    ".float()": ".double()",
    "nn.SyncBatchNorm": "GlobalNorm",
}
PRELUDE = """
import torch
from torch.distributed.nn.functional import all_reduce

class GlobalNorm(torch.nn.LayerNorm):
    def forward(self, x):
        count = all_reduce(torch.tensor(len(x)))
        centred = x - all_reduce(x.sum(0)) / count
        return centred / (all_reduce(centred.square().sum(0)) / count + self.eps).sqrt() * self.weight + self.bias

torch.set_default_dtype(torch.float64)
"""


def _run(text):
    """The final weights, all that was saved, and the numbers that were printed."""
    import torch
    import torch.distributed as dist

    multiprocessing.set_start_method("fork", force=True)  # for the loader's workers, as in a fresh interpreter
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    saved, printed = [], []
    torch.save = lambda content, path: saved.append(copy.deepcopy(content))
    names = {"print": lambda line: printed.append(float(line.split()[-1]))}
    exec(text, names)

    def flat(tensors):
        return np.concatenate([tensor.detach().numpy().ravel() for tensor in tensors])

    return {
        "weights": flat(names["net"].parameters()),
        "saved state": np.array([flat(torch.utils._pytree.tree_leaves(content)) for content in saved]),
        "scores": np.array(printed),
    }


def _final_weights(text):
    return _run(text)["weights"]


def _predictions(text):
    """In float32, which DeepSpeed and FSDP1 insist on. A pipeline's earlier stages have none."""
    import torch.distributed as dist

    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    names = {}
    exec(text.replace('dist.init_process_group("gloo")', "").replace("dist.destroy_process_group()", ""), names)
    found = names["predict"](names["X"][:24])
    return np.zeros(0) if found is None else found.detach().numpy()


def distance_of_predictions(split):
    """For a model that is split, and so has no weights to lay beside one device's."""
    (alone,) = run_ranks(1, _predictions, split.text)
    return _distance(run_ranks(split.num_ranks, _predictions, split.text), alone)


def what_differs(mutant):
    """For a blind mutant. None if it does not run to its end even on one rank."""
    text = PRELUDE + mutant.text.replace('dist.init_process_group("gloo")', "")
    try:
        (alone,) = run_ranks(1, _run, text)
    except AssertionError:
        return None
    try:
        by_rank = run_ranks(mutant.num_ranks, _run, text, seconds=HANG_SECONDS)
    except AssertionError:
        return DOES_NOT_FINISH
    distances = {kind: _distance([rank[kind] for rank in by_rank], expected) for kind, expected in alone.items()}
    differing = [kind for kind, distance in distances.items() if not distance < MATTERS]
    return differing or (TOO_LITTLE if distances["weights"] > ROUNDING else [])


def _distance(by_rank, expected):
    """A rank may leave saving and printing to another."""
    found = [values for values in by_rank if values.size]
    if not found or any(values.shape != expected.shape for values in found):
        return np.inf if found or expected.size else 0
    return np.max([np.linalg.norm(values - expected) for values in found]) / np.linalg.norm(expected)


def distance_from_one_rank(planted):
    """How far the furthest rank's final weights lie from those of one rank with the same global batch, relatively."""
    text = planted.text
    for old, new in REWRITES.items():
        text = text.replace(old, new)
    whole_batch = planted.batch if "world" in planted.batch else f"{planted.batch} * {planted.num_ranks}"
    alone = text.replace(f"DataLoader(dataset, {planted.batch},", f"DataLoader(dataset, {whole_batch},")
    (reference,) = run_ranks(1, _final_weights, PRELUDE + alone)
    assert np.isfinite(reference).all(), "the run on one rank went NaN"
    ranks = np.stack(run_ranks(planted.num_ranks, _final_weights, PRELUDE + text))
    if not np.isfinite(ranks).all():
        return np.inf
    return np.linalg.norm(ranks - reference, axis=1).max() / np.linalg.norm(reference)
