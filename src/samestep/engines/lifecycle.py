"""Attaches a framework's engines to a listener, and passes each update on to it once."""

import importlib
import pkgutil
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from samestep.engines.protocol import Engine, Listener, Naming
from samestep.probes.patch import Patch

PARTS_OF_ENGINES: weakref.WeakSet[Any] = weakref.WeakSet()  # optimizers


def attach_engines(framework: str, listener: Listener, naming: Naming) -> list[Patch]:
    """Calls `attach` in each file of the framework's folder, and returns the patches that they ask for."""
    lifecycle = Lifecycle(listener, naming)
    folder = importlib.import_module(f"samestep.engines.{framework}")
    patches: list[Patch] = []
    for file in pkgutil.iter_modules(folder.__path__):
        patches += importlib.import_module(f"{folder.__name__}.{file.name}").attach(lifecycle)
    return patches


class Lifecycle:
    """What an engine's hooks report to. All engines share one, since one kind of optimizer may wrap another."""

    def __init__(self, listener: Listener, naming: Naming) -> None:
        self.naming = naming
        self._listener = listener
        self._updating: list[Engine] = []  # outermost first
        self._num_updates = 0
        self._is_wrapping = False

    def created(self, engine: Engine) -> None:
        if not self._is_wrapping:
            self._listener.created(engine)

    @contextmanager
    def wrapping(self) -> Iterator[None]:
        """Surrounds the making of an engine that fills an optimizer with tensors of its own, which are no weights."""
        before, self._is_wrapping = self._is_wrapping, True
        try:
            yield
        finally:
            self._is_wrapping = before

    def replaced(self, optimizer: Any, engine: Engine) -> None:
        """From now on the optimizer is only a part of this engine."""
        PARTS_OF_ENGINES.add(optimizer)
        self.created(engine)

    @contextmanager
    def update(self, engine: Engine) -> Iterator[None]:
        """Surrounds an update whose gradients are ready."""
        self.begin(engine)
        try:
            yield
        except BaseException:
            self._updating.pop()
            if not self._updating:
                self._listener.update_fails(engine)
            raise
        self.end()

    def begin(self, engine: Engine, closure: Callable[[], Any] | None = None) -> Callable[[], Any] | None:
        """If a closure is to compute the gradients, this returns the one to give the optimizer in its place."""
        self._updating.append(engine)
        if len(self._updating) > 1:  # a subclass calling super().step(), or an optimizer that wraps another
            return closure
        self._listener.update_begins(engine)
        if closure is not None:
            return self._followed(engine, closure)
        self._listener.gradients_ready(engine)
        return None

    def end(self) -> None:
        if not self._updating:  # the engines were attached in the middle of this update
            return
        engine = self._updating.pop()
        if not self._updating:
            self._num_updates += 1
            self._listener.update_ends(engine)

    @contextmanager
    def update_or_skip(self, engine: Engine) -> Iterator[None]:
        """Surrounds a loss scaler's call that runs the optimizer only if the gradients are finite."""
        num_before = self._num_updates
        yield
        if self._num_updates == num_before and not self._updating:
            self._num_updates += 1
            self._listener.update_skipped(engine)

    def _followed(self, engine: Engine, closure: Callable[[], Any]) -> Callable[[], Any]:
        num_calls = 0

        def followed() -> Any:
            nonlocal num_calls
            num_calls += 1
            first = num_calls == 1
            try:
                with self._listener.in_closure(first):
                    return closure()
            finally:
                if first:
                    self._listener.gradients_ready(engine)

        return followed


class LiveEngines:
    """The engines whose optimizers the script still holds, oldest first. It keeps none of them alive."""

    def __init__(self) -> None:
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._views: dict[int, tuple[type[Engine], Naming]] = {}

    def add(self, engine: Engine) -> None:
        self._optimizers[id(engine.optimizer)] = engine.optimizer
        self._views[id(engine.optimizer)] = type(engine), engine.naming

    def __len__(self) -> int:
        return len(self._optimizers)

    def __iter__(self) -> Iterator[Engine]:
        for key, optimizer in list(self._optimizers.items()):
            kind, naming = self._views[key]
            if optimizer not in PARTS_OF_ENGINES:
                yield kind(optimizer, naming)
