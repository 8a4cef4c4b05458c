"""Tensors and pickled samples, each stored once under its digest."""

from collections.abc import Iterable
from functools import reduce
from pathlib import Path

import numpy as np
import xxhash

from samestep.recording.events import MAX_ROWS, Blob

MAPPED_BYTES = 1 << 20  # a larger tensor is mapped, which saves a copy. Each mapping holds a file open
LARGE_ODD_NUMBER = 0x9E3779B97F4A7C15
UNFINISHED = ".part"
STORE = "tensors"  # its folder, in that of a check


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def digest(data: bytes | np.ndarray) -> str:
    return xxhash.xxh3_128_hexdigest(data if isinstance(data, bytes) else raw_bytes(data).data)


def row_digests(array: np.ndarray) -> np.ndarray:
    """A 64-bit digest for each entry along the first axis."""
    data = raw_bytes(array).data
    width = len(data) // max(1, len(array))
    rows = (xxhash.xxh3_64_intdigest(data[row * width : (row + 1) * width]) for row in range(len(array)))
    return np.fromiter(rows, np.uint64, len(array))


def rows_of_input(array: np.ndarray) -> np.ndarray | None:
    return row_digests(array) if array.ndim and len(array) <= MAX_ROWS and array.dtype != object else None


def joined_rows(fields: Iterable[np.ndarray]) -> np.ndarray:
    """One digest for each sample, from the row digests of its fields."""
    return reduce(lambda total, rows: total * np.uint64(LARGE_ODD_NUMBER) + rows, fields)


def sample_digest(fields: Iterable[str]) -> str:
    """From the digests of a sample's fields."""
    return digest("".join(fields).encode())[:16]


def describe(array: np.ndarray, dtype: str | None = None) -> Blob:
    """`dtype` names the type where NumPy has none and the array holds its bits, as for bfloat16."""
    return Blob(digest(array), dtype or array.dtype.name, tuple(array.shape))


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, data: bytes | np.ndarray, name: str | None = None) -> str:
        """A value gets its name only once it is whole, since a run may be killed at any moment."""
        name = name or digest(data)
        if (self.folder / name).exists():
            return name
        unfinished = self.folder / f"{name}{UNFINISHED}"
        try:
            file = unfinished.open("xb")
        except FileExistsError:
            return name  # another rank is writing the same value
        with file:
            file.write(data if isinstance(data, bytes) else raw_bytes(data).data)
        unfinished.replace(self.folder / name)
        return name

    def drop_unfinished(self) -> None:
        """For when a run is over, so that the next one writes these values again."""
        for path in self.folder.glob(f"*{UNFINISHED}"):
            path.unlink()

    def has(self, blob: Blob) -> bool:
        return (self.folder / blob.digest).exists()

    def get_bytes(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def get(self, blob: Blob) -> np.ndarray:
        dtype = np.uint16 if blob.dtype == "bfloat16" else np.dtype(blob.dtype)
        path = self.folder / blob.digest
        if path.stat().st_size < MAPPED_BYTES:
            return np.fromfile(path, dtype).reshape(blob.shape)
        return np.asarray(np.memmap(path, dtype, mode="c")).reshape(blob.shape)  # writes to it stay in this process
