"""A battery of ops, forward and backward, each compared with the first CPU in float64."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.doctor.op_cases import LIMITS, OpCase
from samestep.doctor.protocol import Flaw


def _rows(x: Any) -> Any:
    """An index for each row, with repeats."""
    return tf.range(len(x)) * 7 % max(1, len(x) // 2)


def _partition(x: Any) -> Any:
    dropped, kept = tf.dynamic_partition(x, tf.cast(_rows(x) % 3 == 0, tf.int32), 2)
    return tf.concat([kept, -dropped], 0)


def _stitch(x: Any) -> Any:
    return tf.dynamic_stitch([tf.range(len(x)) * 2, tf.range(len(x)) * 2 + 1], [x, tf.sin(x)])


def _normalise(x: Any, scale: Any) -> Any:
    mean, variance = tf.nn.moments(x, [1, 2], keepdims=True)
    return tf.nn.batch_normalization(x, mean, variance, tf.cos(scale), scale, 1e-3)


# The function and its inputs' shapes. The first axis of the first input is the batch.
BATTERY: dict[str, tuple[Callable[..., Any], list[tuple[int, ...]]]] = {
    "matmul": (tf.matmul, [(130, 257), (257, 96)]),
    "batched matmul": (lambda x: tf.matmul(x, tf.sin(x), transpose_b=True), [(6, 33, 64)]),
    "conv2d": (lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), [(4, 17, 17, 8), (3, 3, 8, 16)]),
    "depthwise conv2d": (lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID"), [(4, 12, 12, 8), (3, 3, 8, 1)]),
    "normalisation": (_normalise, [(6, 9, 9, 8), (8,)]),
    "attention": (lambda x: tf.nn.softmax(tf.matmul(x, tf.sin(x), transpose_b=True) / 6) @ tf.cos(x), [(2, 4, 48, 32)]),
    "log_softmax": (tf.nn.log_softmax, [(40, 300)]),
    "gather": (lambda x: tf.gather(x, _rows(x)), [(50, 16)]),
    "segment_sum": (lambda x: tf.math.unsorted_segment_sum(x, _rows(x), 50), [(50, 16)]),
    "scatter_nd": (lambda x: tf.scatter_nd(_rows(x)[:, None], x, [50, 16]), [(50, 16)]),
    "boolean_mask": (lambda x: tf.boolean_mask(x, _rows(x) % 3 == 0), [(5000, 3)]),
    "dynamic_partition": (_partition, [(5000, 3)]),
    "dynamic_stitch": (_stitch, [(500, 3)]),
    "cumsum": (tf.cumsum, [(70, 9)]),
}
# A slice that starts at the second row is a view of memory that may not be aligned.
LAYOUTS = {"whole": slice(None), "offset": slice(1, None), "empty": slice(0)}


def _run(name: str, layout: str, device: str, dtype: Any) -> list[np.ndarray]:
    function, shapes = BATTERY[name]
    rng = np.random.default_rng(0)
    with tf.device(device):
        inputs = [tf.identity(tf.constant(rng.standard_normal(shape, np.float32), dtype)) for shape in shapes]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            output = function(inputs[0][LAYOUTS[layout]], *inputs[1:])
        weights = tf.constant(rng.standard_normal(output.shape, np.float32), dtype)
        gradients = tape.gradient(output, inputs, weights, tf.UnconnectedGradients.ZERO)
        return [tf.convert_to_tensor(tensor).numpy().astype(np.float64) for tensor in (output, *gradients)]


def problems(name: str, device: str) -> Iterator[Flaw]:
    for layout in LAYOUTS:
        if (name, layout) == ("depthwise conv2d", "empty"):
            continue  # TensorFlow 2.22 leaves the filter's gradient uninitialised, even on a sound machine's CPU
        run = partial(_run, name, layout)
        yield from OpCase(
            layout,
            "float32",
            LIMITS["float32"],
            on_device=partial(run, device, tf.float32),
            exactly=partial(run, "CPU:0", tf.float64),
            on_cpu=partial(run, "CPU:0", tf.float32),
            errors=tf.errors.OpError,
        ).flaws()
