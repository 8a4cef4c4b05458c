"""Builds small TensorFlow scripts: a sound one of each style, with any of its parts replaced."""

from importlib.util import find_spec
from textwrap import dedent, indent

KERAS_2 = "import tf_keras as keras" if find_spec("tf_keras") else "import keras"
DATA = """\
import sys

import numpy as np

rng = np.random.default_rng(0)
X = rng.normal(size=(96, 10)).astype("float32")
Y = X[:, :4].argmax(1)
"""
MIRRORED = """\
import tensorflow as tf
{keras}

tf.random.set_seed(0)
{strategy}
{batch}
{dataset}
with strategy.scope():
{model}
{optimizer}
"""
COMMON = {
    "keras": "import keras",
    "strategy": "strategy = tf.distribute.MirroredStrategy()",
    "batch": "BATCH = 16",
    "dataset": "dataset = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(96).batch(BATCH)",
    "first": "keras.Input((10,)),",
    "layers": "",
    "model": "model = keras.Sequential([{first} keras.layers.Dense(16, 'tanh'), {layers} keras.layers.Dense(4)])",
    "optimizer": "optimizer = keras.optimizers.SGD(0.1, momentum=0.9)",
}
LOOP = """\
{before}

def replica_step(x, y):
    context = tf.distribute.get_replica_context()
    with tf.GradientTape() as tape:
{forward}
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
{loss}
    gradients = tape.gradient(loss, model.trainable_variables)
{update}

{run}
"""
SOUND_LOOP = {
    "before": "",
    "forward": "logits = model(x, training=True)",
    "loss": "loss = tf.reduce_sum(each) / BATCH",
    "update": "optimizer.apply_gradients(zip(gradients, model.trainable_variables))",
    "run": """
        step = tf.function(lambda batch: strategy.run(replica_step, args=batch))
        for epoch in range(2):
            for batch in strategy.experimental_distribute_dataset(dataset):
                step(batch)
    """,
}
FIT = """\
    loss = {loss}
    model.compile(optimizer, loss, metrics=["accuracy"], {options})
{run}
"""
SOUND_FIT = {
    "loss": "keras.losses.SparseCategoricalCrossentropy(from_logits=True)",
    "options": "",
    "run": "model.fit(dataset, epochs=2, verbose=0, validation_data=(X[:32], Y[:32]))",
}
TOWERS = """\
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
tf.set_random_seed(0)
N = int(sys.argv[1])
{batch}
{inputs}

def dense(x, units, name):
    with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
        return x @ tf.get_variable("w", [x.shape[-1], units]) + tf.get_variable("b", [units])

optimizer = tf.train.MomentumOptimizer(0.1, 0.9)
{before}
losses, towers = [], []
for i in range(N):
    with {device}, tf.name_scope(f"tower_{{i}}"):
{shard}
        hidden = tf.tanh(dense(x, 16, "hidden"))
{middle}
        each = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=dense(hidden, 4, "out"))
{loss}
        losses.append(loss)
{gradients}
{update}
{run}
"""
SOUND_TOWERS = {
    "batch": "batch_size = 16",
    "inputs": "xs, ys = tf.placeholder(tf.float32, [batch_size, 10]), tf.placeholder(tf.int64, [batch_size])",
    "before": "",
    "device": 'tf.device(f"/gpu:{i}")',
    "shard": "x, y = tf.split(xs, N)[i], tf.split(ys, N)[i]",
    "middle": "",
    "loss": "loss = tf.reduce_mean(each)",
    "gradients": "towers.append(optimizer.compute_gradients(loss))",
    "update": "train = optimizer.apply_gradients([(tf.add_n([g for g, _ in p]) / N, p[0][1]) for p in zip(*towers)])",
    "run": """
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for _ in range(12):
                rows = np.random.choice(96, xs.shape[0].value)
                session.run(train, {xs: X[rows], ys: Y[rows]})
    """,
}
INDENTS = dict(model=4, optimizer=4, forward=8, loss=8, update=4, shard=8, middle=8, gradients=8)


def _fill(template, sound, changes, indents):
    assert set(changes) <= set(sound), set(changes) - set(sound)
    parts = {name: dedent(text).strip("\n") for name, text in {**sound, **changes}.items()}
    parts["model"] = parts.get("model", "").format(layers=parts.get("layers"), first=parts.get("first"))
    return DATA + template.format(**{name: indent(text, " " * indents.get(name, 0)) for name, text in parts.items()})


def loop(**changes):
    return _fill(MIRRORED + LOOP, {**COMMON, **SOUND_LOOP}, changes, INDENTS)


def fit(**changes):
    return _fill(MIRRORED + FIT, {**COMMON, **SOUND_FIT}, changes, {**INDENTS, "loss": 0})


def towers(**changes):
    return _fill(TOWERS, SOUND_TOWERS, changes, {**INDENTS, "update": 0})
