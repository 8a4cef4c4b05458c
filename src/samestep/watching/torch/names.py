"""The models that each engine trains, and their tensors' names. Models are walked once, not at every step.

Watching may begin after the models were made, so those of one class are numbered by the engine's order of parameters.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.engines.protocol import Engine
from samestep.probes.torch import compat, flat_parameters, module_tree, placing
from samestep.probes.torch.step_state import top_modules
from samestep.recording import names
from samestep.recording.store import digest
from samestep.watching.torch import splitting


class BufferPlace(NamedTuple):
    """A script may replace a buffer, so it is looked up each time."""

    module: weakref.ref[nn.Module]  # a sweep's finished models must be freed
    key: str

    def buffer(self) -> torch.Tensor | None:
        module = self.module()
        return None if module is None else compat.own_buffers(module).get(self.key)


@dataclass
class Tensors:
    """What all ranks should hold alike, in an order that they share, and the pieces that only some hold."""

    identity: list[int]  # of the engine's parameters
    trained: dict[str, torch.Tensor] = field(default_factory=dict)
    frozen: dict[str, torch.Tensor] = field(default_factory=dict)
    # By a digest of which pieces they are. Those with no copy on another rank are left out.
    shards: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    buffer_places: dict[str, BufferPlace] = field(default_factory=dict)

    def buffers(self) -> dict[str, torch.Tensor]:
        found = {name: place.buffer() for name, place in self.buffer_places.items()}
        return {name: buffer for name, buffer in found.items() if buffer is not None}


class Names:
    def __init__(self) -> None:
        self._by_optimizer: weakref.WeakKeyDictionary[Any, Tensors] = weakref.WeakKeyDictionary()

    def weights_of(self, engine: Engine) -> dict[str, torch.Tensor]:
        return self.tensors(engine).trained

    def tensors(self, engine: Engine) -> Tensors:
        parameters = engine.parameters()
        known = self._by_optimizer.get(engine.optimizer)
        if known is None or known.identity != list(map(id, parameters)):
            known = self._by_optimizer[engine.optimizer] = _describe(parameters)
        return known


def _describe(parameters: list[torch.Tensor]) -> Tensors:
    found = Tensors(list(map(id, parameters)))
    positions = {id(parameter): index for index, parameter in enumerate(parameters)}
    named: dict[int, tuple[str, torch.Tensor]] = {}
    for model, root in _models(positions).items():
        for path, module in module_tree.walk(root):
            for key, parameter in flat_parameters.weights_of(module).items():
                if parameter is not None:
                    named.setdefault(id(parameter), (names.join(model, path, key), parameter))
            # Each rank rightly keeps BatchNorm figures of its own, and a cache is not saved with the model.
            if not compat.is_batch_norm(module):
                for key in compat.persistent_buffers(module):
                    found.buffer_places[names.join(model, path, key)] = BufferPlace(weakref.ref(module), key)
    for index, parameter in enumerate(parameters):
        name = named[id(parameter)][0] if id(parameter) in named else names.join(names.LOOSE, f"parameter {index}")
        if placing.piece_of(parameter) is None:
            found.trained[name] = parameter
    for name, parameter in named.values():
        if id(parameter) not in positions and not parameter.requires_grad and placing.piece_of(parameter) is None:
            found.frozen[name] = parameter
    found.shards = _shards(named.values())
    return found


def _shards(named: Iterable[tuple[str, torch.Tensor]]) -> dict[str, dict[str, torch.Tensor]]:
    by_holders: dict[object, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, weight in named:
        if placing.piece_of(weight) and (key := splitting.copies_key(weight)):
            by_holders[key][name] = weight
    described = ([(name, placing.piece_of(weight)) for name, weight in own.items()] for own in by_holders.values())
    return {digest(str(pieces).encode())[:12]: own for pieces, own in zip(described, by_holders.values())}


def _models(positions: dict[int, int]) -> dict[str, nn.Module]:
    """The top modules that hold any of these parameters, by name."""
    by_position = {}
    for root in top_modules():
        weights = (weight for held in root.parameters() for weight in flat_parameters.weights_in(held))
        if held := [positions[id(weight)] for weight in weights if id(weight) in positions]:
            by_position[min(held)] = module_tree.unwrapped(root)
    counts: Counter[str] = Counter()
    models = {}
    for position in sorted(by_position):
        kind = module_tree.class_name(by_position[position])
        counts[kind] += 1
        models[names.numbered(kind, counts[kind])] = by_position[position]
    return models
