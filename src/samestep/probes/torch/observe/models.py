"""Gives each module and tensor a name that is the same on every rank and in the reference."""

import itertools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from samestep.engines.protocol import Engine
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat, flat_parameters, module_tree, placing
from samestep.recording import names, placement
from samestep.recording.events import Kind, Site
from samestep.recording.names import LOOSE

ORIGIN = "_samestep_origin"  # on a DataParallel replica: the module that it copies


@dataclass
class Entry:
    module: "weakref.ref[nn.Module]"
    site: Site | None
    model: str = ""
    path: str = ""
    stateful: bool = False
    is_late: bool = False  # it was made after an optimizer

    @property
    def name(self) -> str:
        return names.join(self.model, self.path)

    @property
    def key(self) -> str:
        """Its name without the ordinal, which a hand-made tower has and one device's model lacks."""
        return names.in_first_model(self.name)


class Models:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries: dict[int, Entry] = {}
        self._roots: dict[str, weakref.ref[nn.Module]] = {}
        self._has_optimizer = False
        self._shifts: Counter[str] = Counter()
        self._loose: dict[str, torch.Tensor] = {}
        self._names: dict[int, tuple[weakref.ref[torch.Tensor], str]] = {}
        self._holders: dict[str, str] = {}  # by the name that a placement gave a tensor: the rank's own model

    @cached_property
    def _places(self) -> placement.Places:
        session = self._session
        return {} if session.is_reference else placement.of_rank(session.plan.placement, session.rank)

    @cached_property
    def _module_names(self) -> dict[str, str]:
        """One device's names for the modules above the tensors that a placement renamed."""
        found: dict[str, str] = {}
        for own, place in self._places.items():
            name = place.name
            while name and names.path_of(own) and names.path_of(name):
                own, name = names.module_of(own), names.module_of(name)
                found.setdefault(own, name)
        return found

    def on_one_device(self, entry: Entry) -> str:
        return self._module_names.get(entry.name, entry.name)

    def holder_of(self, name: str) -> str:
        """The model that holds a tensor on this rank."""
        return self._holders.get(name) or names.model_of(name)

    def patches(self) -> list[Patch]:
        def created(original: Original, module: nn.Module, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            self._remember(module)

        return [Patch("torch.nn", f"Module.{name}", created) for name in ("__init__", "__setstate__")]

    def _remember(self, module: nn.Module) -> None:
        key = id(module)
        reference = weakref.ref(module, lambda _: self._entries.pop(key, None))
        self._entries.setdefault(key, Entry(reference, self._session.sites.here(), is_late=self._has_optimizer))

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
        """Names every module below this one's top parent."""
        modules = [entry for entry in self.live() if not module_tree.has_class(entry, module_tree.WRAPPERS)]
        pairs = ((parent, child) for parent in reversed(modules) for child in module_tree.children(parent).values())
        parents = {id(child): parent for parent, child in pairs if not self._only_holds(parent, child)}
        root = _top_parent(module, parents)
        model = self._entries[id(root)].model
        if not model:
            model = self._new_model_name(root, [entry for entry in modules if id(entry) not in parents])
            self._roots[model] = weakref.ref(root)
        for path, member in module_tree.walk(root):
            self._remember(member)
            entry = self._entries[id(member)]
            if not entry.model:
                entry.model, entry.path = model, path
                entry.stateful = any(True for _ in itertools.chain(member.parameters(), member.buffers()))

    def _only_holds(self, parent: nn.Module, child: nn.Module) -> bool:
        """A moving average's helper may hold the trained model on one rank alone, and must not rename it there."""
        known = self._entries.get(id(child))
        holder = self._entries.get(id(parent))
        return holder is not None and holder.is_late and known is not None and not known.is_late

    def inside(self, module: nn.Module) -> list[str]:
        """The other models that a call of this module may use."""
        entry = self.entry(module)
        members = (member for _, member in module_tree.walk(module)) if entry.is_late else ()
        found = (self._entries[id(member)].model for member in members if self._only_holds(module, member))
        return [model for model in dict.fromkeys(found) if model and model != entry.model]

    def _new_model_name(self, root: nn.Module, roots: list[nn.Module]) -> str:
        """Models of one class are numbered in the order in which they were made."""
        kind = module_tree.class_name(root)
        siblings = [entry for entry in roots if module_tree.class_name(entry) == kind]
        position = next((index for index, entry in enumerate(siblings) if entry is root), 0)
        candidates = (names.numbered(kind, ordinal) for ordinal in itertools.count(position + 1 + self._shifts[kind]))
        return next(model for model in candidates if model not in self._roots or not any(self._members(model)))

    def tensors(self, model: str) -> Iterator[tuple[str, torch.Tensor, Kind]]:
        """The name, tensor and kind of each parameter and buffer. A tied one comes once."""
        if model == LOOSE:
            yield from ((name, tensor, "parameter") for name, tensor in self._loose.items())
            return
        seen = set()
        for path, module in self._members(model):
            for key, tensor, kind in _own_tensors(module):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    name = self._placed(names.join(model, path, key), tensor)
                    if self.known_name(tensor) is None:
                        self._names[id(tensor)] = weakref.ref(tensor), name
                    if name:
                        yield name, tensor, kind

    def _placed(self, own_name: str, tensor: torch.Tensor) -> str:
        """A tensor's name on one device. It is empty for one that this rank holds and never uses."""
        if self._places and (known := self.known_name(tensor)) is not None:
            return known  # a stage shares its tensors with the whole model that it was cut from
        if own_name not in self._places:
            return own_name
        name, piece = self._places[own_name]
        self._holders[name] = names.model_of(own_name)
        placing.mark(tensor, placing.piece_of(tensor) or piece)
        return name

    def tied(self, model: str) -> dict[str, str]:
        """The further names of parameters that several modules hold, each with the one that it goes by."""
        first: dict[int, str] = {}
        found = {}
        for path, module in self._members(model) if model != LOOSE else ():
            for key, tensor, _ in _own_tensors(module):
                name = names.join(model, path, key)
                if first.setdefault(id(tensor), name) != name:
                    found[name] = first[id(tensor)]
        return found

    def rename(self, old: str, new: str) -> list[str]:
        """Renumbers all models of a class so that `old` becomes `new`, and returns the names that they had."""
        kind = names.class_of(old)
        shift = names.ordinal_of(new) - names.ordinal_of(old)
        self._shifts[kind] += shift
        same_class = [model for model in self._roots if names.class_of(model) == kind]
        renamed = {model: names.numbered(kind, names.ordinal_of(model) + shift) for model in same_class}
        self._roots = {renamed.get(model, model): root for model, root in self._roots.items()}
        for entry in list(self._entries.values()):
            entry.model = renamed.get(entry.model, entry.model)
        for key, (reference, name) in self._names.items():
            model = names.model_of(name)
            self._names[key] = reference, names.join(renamed.get(model, model), names.path_of(name))
        return list(renamed)

    def _members(self, model: str) -> Iterator[tuple[str, nn.Module]]:
        if (root := self._roots[model]()) is not None:
            return ((path, member) for path, member in module_tree.walk(root) if self._is_own(root, member, model))
        # The top parent was a passing adapter, such as a profiler's. What it held keeps its names.
        entries = (entry for entry in list(self._entries.values()) if entry.model == model)
        return ((entry.path, module) for entry in entries if (module := entry.module()) is not None)

    def _is_own(self, root: nn.Module, member: nn.Module, model: str) -> bool:
        return not self._only_holds(root, member) or self._entries[id(member)].model in (model, "")

    def all_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        named = ((name, reference()) for reference, name in list(self._names.values()) if name)
        return ((name, tensor) for name, tensor in named if tensor is not None)

    def known_name(self, tensor: torch.Tensor) -> str | None:
        reference, name = self._names.get(id(tensor), (None, None))
        return name if reference is not None and reference() is tensor else None

    def name(self, parameter: torch.Tensor) -> str:
        if self.known_name(parameter) is None:
            for module in self.live():
                if any(held is parameter for held in flat_parameters.weights_of(module).values()):
                    list(self.tensors(self.entry(module).model))
                    break
        if self.known_name(parameter) is None and (found := self._weight_around(parameter)):
            weight, start = found
            self._names[id(parameter)] = weakref.ref(parameter), self.name(weight)
            placing.mark(parameter, placing.stretch_of(weight, start))
        if (name := self.known_name(parameter)) is None:
            name = names.join(LOOSE, self._variable_name(parameter))
            self._loose[name] = parameter
            self._names[id(parameter)] = weakref.ref(parameter), name
        return name

    def _weight_around(self, view: torch.Tensor) -> tuple[torch.Tensor, int] | None:
        """An optimizer that is sharded by hand holds stretches of weights. This gives one's weight, and its start."""
        with compat.unobserved():
            if view.dim() != 1 or compat.local(view) is not view:
                return None
            for weight in (weight for module in self.live() for weight in compat.own_parameters(module).values()):
                if weight is not None and compat.address(weight) == compat.address(view) and weight.is_contiguous():
                    start = view.storage_offset() - weight.storage_offset()
                    if 0 <= start <= weight.numel() - view.numel():
                        return weight, start
        return None

    def weights_of(self, engine: Engine) -> dict[str, torch.Tensor]:
        return {name: parameter for parameter in engine.parameters() if (name := self.name(parameter))}

    def adopt_loose(self, parameters: list[torch.Tensor]) -> None:
        """Names the parameters that no module holds. Modules are named later, once they are all put together."""
        self._has_optimizer = True
        held = {id(tensor) for module in self.live() for tensor in flat_parameters.weights_of(module).values()}
        for parameter in parameters:
            if id(parameter) not in held and not self._weight_around(parameter):
                self.name(parameter)

    def _variable_name(self, parameter: torch.Tensor) -> str:
        scopes = [frame.f_locals for frame in self._session.sites.frames()] + [vars(sys.modules["__main__"])]
        variables = (name for scope in scopes for name, value in scope.items() if value is parameter)
        unused = (name for name in variables if names.join(LOOSE, name) not in self._loose)
        return next(unused, f"param{len(self._loose)}")


def _top_parent(module: nn.Module, parents: dict[int, nn.Module]) -> nn.Module:
    climbed = {id(module)}  # a module may hold its own parent
    while id(module) in parents and id(parents[id(module)]) not in climbed:
        module = parents[id(module)]
        climbed.add(id(module))
    return module


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor, Kind]]:
    buffer_kind: Kind = "running-statistic" if compat.is_batch_norm(module) else "buffer"
    by_kind: dict[Kind, dict[str, Any]] = {
        "parameter": flat_parameters.weights_of(module),
        buffer_kind: compat.own_buffers(module),
    }
    for kind, held in by_kind.items():
        for key, tensor in held.items():
            if tensor is not None and not nn.parameter.is_lazy(tensor) and compat.has_values(tensor):
                yield key, tensor, kind
