"""Events to JSON lines and back. Arrays go to a side file, and the line holds their place in it."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from samestep.recording import events

TYPES = {name: value for name, value in vars(events).items() if dataclasses.is_dataclass(value)}


def encode(event: events.Event, append: Callable[[bytes], int]) -> str:
    """`append` stores an array's bytes and returns their offset."""

    def plain(value: Any) -> Any:
        if value is None or isinstance(value, (str, int, float)):
            return value
        if isinstance(value, events.Site):
            library = {"library": value.library} if value.library else {}
            return {"@": "Site", "file": value.file, "line": value.line, **library}
        if isinstance(value, np.ndarray):
            return {"@": "array", "offset": append(value.tobytes()), "size": value.size, "dtype": value.dtype.str}
        if isinstance(value, (tuple, list)):
            return [plain(item) for item in value]
        if isinstance(value, dict):
            return {"@": "map", "items": [[key, plain(item)] for key, item in value.items()]}
        return {"@": type(value).__name__, **{name: plain(item) for name, item in vars(value).items()}}

    return json.dumps(plain(event), separators=(",", ":"))


def decode(line: bytes, read: Callable[[int, int], bytes]) -> events.Event:
    """`read` returns the side file's bytes, given an offset and a length."""

    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if type(value) is list else value

    def revive(fields: dict[str, Any]) -> Any:
        kind = fields.pop("@")
        if kind == "Site":
            library = fields.get("library")
            return events.Site(fields["file"], fields["line"], library and events.LibraryLine(*library))
        if kind == "array":
            dtype = np.dtype(fields["dtype"])
            return np.frombuffer(read(fields["offset"], fields["size"] * dtype.itemsize), dtype)
        if kind == "map":
            return {key: frozen(item) for key, item in fields["items"]}
        build: Any = TYPES[kind]
        return build(**{name: frozen(item) for name, item in fields.items()})

    return json.loads(line, object_hook=revive)
