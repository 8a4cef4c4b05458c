"""Fixes in the terms of the library that the script uses. A rule's own help is for plain PyTorch, or for any script."""

from collections.abc import Callable

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding
from samestep.recording.events import Normalise

# A text, or a function that looks at what the script does first. An empty result leaves the rule's own help.
Advice = str | Callable[[Evidence, Finding], str]
ALL_REDUCE = 'tf.distribute.get_replica_context().all_reduce("SUM", ...)'
OWN_LOSS = "sum the loss over the tokens or samples, and divide it by num_items_in_batch"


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
    by_trainer = any(
        place.package.startswith("transformers ") and "multiplies" in place.label for place in finding.locations
    )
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
    if any(entry.is_stream for entry in samples.first_epoch(evidence.ranks.ranks)):
        return "an IterableDataset must split itself by the global rank"
    return "leave use_distributed_sampler on" if evidence.setting("use_distributed_sampler") == "False" else ""


def _accelerate_sharding(evidence: Evidence, finding: Finding) -> str:
    found = samples.first_epoch(evidence.ranks.ranks)
    if not found or {"BatchSamplerShard", "IterableDatasetShard"} & {
        *found[0].epoch.samplers,
        found[0].epoch.dataset_type,
    }:
        return ""
    return "pass the loader through accelerator.prepare(), and iterate over what it returns"


# By library, as the probes name it, and cause. The first library that the script uses and that has an entry decides.
ADVICE: dict[str, dict[str, Advice]] = {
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
        "rng-shared": "call set_seed(seed, device_specific=True)",
    },
    "keras-clipping": {
        "clip-before-sync": "this is Keras 3's own default: it clips each replica's gradient, and sums afterwards. "
        "Drop the optimizer's clip option, and clip the sum in a subclass: `samestep explain clip-before-sync` has one",
    },
    "keras-random": {
        "rng-shared": "this is Keras 3's own default: its seed state is mirrored, so all replicas draw alike. Use "
        "TensorFlow's own ops (tf.nn.dropout, tf.random.normal) with no op seed, or use tf-keras",
    },
    "tensorflow": {
        "batch-statistics": "for BatchNormalization, pass synchronized=True (Keras 3 ignores it where there is a "
        f"mask); for any other statistic, pass the sums and the count through {ALL_REDUCE}",
        "clip-before-sync": f"sum the gradients with {ALL_REDUCE}, clip that, and divide by the number of replicas, "
        "since the optimizer sums again",
        "cross-sample-loss": "gather the other replicas' values with "
        "tf.distribute.get_replica_context().all_gather(values, axis=0), which carries gradients",
        "data-duplicated": "iterate over strategy.experimental_distribute_dataset(dataset), and pass its batches to "
        "strategy.run",
        "gradient-not-synced": "make the variables and the optimizer inside strategy.scope(), and let the optimizer "
        "aggregate the gradients",
        "gradient-scale": "the optimizer sums the replicas' gradients, so divide once by the global batch: "
        "tf.nn.compute_average_loss for the samples' losses, tf.nn.scale_regularization_loss for the rest. "
        "Under Keras 3's fit, return a loss for each sample: it does not scale a scalar",
        "init-differs": "make the variable inside strategy.scope(), and assign it outside strategy.run",
        "loss-weighting": f"sum the loss, and divide by the count of all replicas, from {ALL_REDUCE}. Keras' own "
        "losses divide by each replica's count by default, which is wrong with a mask, ignore_class, or a last batch "
        "that splits unevenly (use drop_remainder=True)",
        "rng-shared": "fold replica_id_in_sync_group into the seed, or draw with no op seed and outside any "
        "tf.function that the replicas call",
        "state-not-synced": f"pass the sums and counts that go into it through {ALL_REDUCE}, then assign the result",
    },
    "tensorflow-towers": {
        "batch-statistics": "take the statistic over tf.concat of all towers' values, or use a norm that does not "
        "mix samples",
        "cross-sample-loss": "tf.concat the towers' outputs, and compute this term once from all of them",
        "data-duplicated": "tf.split the batch, or call get_next() inside the loop, so that each tower has its own",
        "gradient-not-synced": "make each variable once (tf.get_variable, with reuse), and average every tower's "
        "gradient of it",
        "gradient-scale": "if each tower's loss is a mean, average the towers' gradients; if it is a sum, add them",
        "loss-weighting": "sum each tower's loss, and divide by the count of all towers",
        "rng-shared": "give each tower's op a seed of its own, or none",
        "state-not-synced": "add up the towers' sums and counts, and assign the variable once, outside the towers",
    },
}


def for_libraries(evidence: Evidence, finding: Finding) -> str:
    for library, by_cause in ADVICE.items():
        if library in evidence.libraries and finding.cause in by_cause:
            advice = by_cause[finding.cause]
            return advice if isinstance(advice, str) else advice(evidence, finding)
    return ""
