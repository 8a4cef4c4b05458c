"""Patches are declared as data and applied here."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import MethodType, ModuleType
from typing import Any

import wrapt

Original = Callable[..., Any]


@dataclass(frozen=True)
class Patch:
    """`around` is called with the original, then the caller's arguments. The module is patched once imported."""

    module: str
    name: str
    around: Callable[..., Any]
    optional: bool = False  # the name exists in some versions only, and nothing is lost without it
    serves: str = ""  # the checks that need it, if it is a private name that a version may have dropped

    @property
    def absence(self) -> str:
        return f"this version of {self.module.partition('.')[0]} has no {self.name}"


def returning(value: Any) -> Callable[..., Any]:
    """An `around` that ignores the original."""
    return lambda *args, **kwargs: value


def bind(original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """A call's arguments by name, to be changed and passed on."""
    return inspect.signature(original).bind(*args, **kwargs)


def module_exists(name: str) -> bool:
    """Of a package that is loaded. Asking the import system would import the packages in between."""
    package, *below = name.split(".")
    paths = [Path(folder, *below) for folder in sys.modules[package].__path__]
    return name in sys.modules or any(path.is_dir() or path.with_suffix(".py").exists() for path in paths)


def _say_missing(patch: Patch) -> None:
    print(f"samestep: {patch.absence}, so {patch.serves or 'what needs it'} is not checked", file=sys.stderr)


def apply(patches: Iterable[Patch], if_missing: Callable[[Patch], None] = _say_missing) -> None:
    """It may run inside the user's import, so a name that is missing raises nothing."""
    for patch in patches:
        module = sys.modules.get(patch.module)
        if patch.serves and not patch.optional:
            package = patch.module.partition(".")[0]
            wrapt.register_post_import_hook(functools.partial(_require_module, patch, if_missing), package)
        if module and patch.module != "torch" and getattr(module.__spec__, "_initializing", False):
            _when_loaded(module, functools.partial(_replace, patch, if_missing, module))
        else:
            wrapt.register_post_import_hook(functools.partial(_replace, patch, if_missing), patch.module)


def _require_module(patch: Patch, if_missing: Callable[[Patch], None], package: ModuleType) -> None:
    """A module that has moved is never imported, so its hook would never say so."""
    if not module_exists(patch.module):
        if_missing(patch)


def _when_loaded(module: ModuleType, task: Callable[[], None]) -> None:
    """For a library that is importing torch right now. The import system marks the end by clearing this flag."""

    class Spec(type(module.__spec__)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                task()

    module.__spec__.__class__ = Spec


def _replace(patch: Patch, if_missing: Callable[[Patch], None], module: ModuleType) -> None:
    *path, name = patch.name.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        original = getattr(owner, name)
    except AttributeError:
        if not patch.optional:
            if_missing(patch)
        return
    if isinstance(original, property):
        setattr(owner, name, property(functools.partial(patch.around, original.fget), original.fset))
        return
    setattr(owner, name, _Patched(original, patch))


def replace_in(kind: type, name: str, around: Callable[..., Any]) -> None:
    """For a method of a class that is not known until the script defines it."""
    setattr(kind, name, _Patched(getattr(kind, name), Patch(kind.__module__, f"{kind.__qualname__}.{name}", around)))


class _Patched(wrapt.CallableObjectProxy):
    """Passes for the original: it has its signature, and is found in its place in a set or a dictionary.

    Default devices and tensor subclasses look functions up like that, and Keras reads a layer's signature.
    """

    def __init__(self, original: Original, patch: Patch) -> None:
        super().__init__(original)
        self._self_patch = patch
        self._self_binds = getattr(original, "_self_binds", hasattr(type(original), "__get__"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._self_patch.around(self.__wrapped__, *args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return MethodType(self, instance) if instance is not None and self._self_binds else self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return pkgutil.resolve_name, (f"{self._self_patch.module}:{self._self_patch.name}",)

    def __copy__(self) -> "_Patched":
        return self

    def __deepcopy__(self, memo: Any) -> "_Patched":
        return self
