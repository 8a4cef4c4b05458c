"""Whatever a process writes is read back unchanged. Events are made up from their type hints, so new ones count."""

import dataclasses
import math
import random
import types
import typing

import numpy as np
import pytest

from samestep.recording import events, reader
from samestep.recording.writer import Writer

EVENT_CLASSES = [
    value for value in vars(events).values() if isinstance(value, type) and issubclass(value, events.Event)
]
SCALARS = {
    type(None): [None],
    bool: [False, True],
    int: [0, 1, -7, 2**63],
    float: [0.0, -0.0, 0.1, 1.0, 5e-324, 1.7e308, math.nan, math.inf, -math.inf],
    # "@" is the key by which the codec marks its own objects.
    str: ["", "@", "array", "0.weight", 'a "line"\nand\\another', "größe 重み", "\udcff"],
}
DTYPES = ["float32", "float64", "int32", "int64", "uint8"]
NUM_EVENTS = 50  # of each class


def made_up(hint, rng):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint in SCALARS:
        return rng.choice(SCALARS[hint])
    if hint is np.ndarray:
        dtype = np.dtype(rng.choice(DTYPES))
        return np.frombuffer(rng.randbytes(dtype.itemsize * rng.randrange(5)), dtype)
    if origin is typing.Literal:
        return rng.choice(arguments)
    if origin in (typing.Union, types.UnionType):
        return made_up(rng.choice(arguments), rng)
    if origin is tuple:
        hints = [arguments[0]] * rng.randrange(4) if arguments[-1] is ... else arguments
        return tuple(made_up(item, rng) for item in hints)
    if origin is dict:
        return {made_up(arguments[0], rng): made_up(arguments[1], rng) for _ in range(rng.randrange(4))}
    assert dataclasses.is_dataclass(hint) or hasattr(hint, "_fields"), f"teach this test to make up a {hint}"
    return hint(**{name: made_up(field, rng) for name, field in typing.get_type_hints(hint).items()})


def exactly(value):
    """A form that is equal only if types, order and bits are. `==` takes a Site for a tuple, and no NaN for itself."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if dataclasses.is_dataclass(value):
        return type(value), exactly(vars(value))
    if isinstance(value, dict):
        return dict, [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, tuple):
        return type(value), [exactly(item) for item in value]
    return repr(value)


@pytest.mark.parametrize("kind", EVENT_CLASSES, ids=lambda kind: kind.__name__)
def test_an_event_is_read_as_it_was_written(workspace, kind):
    rng = random.Random(kind.__name__)
    written = [made_up(kind, rng) for _ in range(NUM_EVENTS)]
    writer = Writer(workspace)
    for event in written:
        writer.write(event)
    writer.close()
    (process,) = reader.read(workspace).processes
    assert [exactly(event) for event in process.events] == [exactly(event) for event in written]
