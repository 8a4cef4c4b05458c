"""Fixes in the terms of plain PyTorch."""

from samestep.advice.table import Table
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding
from samestep.recording.events import Normalise

ALL_REDUCE = "torch.distributed.nn.functional.all_reduce"
GATHER = "gather with torch.distributed.nn.functional.all_gather, which carries gradients back to every rank"
GLOBAL_STATISTIC = (
    "all_reduce the sums and the count, and compute the statistic from those. "
    f"If they carry gradients, use {ALL_REDUCE}"
)
CONVERT = "convert the model with nn.SyncBatchNorm.convert_sync_batchnorm before wrapping it, or use GroupNorm"
BUFFER_BROADCAST = "DDP's broadcast of buffers does not cure this: it keeps rank 0's value and discards the rest"


def _batch_norm(evidence: Evidence, finding: Finding) -> str:
    if evidence.world_size == 1:
        return ""
    is_layer = {layer.is_layer for layer in evidence.first.of(Normalise)}
    fixes = [CONVERT] if True in is_layer else []
    if False in is_layer:
        fixes.append(f"where batch_norm is called as a function there is no layer to convert, so {GLOBAL_STATISTIC}")
    return "; ".join(fixes)


def _gather(evidence: Evidence, finding: Finding) -> str:
    for factor in (what_if.factor for what_if in evidence.what_ifs if what_if.factor != 1):
        return f"{GATHER}. Then divide the loss by {factor:.4g}, which no longer has lost gradients to make up for"
    return GATHER


def _sampler(evidence: Evidence, finding: Finding) -> str:
    if any(entry.epoch.sampler_site for entry in evidence.first_epoch):
        return "give the sampler the same seed on every rank, and each rank's own number as its rank"
    return "give the loader a DistributedSampler, with the same seed on every rank"


def _set_epoch(evidence: Evidence, finding: Finding) -> str:
    epoch = evidence.first_epoch[0].epoch
    sampler = evidence.code.assigned_name(epoch.sampler_site, ending_in="Sampler") or "loader.sampler"
    return f"call {sampler}.set_epoch(epoch) at the start of each epoch"


def _call_the_wrapper(evidence: Evidence, finding: Finding) -> str:
    wrapper = evidence.code.assigned_name(evidence.landmark("wrap")) or "model"
    return f"call the wrapper, {wrapper}(...); its .module and other methods bypass the reduction"


HELP: Table = {
    ("batch-statistics", "layer"): _batch_norm,
    "batch-statistics": GLOBAL_STATISTIC,
    (
        "clip-before-sync",
        "pieces",
    ): "all_reduce the squared norm first; clip_grad_norm_ does that for sharded parameters",
    (
        "collective-mismatch",
        "epoch-length",
    ): "give every rank the same number of batches, or wrap the loop in DDP's join()",
    ("cross-sample-loss", "statistic"): f"all_reduce the sums with {ALL_REDUCE}, and combine them afterwards",
    "cross-sample-loss": _gather,
    ("data-duplicated", "sampler"): _sampler,
    ("data-order-repeats", "epoch-not-set"): _set_epoch,
    ("gradient-not-synced", "deferred"): (
        "reduce on the last micro-batch before the step: only the earlier ones belong under no_sync()"
    ),
    ("gradient-not-synced", "bypassed"): _call_the_wrapper,
    ("gradient-not-synced", "unwrapped"): (
        "wrap the model in DistributedDataParallel, or all_reduce each gradient before the step"
    ),
    ("gradient-scale", "forward-only"): (
        "all_reduce has no backward pass, so each rank gets only its own share of the gradient, which is then "
        f"averaged. Use the result of {ALL_REDUCE}"
    ),
    ("hyperparameter-differs", "loss-scale"): (
        "give the GradScaler the same state on every rank: DDP spreads only the model's"
    ),
    ("rng-shared", "loader"): "",
    "rng-shared": "seed each rank differently once the model is built: torch.manual_seed(seed + rank)",
    "stale-gradient": (
        "call zero_grad() on every replica before each step; an optimizer clears only the parameters that it holds"
    ),
}
NOTES: Table = {("state-not-synced", "wrapped-buffer"): BUFFER_BROADCAST}
