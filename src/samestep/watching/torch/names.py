"""The models that each optimizer trains, and their tensors' names. Models are walked once, not at every step."""

import gc
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from samestep.probes.torch import compat
from samestep.probes.torch.observe.steps import parameters_of

Named = list[tuple[str, torch.Tensor]]


@dataclass
class Model:
    """What all ranks should hold alike, in an order that they share. Sharded parameters are left out."""

    identity: list[int]
    parameters: Named = field(default_factory=list)
    holders: list[tuple[str, nn.Module, str]] = field(default_factory=list)

    def buffers(self) -> Named:
        found = ((name, compat.own_buffers(module).get(key)) for name, module, key in self.holders)
        return [(name, buffer) for name, buffer in found if buffer is not None]


class Names:
    def __init__(self) -> None:
        self._models: weakref.WeakKeyDictionary[Any, Model] = weakref.WeakKeyDictionary()
        self._names: dict[int, str] = {}
        self._searched = False

    def of(self, parameter: torch.Tensor) -> str:
        self.parameters()
        return self._names.get(id(parameter), "")

    def parameters(self) -> Named:
        """Those of every optimizer. The collector finds the optimizers even if we were turned on after them."""
        if not self._searched:
            self._searched = True
            for optimizer in _live(torch.optim.Optimizer):
                if "param_groups" in vars(optimizer):
                    self.model(optimizer)
        return list({id(p): (name, p) for model in self._models.values() for name, p in model.parameters}.values())

    def model(self, optimizer: Any) -> Model:
        trained = parameters_of(optimizer)
        known = self._models.get(optimizer)
        if known is None or known.identity != list(map(id, trained)):
            known = self._models[optimizer] = _describe(trained)
            self._names.update((id(parameter), name) for name, parameter in known.parameters)
        return known


def _live(kind: type) -> list[Any]:
    return [entry for entry in gc.get_objects() if issubclass(type(entry), kind)]


def _describe(trained: list[torch.Tensor]) -> Model:
    model, order = Model(list(map(id, trained))), {id(parameter): index for index, parameter in enumerate(trained)}
    modules = [module for module in _live(nn.Module) if compat.is_built(module)]
    inner = {id(child) for module in modules for child in module.children()}
    places = (
        (min((order[id(p)] for p in m.parameters() if id(p) in order), default=-1), m)
        for m in modules
        if id(m) not in inner
    )
    roots = dict(sorted((entry for entry in places if entry[0] >= 0), key=lambda entry: entry[0]))
    named = {id(parameter): (f"parameter {index}", parameter) for index, parameter in enumerate(trained)}
    for number, root in enumerate(roots.values(), start=1):
        prefix = f"model {number}" if len(roots) > 1 else ""
        for name, parameter in root.named_parameters(prefix):
            if id(parameter) in order or not parameter.requires_grad:
                named[id(parameter)] = _unwrapped(name), parameter
        for path, module in root.named_modules(prefix=prefix):
            # Each rank rightly keeps BatchNorm figures of its own, and a cache is not saved with the model.
            for key in () if compat.is_batch_norm(module) else compat.persistent_buffers(module):
                model.holders.append((_unwrapped(f"{path}.{key}"), module, key))
    model.parameters = [(name, p) for name, p in named.values() if compat.first_row(p) is None]
    return model


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in ("", "module", "_orig_mod"))
