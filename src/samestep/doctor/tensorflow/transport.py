"""Reductions and copies whose answers are known exactly."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.doctor.protocol import Flaw

SIZES = (1, 1023, 65_537, 4 << 20)


def pattern(rank: int, size: int) -> np.ndarray:
    """Values that differ by rank and position, and whose sums are exact."""
    return (((np.arange(size) * 2654435761 >> 7) + 5 * rank) % 1009).astype(np.float32)


def wrong_copies(source: str, target: str) -> Iterator[Flaw]:
    expected = pattern(0, SIZES[-1])
    tensor = tf.constant(expected)
    for device in (source, target):
        with tf.device(device):
            tensor = tf.identity(tensor)
    if num_wrong := int((tensor.numpy() != expected).sum()):
        yield Flaw("wrong", f"{num_wrong} of {expected.size} values arrived wrong")


def wrong_sums(devices: list[str], reduction: Any) -> Iterator[Flaw]:
    strategy = tf.distribute.MirroredStrategy(devices, reduction() if reduction else None)

    @tf.function(autograph=False)
    def all_reduce(values: Any) -> Any:
        return strategy.run(lambda own: tf.distribute.get_replica_context().all_reduce("SUM", own + 0), (values,))

    for size in SIZES:
        sent = [pattern(rank, size) for rank in range(len(devices))]
        values = strategy.experimental_distribute_values_from_function(
            lambda context, sent=sent: tf.constant(sent[context.replica_id_in_sync_group])
        )
        for device, result in zip(devices, strategy.experimental_local_results(all_reduce(values))):
            if not np.array_equal(result, sum(sent)):
                yield Flaw("wrong", f"{size} float32 values came back wrong on {device}")
