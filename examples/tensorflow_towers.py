"""A segmenter on several TensorFlow towers, whose step equals one device's.

    python tensorflow_towers.py
    samestep check -n 2 python tensorflow_towers.py

The numbered comments mark what is usually done wrong.
"""

import keras
import numpy as np
import tensorflow as tf

GLOBAL_BATCH, CLASSES, IGNORE, MAX_NORM = 16, 3, 255, 1.0


def make_tiles(count: int = 100) -> tf.data.Dataset:
    rng = np.random.default_rng(0)
    images = rng.normal(size=(count, 8, 8, CLASSES)).astype("float32")
    labels = np.where(rng.random((count, 8, 8)) < rng.random((count, 1, 1)), images.argmax(-1), IGNORE)
    return tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(count)


strategy = tf.distribute.MirroredStrategy()
# 1. The batch size is global, and the strategy splits each batch.
batches = strategy.experimental_distribute_dataset(make_tiles().batch(GLOBAL_BATCH, drop_remainder=True))

# 2. Variables are made once, in the scope, so all towers share them.
with strategy.scope():
    body = keras.Sequential(
        [
            keras.Input((8, 8, CLASSES)),
            keras.layers.Conv2D(8, 3, padding="same", use_bias=False),
            keras.layers.BatchNormalization(synchronized=True),  # 3. It sees the global batch.
            keras.layers.Activation("swish"),
        ]
    )
    head = keras.Sequential([keras.Input((8, 8, 8)), keras.layers.Conv2D(CLASSES, 1)])
    weights = body.trainable_variables + head.trainable_variables
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
    optimizer.build(weights)


def tower(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    context = tf.distribute.get_replica_context()
    valid = labels != IGNORE
    global_count = context.all_reduce("SUM", tf.reduce_sum(tf.cast(valid, tf.float32)))
    with tf.GradientTape() as tape:
        # 4. TensorFlow's dropout gives each tower its own mask. Keras 3's layer gives all the same one.
        logits = head(tf.nn.dropout(body(images, training=True), 0.1))
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.where(valid, labels, 0), logits)
        # 5. A local sum over the global count: a tower with no valid pixel adds zero, not NaN.
        loss = tf.reduce_sum(tf.where(valid, each, 0.0)) / tf.maximum(global_count, 1.0)
    # 6. Clip the sum. The optimizer sums once more, so each tower hands it a share.
    clipped, _ = tf.clip_by_global_norm(context.all_reduce("SUM", tape.gradient(loss, weights)), MAX_NORM)
    optimizer.apply_gradients(zip([gradient / context.num_replicas_in_sync for gradient in clipped], weights))
    return loss


@tf.function
def step(batch: tuple) -> tf.Tensor:
    return strategy.reduce("SUM", strategy.run(tower, args=batch), axis=None)


for epoch in range(3):
    print(f"epoch {epoch}: loss {np.mean([step(batch) for batch in batches]):.4f}")
