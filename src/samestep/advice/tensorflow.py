"""Fixes in the terms of TensorFlow and Keras."""

from samestep.advice.table import Table

ALL_REDUCE = 'tf.distribute.get_replica_context().all_reduce("SUM", ...)'

BY_LIBRARY: dict[str, Table] = {
    "keras-no-sum": {
        "gradient-not-synced": "this is a fault of Keras 3 before 3.5, whose optimizers never sum the replicas' "
        "gradients. Install Keras 3.8 or later, or use tf-keras",
    },
    "keras-no-scaling": {
        "gradient-scale": "before Keras 3.8, its losses are not divided by the number of replicas, though the "
        "gradients are summed: install 3.8 or later. In a loop of your own, use tf.nn.compute_average_loss",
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
