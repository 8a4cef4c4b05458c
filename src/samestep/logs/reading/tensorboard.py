"""TensorBoard's event files. Its own loader checks each record in Python, which is far too slow for long runs."""

import struct
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from samestep.errors import UsageError
from samestep.logs.reading.table import Table

HEADER = struct.Struct("<QI")  # a record's length, and the length's checksum
FOOTER_BYTES = 4  # the data's checksum
PACKED = {1: "<f", 2: "<d", 3: "<i", 9: "<q"}  # by TensorFlow's numbers for float, double, int32 and int64


def is_event_file(path: Path) -> bool:
    return "tfevents" in path.name


def read_events(path: Path, prefix: str, table: Table) -> None:
    if not find_spec("tensorboard"):
        raise UsageError("reading TensorBoard's files needs its package: pip install 'samestep[tensorboard]'")
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    row: dict[str, float] = {}
    try:
        for event in map(Event.FromString, _records(path.read_bytes())):
            if event.step != row.get("step"):
                table.add(tuple(row), row.values())
                row = {"step": event.step}
            for value in event.summary.value:
                number = value.simple_value if value.HasField("simple_value") else _scalar(value.tensor)
                if number is not None:
                    row[prefix + value.tag] = number
    except DecodeError:
        raise UsageError(f"{path.name} is damaged, or is no TensorBoard file") from None
    table.add(tuple(row), row.values())


def _records(data: bytes) -> Iterator[bytes]:
    """The last may have been cut off."""
    position = 0
    while (start := position + HEADER.size) <= len(data):
        end = start + HEADER.unpack_from(data, position)[0]
        if end <= len(data):
            yield data[start:end]
        position = end + FOOTER_BYTES


def _scalar(tensor: Any) -> float | None:
    if tensor.tensor_shape.dim or tensor.dtype not in PACKED:
        return None
    if tensor.tensor_content:
        return struct.unpack_from(PACKED[tensor.dtype], tensor.tensor_content)[0]
    return next(iter([*tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val]), None)
