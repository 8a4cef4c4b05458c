"""Patches are declared as data and applied here."""

import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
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
    optional: bool = False  # the name exists in some versions only


def returning(value: Any) -> Callable[..., Any]:
    """An `around` that ignores the original."""
    return lambda *args, **kwargs: value


def bind(original: Original, args: tuple[Any, ...], kwargs: dict[str, Any]) -> inspect.BoundArguments:
    """A call's arguments by name, to be changed and passed on."""
    return inspect.signature(original).bind(*args, **kwargs)


def _fail(reason: str) -> None:
    raise RuntimeError(reason)


def apply(patches: Iterable[Patch], if_missing: Callable[[str], None] = _fail) -> None:
    for patch in patches:
        module = sys.modules.get(patch.module)
        if module and patch.module != "torch" and getattr(module.__spec__, "_initializing", False):
            _when_loaded(module, functools.partial(_replace, patch, if_missing, module))
        else:
            wrapt.register_post_import_hook(functools.partial(_replace, patch, if_missing), patch.module)


def _when_loaded(module: ModuleType, task: Callable[[], None]) -> None:
    """For a library that is importing torch right now. The import system marks the end by clearing this flag."""

    class Spec(type(module.__spec__)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                task()

    module.__spec__.__class__ = Spec


def _replace(patch: Patch, if_missing: Callable[[str], None], module: ModuleType) -> None:
    *path, name = patch.name.split(".")
    try:
        owner = functools.reduce(getattr, path, module)
        original = getattr(owner, name)
    except AttributeError:
        if not patch.optional:
            if_missing(f"samestep does not support this version of {patch.module.partition('.')[0]}: no {patch.name}")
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
