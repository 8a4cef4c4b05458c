"""Gives each module and tensor a name that is the same on every rank and in the reference.

A name is `Model:path`, where Model is the class of the top parent module, with `#2` and so on for later ones of
the same class. Wrappers such as DDP are left out of it.
"""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.recording.events import Site

WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule", "ActivationWrapper", "_FabricModule"}
LOOSE = "loose"  # the model of parameters that belong to no module
ORIGIN = "_samestep_origin"  # on a DataParallel replica: the module that it copies


def has_class(module: Any, names: set[str]) -> bool:
    return any(kind.__name__ in names for kind in type(module).__mro__)


@dataclass
class Entry:
    module: "weakref.ref[nn.Module]"
    site: Site | None
    model: str = ""
    path: str = ""
    stateful: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}:{self.path}"

    @property
    def key(self) -> str:
        """Its name without the ordinal, which a hand-made tower has and one device's model lacks."""
        return f"{self.model.partition('#')[0]}:{self.path}"


class Models:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries: dict[int, Entry] = {}
        self._roots: dict[str, weakref.ref[nn.Module]] = {}
        self._shifts: Counter[str] = Counter()
        self._loose: dict[str, torch.Tensor] = {}
        self._names: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}

    def patches(self) -> list[Patch]:
        def created(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._remember(module)

        return [Patch("torch.nn", f"Module.{name}", created) for name in ("__init__", "__setstate__")]

    def _remember(self, module: nn.Module) -> None:
        key = id(module)
        reference = weakref.ref(module, lambda _: self._entries.pop(key, None))
        self._entries.setdefault(key, Entry(reference, self._session.sites.here()))

    def entry(self, module: nn.Module) -> Entry:
        module = module.__dict__.get(ORIGIN, module)
        if id(module) not in self._entries:
            self._remember(module)
        entry = self._entries[id(module)]
        if not entry.model:
            self._name_family(module)
        return entry

    def live(self) -> list[nn.Module]:
        return [module for entry in list(self._entries.values()) if (module := entry.module()) is not None]

    def _name_family(self, module: nn.Module) -> None:
        own = [entry for entry in self.live() if not has_class(entry, WRAPPERS)]
        parents = {id(child): parent for parent in reversed(own) for child in _unwrapped_children(parent).values()}
        root, climbed = module, {id(module)}
        while id(root) in parents and id(parents[id(root)]) not in climbed:
            root = parents[id(root)]
            climbed.add(id(root))
        name = self._entries[id(root)].model
        if not name:
            kind = _class_name(root)
            siblings = [entry for entry in own if id(entry) not in parents and _class_name(entry) == kind]
            first = next((index for index, entry in enumerate(siblings) if entry is root), 0)
            candidates = (_numbered(kind, ordinal) for ordinal in itertools.count(first + 1 + self._shifts[kind]))
            name = next(entry for entry in candidates if entry not in self._roots or not any(self._members(entry)))
            self._roots[name] = weakref.ref(root)
        for path, member in _walk(root):
            self._remember(member)
            entry = self._entries[id(member)]
            if not entry.model:
                entry.model, entry.path = name, path
                entry.stateful = any(True for _ in itertools.chain(member.parameters(), member.buffers()))

    def tensors(self, model: str) -> Iterator[tuple[str, torch.Tensor, str]]:
        """The name, tensor and kind of each parameter and buffer. A tied one comes once."""
        if model == LOOSE:
            yield from ((name, tensor, "parameter") for name, tensor in self._loose.items())
            return
        seen = set()
        for path, module in self._members(model):
            buffer_kind = "running-statistic" if compat.is_batch_norm(module) else "buffer"
            for held, kind in ((compat.own_parameters(module), "parameter"), (compat.own_buffers(module), buffer_kind)):
                for key, tensor in held.items():
                    if tensor is None or id(tensor) in seen or nn.parameter.is_lazy(tensor):
                        continue
                    if not compat.has_values(tensor):
                        continue
                    seen.add(id(tensor))
                    name = f"{model}:{path}.{key}" if path else f"{model}:{key}"
                    if self.known_name(tensor) is None:
                        self._names[id(tensor)] = weakref.ref(tensor), name
                    yield name, tensor, kind

    def rename(self, old: str, new: str) -> list[str]:
        """Renumbers all models of a class so that `old` becomes `new`, and returns the names that they had."""
        kind, shift = old.partition("#")[0], _ordinal(new) - _ordinal(old)
        self._shifts[kind] += shift
        renamed = {
            name: _numbered(kind, _ordinal(name) + shift) for name in self._roots if name.partition("#")[0] == kind
        }
        self._roots = {renamed.get(name, name): root for name, root in self._roots.items()}
        for entry in list(self._entries.values()):
            entry.model = renamed.get(entry.model, entry.model)
        for key, (reference, name) in self._names.items():
            model, _, path = name.partition(":")
            self._names[key] = reference, f"{renamed.get(model, model)}:{path}"
        return list(renamed)

    def _members(self, model: str) -> Iterator[tuple[str, nn.Module]]:
        if (root := self._roots[model]()) is not None:
            return _walk(root)
        # The top parent was a passing adapter, such as a profiler's. What it held keeps its names.
        entries = (entry for entry in list(self._entries.values()) if entry.model == model)
        return ((entry.path, module) for entry in entries if (module := entry.module()) is not None)

    def all_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, tensor) for reference, name in list(self._names.values()) if (tensor := reference()) is not None)

    def known_name(self, tensor: torch.Tensor) -> str | None:
        reference, name = self._names.get(id(tensor), (None, None))
        return name if reference is not None and reference() is tensor else None

    def name(self, parameter: torch.Tensor) -> str:
        if self.known_name(parameter) is None:
            for module in self.live():
                if any(held is parameter for held in compat.own_parameters(module).values()):
                    list(self.tensors(self.entry(module).model))
                    break
        if (name := self.known_name(parameter)) is None:
            name = f"{LOOSE}:{self._variable_name(parameter)}"
            self._loose[name] = parameter
            self._names[id(parameter)] = weakref.ref(parameter), name
        return name

    def adopt_loose(self, parameters: list[torch.Tensor]) -> None:
        """Names the parameters that no module holds. Modules are named later, once they are all put together."""
        held = {id(tensor) for module in self.live() for tensor in compat.own_parameters(module).values()}
        for parameter in parameters:
            if id(parameter) not in held:
                self.name(parameter)

    def _variable_name(self, parameter: torch.Tensor) -> str:
        scopes = [frame.f_locals for frame in self._session.sites.frames()] + [vars(sys.modules["__main__"])]
        names = (name for scope in scopes for name, value in scope.items() if value is parameter)
        return next((name for name in names if f"{LOOSE}:{name}" not in self._loose), f"param{len(self._loose)}")


def _ordinal(model: str) -> int:
    return int(model.partition("#")[2] or 1)


def _numbered(kind: str, ordinal: int) -> str:
    return kind if ordinal == 1 else f"{kind}#{ordinal}"


def _class_name(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")


def _unwrapped_children(module: nn.Module) -> dict[str, nn.Module]:
    found = {}
    for name, child in compat.children(module).items():
        while child is not None and has_class(child, WRAPPERS) and compat.children(child):
            child = next(iter(compat.children(child).values()))
        if child is not None:
            found[name] = child
    return found


def _walk(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    pending, seen = [("", root)], set()
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            below = [(f"{path}.{name}" if path else name, child) for name, child in _unwrapped_children(module).items()]
            pending += reversed(below)
