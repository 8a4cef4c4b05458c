"""The paths of a model's modules, as both `check` and `watch` name them. Wrappers such as DDP are left out."""

from collections.abc import Iterator

from torch import nn

from samestep.probes.torch import compat

GATHERERS = {"FullyShardedDataParallel", "DeepSpeedEngine"}  # they gather sharded weights before they call the model
WRAPPERS = {
    "DistributedDataParallel",
    "DataParallel",
    *GATHERERS,
    "OptimizedModule",
    "ActivationWrapper",
    "_FabricModule",
}


def has_class(module: nn.Module, class_names: set[str]) -> bool:
    return any(kind.__name__ in class_names for kind in type(module).__mro__)


def class_name(module: nn.Module) -> str:
    """fully_shard gives a module a class of its own making."""
    return type(module).__name__.removeprefix("FSDP")


def unwrapped(module: nn.Module) -> nn.Module:
    while has_class(module, WRAPPERS) and (inner := next(iter(compat.children(module).values()), None)) is not None:
        module = inner
    return module


def children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: unwrapped(child) for name, child in compat.children(module).items() if child is not None}


def walk(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, parents first, with its path."""
    pending = [("", root)]
    seen = set()
    while pending:
        path, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            below = [(f"{path}.{name}" if path else name, child) for name, child in children(module).items()]
            pending += reversed(below)
