"""Names each variable as it is made, and knows which of them are the model's state."""

import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.engines.protocol import Engine, Tensor
from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import is_plain
from samestep.probes.tensorflow.names import Namer
from samestep.recording.events import Kind, Site


@dataclass(eq=False)
class Entry:
    number: int
    name: str
    variable: Callable[[], Any]  # a weak reference
    trainable: bool
    per_replica: bool  # its copies differ by design, as a metric's do
    written_at: Site | None
    is_state: bool = False  # a loss depends on it, or the data flows into it
    is_trained: bool = False
    is_running_statistic: bool = False  # a batch-normalisation layer keeps it

    @property
    def kind(self) -> Kind:
        if self.is_trained:
            return "parameter"
        if self.is_running_statistic:
            return "running-statistic"
        return "frozen" if self.trainable else "buffer"


class Variables:
    def __init__(self, locate: Callable[[], Site | None], on_creation: Callable[[Entry], None]) -> None:
        self.entries: list[Entry] = []
        self._on_creation = on_creation
        self._locate = locate
        self._by_identity: dict[int, Entry] = {}
        self.by_op: dict[Any, Entry] = {}  # those in graphs
        self._by_handle: dict[int, Entry] = {}
        self._namer = Namer()
        self._thread = threading.local()

    def patches(self) -> list[Patch]:
        return [Patch(*compat.VARIABLE_CREATION, self._create)]

    @property
    def creating(self) -> bool:
        return getattr(self._thread, "creating", False)

    def _create(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A mirrored variable's copies are made inside this call, and only the whole is named."""
        if self.creating:
            return original(*args, **kwargs)
        self._thread.creating = True
        try:
            variable = original(*args, **kwargs)
        finally:
            self._thread.creating = False
        if not compat.stands_for_another(variable):
            self._add(compat.plain_variable(variable))
        return variable

    def _add(self, variable: Any) -> None:
        if self.find(variable) or not is_plain(variable):
            return
        made_at = self._locate()
        entry = Entry(
            len(self.entries),
            self._namer.new_name(variable, made_at),
            weakref.ref(variable),
            variable.trainable and variable.dtype.is_floating,
            variable.synchronization == tf.VariableSynchronization.ON_READ,
            made_at,
        )
        self.entries.append(entry)
        self._by_identity[id(variable)] = entry
        if compat.in_session_graph():
            self.by_op[variable.op] = entry
        for copy in compat.copies_of(variable):
            if isinstance(handle := getattr(copy, "handle", None), compat.EagerTensor):
                self._by_handle[compat.number_of(handle)] = entry
        self._on_creation(entry)

    def find(self, variable: Any) -> Entry | None:
        if tf.is_symbolic_tensor(variable):
            return self.by_op.get(variable.op)
        variable = compat.plain_variable(variable)
        entry = self._by_identity.get(id(variable))
        return entry if entry and variable is not None and entry.variable() is variable else None

    def behind(self, handle: Any) -> Entry | None:
        return self._by_handle.get(compat.number_of(handle))

    def live(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.variable() is not None]

    def weights_of(self, engine: Engine) -> dict[str, Tensor]:
        return {entry.name: variable for variable in engine.parameters() if (entry := self.find(variable))}

    def entries_of(self, variables: Iterable[Tensor]) -> list[Entry]:
        return [entry for entry in map(self.find, variables) if entry]

    def note_trained(self, engine: Engine) -> None:
        for entry in self.entries_of(engine.parameters()):
            entry.is_state = entry.is_trained = True
