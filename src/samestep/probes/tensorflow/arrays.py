"""Between TensorFlow's values and the recording's arrays."""

from typing import Any

import numpy as np
import tensorflow as tf

from samestep.recording.events import Blob, Summary
from samestep.recording.store import describe

END = b"."  # NumPy would drop the zeros that end a string of bytes


def is_plain(tensor: Any) -> bool:
    """Whether a tensor holds numbers, as opposed to text or a handle."""
    return tensor.dtype.is_floating or tensor.dtype.is_integer or tensor.dtype.is_bool


def to_array(value: Any) -> np.ndarray:
    """Of an eager tensor, or of what Session.run returned. A sparse gradient is made dense."""
    if hasattr(value, "dense_shape"):
        rows = to_array(value.values)
        dense = np.zeros(tuple(np.asarray(value.dense_shape)), rows.dtype)
        np.add.at(dense, np.asarray(value.indices), rows)
        return dense
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":
        return array.astype(np.float32)
    if array.dtype.kind not in "OUS":
        return array
    return np.array([tf.compat.as_bytes(text) + END for text in array.ravel().tolist()], bytes).reshape(array.shape)


def to_feed(array: np.ndarray) -> np.ndarray:
    """Undoes what `to_array` does to text."""
    if array.dtype.kind != "S":
        return array
    return np.array([text[:-1] for text in array.ravel().tolist()], object).reshape(array.shape)


def to_tensor(array: np.ndarray, like: Any) -> Any:
    with tf.device(like.device):
        return tf.constant(to_feed(array).astype(like.dtype.as_numpy_dtype), like.dtype)


def blob_of(array: np.ndarray) -> Blob:
    return describe(array, array.dtype.str if array.dtype.kind == "S" else None)


def summarise(array: np.ndarray) -> Summary:
    values = array.reshape(-1).astype(np.float64)
    num_nan, num_inf = int(np.isnan(values).sum()), int(np.isinf(values).sum())
    values = values[np.isfinite(values)] if num_nan or num_inf else values
    if not values.size:
        return Summary(array.shape, 0.0, 0.0, 0.0, 0.0, 0.0, num_nan, num_inf)
    figures = values.sum(), values @ values, np.abs(values).sum(), values.min(), values.max()
    total, squares, magnitudes, low, high = map(float, figures)
    return Summary(array.shape, total, squares, magnitudes, low, high, num_nan, num_inf)


def scale_gradients(gradients: Any, factor: float) -> Any:
    def scale(gradient: Any) -> Any:
        return None if gradient is None else tf.math.scalar_mul(factor, gradient)

    return gradients if factor == 1 else tf.nest.map_structure(scale, gradients)
