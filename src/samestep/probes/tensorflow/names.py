"""One name for each variable, though Keras gives several the same."""

from collections import Counter
from typing import Any

from samestep.recording import names
from samestep.recording.events import Site


class Namer:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def new_name(self, variable: Any, made_at: Site | None = None) -> str:
        name = variable.name.removesuffix(":0")
        if made_at and name.endswith("Variable"):  # a strategy makes unnamed ones too, and more for more replicas
            name += f"@{made_at.line}"
        self._counts[name] += 1
        return names.join(names.MODEL, names.numbered(name, self._counts[name]))
