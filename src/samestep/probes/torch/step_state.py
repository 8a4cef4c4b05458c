"""What a snapshot holds of a script, under names that `watch` and `replay` both arrive at."""

import gc
import math
import random
from collections import Counter
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.engines.protocol import Engine
from samestep.instances import instances_of
from samestep.probes.sites import Sites
from samestep.probes.torch import compat, module_tree
from samestep.probes.torch.batches import map_batch
from samestep.recording import names

MAX_VARIABLE_BYTES = 16 << 20  # a larger tensor is a dataset, which the script loads for itself
MAX_VARIABLE_ITEMS = 64  # and so is a longer list
Number = int | float


def top_modules() -> list[nn.Module]:
    modules = [entry for entry in instances_of(nn.Module) if compat.is_built(entry)]
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


def all_modules(trained: list[torch.Tensor]) -> dict[str, nn.Module]:
    """Of models of one class, that with the first of these parameters comes first, and a frozen one last."""
    positions = {id(parameter): index for index, parameter in enumerate(trained)}

    def order(root: nn.Module) -> tuple[float, bool]:
        own = list(root.parameters())
        first = min((positions.get(id(parameter), math.inf) for parameter in own), default=math.inf)
        return first, not any(parameter.requires_grad for parameter in own)

    gc.collect()
    counts: Counter[str] = Counter()
    found = {}
    for root in sorted(dict.fromkeys(map(module_tree.unwrapped, top_modules())), key=order):
        kind = module_tree.class_name(root)
        counts[kind] += 1
        model = names.numbered(kind, counts[kind])
        found.update({names.join(model, path): module for path, module in module_tree.walk(root)})
    return found


def all_tensors(modules: dict[str, nn.Module], trained: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A tied one comes once."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, module in modules.items():
        for key, tensor in {**compat.own_parameters(module), **compat.own_buffers(module)}.items():
            if tensor is not None and not nn.parameter.is_lazy(tensor) and compat.has_values(tensor):
                found.setdefault(id(tensor), (member_name(name, key), tensor))
    for index, parameter in enumerate(trained):
        found.setdefault(id(parameter), (names.join(names.LOOSE, f"parameter {index}"), parameter))
    return dict(found.values())


def member_name(module_name: str, key: str) -> str:
    return names.join(names.model_of(module_name), names.path_of(module_name), key)


def by_position(engine: Engine) -> Engine:
    """The same optimizer, with its parameters named by their places."""
    return type(engine)(engine.optimizer, lambda own: {str(place): p for place, p in enumerate(own.parameters())})


def is_number(value: Any) -> bool:
    """A flag or a NaN may be an effect of the fault, so neither counts."""
    return type(value) is int or (type(value) in (float, np.float64) and math.isfinite(value))


def attributes(modules: dict[str, nn.Module]) -> dict[str, Number]:
    """Such as a temperature that the script anneals, and whether a module is in training mode."""
    return {
        member_name(name, key): value
        for name, module in modules.items()
        for key, value in vars(module).items()
        if key == "training" or is_number(value)
    }


def scopes(sites: Sites) -> Iterator[tuple[str, FrameType | None, dict[str, Any]]]:
    """Each of the user's frames and files on the stack: its name, the frame if it has locals, and its variables."""
    for frame in list(sites.frames()):
        module = frame.f_globals.get("__name__", "").replace("__mp_main__", "__main__")
        yield module, None, frame.f_globals
        if frame.f_locals is not frame.f_globals:
            yield f"{module}.{frame.f_code.co_name}", frame, frame.f_locals


def variable_tensors(name: str, value: Any) -> dict[str, torch.Tensor]:
    """The data that a variable holds, by itself or in a small list or dictionary."""
    if isinstance(value, (list, tuple, dict)) and len(value) <= MAX_VARIABLE_ITEMS:
        items = value.items() if isinstance(value, dict) else enumerate(value)
        found = {f"{name}.{key}": item for key, item in items}
    else:
        found = {name: value}
    return {path: item for path, item in found.items() if is_data(item) and size_of(item) <= MAX_VARIABLE_BYTES}


def argument_tensors(arguments: Any) -> dict[str, torch.Tensor]:
    found = {}

    def collect(path: str, tensor: torch.Tensor) -> torch.Tensor:
        if is_data(tensor):
            found[path] = tensor
        return tensor

    map_batch(collect, arguments)
    return found


def is_data(value: Any) -> bool:
    return type(value) is torch.Tensor and not value.requires_grad and compat.holds_its_values(value)


def size_of(tensor: torch.Tensor) -> int:
    return compat.local(tensor).numel() * tensor.element_size()


def is_trained_call(module: nn.Module) -> bool:
    """The first such call after a backward pass begins the next forward pass."""
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())


def model_class(module: nn.Module) -> str:
    return module_tree.class_name(module_tree.unwrapped(module))


def dataset_key(dataset: Any) -> str:
    try:
        return f"{type(dataset).__name__} of {len(dataset)}"
    except (TypeError, NotImplementedError, ValueError):
        return type(dataset).__name__


def generators() -> dict[str, Any]:
    found = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if torch.cuda.is_initialized():
        found["cuda"] = torch.cuda.get_rng_state()
    return found


def set_generators(states: dict[str, Any], on_gpu: bool) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if on_gpu and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"])


def device_of(tensor: torch.Tensor) -> str:
    return torch.cuda.get_device_name(tensor.device) if tensor.device.type == "cuda" else tensor.device.type
