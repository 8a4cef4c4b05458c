"""What `Towers` does in another way on an older torch. It shares nothing with the checker's probes."""

import io
import pickle
import re
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

# What torch.save itself names, for tensors and plain containers.
OF_TORCH = re.compile(r"torch\._utils\._rebuild_\w+|torch\.(\w+Storage|Size|device|serialization\._get_layout)")
CONTAINERS = {"collections.OrderedDict", "collections.Counter", "_codecs.encode", "__builtin__.set", "builtins.set"}


def leave_new_memory_unfilled() -> None:
    if hasattr(torch.utils, "deterministic"):
        torch.utils.deterministic.fill_uninitialized_memory = False


def load_safely(data: bytes, allowed: Sequence[Any]) -> Any:
    """Reads what torch.save wrote, and runs no code but that of tensors, containers and `allowed`."""
    if hasattr(torch.serialization, "safe_globals"):
        with torch.serialization.safe_globals(list(allowed)):
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    # NumPy 1 and 2 keep the same functions in `core` and `_core`.
    by_name = {f"{entry.__module__}.{entry.__name__}".replace("._core.", ".core."): entry for entry in allowed}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            full_name = f"{module}.{name}".replace("._core.", ".core.")
            if full_name in by_name:
                return by_name[full_name]
            is_type = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
            if is_type or full_name in CONTAINERS or OF_TORCH.fullmatch(full_name):
                return super().find_class(module, name)
            raise pickle.UnpicklingError(f"it names {full_name}, which is not allowed")

    restricted = SimpleNamespace(__name__="pickle", Unpickler=Unpickler, load=lambda file, **_: Unpickler(file).load())
    return torch.load(io.BytesIO(data), map_location="cpu", pickle_module=restricted, weights_only=False)
