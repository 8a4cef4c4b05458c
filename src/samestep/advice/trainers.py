"""Fixes in the terms of the training libraries on top of PyTorch, from the options that they were seen to have."""

from samestep.advice.table import Table
from samestep.analysis import scales
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding
from samestep.recording.events import Normalise

OWN_LOSS = "sum the loss over the tokens or samples, and divide it by num_items_in_batch"
ACCELERATE_SHARDS = {"BatchSamplerShard", "IterableDatasetShard"}


def _trainer_weighting(evidence: Evidence, finding: Finding) -> str:
    averages = evidence.setting("average_tokens_across_devices")
    if averages is None:
        return (
            "this version of transformers cannot count tokens across devices. Upgrade to 4.47 or later, "
            "and set average_tokens_across_devices=True"
        )
    own_loss = f"the model's loss does not use the Trainer's count. Give the Trainer a compute_loss_func: {OWN_LOSS}"
    if averages == "True":
        return own_loss
    if evidence.setting("model_accepts_loss_kwargs") == "False":
        return f"set average_tokens_across_devices=True. Also, {own_loss}"
    return "set average_tokens_across_devices=True, and let the loss use num_items_in_batch"


def _trainer_scale(evidence: Evidence, finding: Finding) -> str:
    line = scales.line_that_scales(evidence, finding.step or 1, evidence.world_size)
    by_trainer = line and line.library and line.library.package.startswith("transformers ")
    if not by_trainer or evidence.setting("model_accepts_loss_kwargs") != "True":
        return ""
    return (
        "the model's forward takes **kwargs, so the Trainer assumes that its loss is divided by num_items_in_batch, "
        f"the count of all ranks. Set model.accepts_loss_kwargs = False before making the Trainer, or {OWN_LOSS}"
    )


def _lightning_statistics(evidence: Evidence, finding: Finding) -> str:
    layers = {layer.module for layer in evidence.first.of(Normalise) if layer.is_layer}
    if not layers.intersection(finding.subjects):
        return "take the statistic over all_gather(values, sync_grads=True), a method of the module and of Fabric"
    return "pass sync_batchnorm=True to the Trainer" if evidence.setting("sync_batchnorm") == "False" else ""


def _lightning_sharding(evidence: Evidence, finding: Finding) -> str:
    if any(entry.is_stream for entry in evidence.first_epoch):
        return "an IterableDataset must split itself by the global rank"
    return "leave use_distributed_sampler on" if evidence.setting("use_distributed_sampler") == "False" else ""


def _accelerate_sharding(evidence: Evidence, finding: Finding) -> str:
    for entry in evidence.first_epoch[:1]:
        if not ACCELERATE_SHARDS.intersection([*entry.epoch.samplers, entry.epoch.dataset_type]):
            return "pass the loader through accelerator.prepare(), and iterate over what it returns"
    return ""


BY_LIBRARY: dict[str, Table] = {
    "trainer": {
        "data-duplicated": "",
        "gradient-scale": _trainer_scale,
        "loss-weighting": _trainer_weighting,
        "rng-shared": "call set_seed(seed + args.process_index) after building the Trainer",
    },
    "lightning": {
        "batch-statistics": _lightning_statistics,
        "data-duplicated": _lightning_sharding,
        "loss-weighting": "sum the loss, and scale it by world_size / "
        'self.trainer.strategy.reduce(count, reduce_op="sum")',
    },
    "accelerate": {
        "data-duplicated": _accelerate_sharding,
        "loss-weighting": 'sum the loss, and scale it by accelerator.num_processes / accelerator.reduce(count, "sum")',
        "metric-differs": "use accelerator.gather_for_metrics, which drops the padding",
        "rng-shared": "call set_seed(seed, device_specific=True)",
    },
}
