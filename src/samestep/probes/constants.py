"""Rewrites numbers that a script hard-codes, so that one process can stand for several.

A variable is proposed by how the script used it, or by its name. Either way the rewrite is stated as a guess, and a
difference that follows is put to a control.
"""

import argparse
import ctypes
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any, Literal

from samestep.analysis.user_code import Parameter, UserCode
from samestep.probes import degrees
from samestep.probes.session import Session
from samestep.probes.sites import Sites

Kind = Literal["batch-size", "world-size"]
Variable = tuple[dict[Any, Any], str]  # a namespace, and a name in it

LIKELY_NAMES = {
    "batch-size": re.compile(
        r"(?!.*(batches|step|accum|norm|idx|index|eval|val|test))(.*batch.*|(.*_)?(bs|bsz|b))$", re.I
    ),
    "world-size": re.compile(
        r".*(world.*|n(um)?_?(gpu|proc|process|replica|device|rank)e?s?(_per_node)?|gpus)$|size$|ws$", re.I
    ),
}
MAX_DEPTH = 3  # settings lie no deeper than config.train.loader
MAX_ENTRIES = 1000  # a larger dictionary is data


def names_given_as(sites: Sites, parameter: Parameter) -> set[str]:
    """The variables that go into an argument of the call being made, followed out through the user's functions."""
    code, found = UserCode(), set[str]()
    parameters = [parameter]
    for frame, site in zip(sites.frames(), sites.stack()):
        names = {name for entry in parameters for name in code.names_given_as(site, entry)}
        found |= names
        function = frame.f_code
        own = [name for name in function.co_varnames[: function.co_argcount] if name not in ("self", "cls")]
        parameters = [Parameter(function.co_name, name, index) for index, name in enumerate(own) if name in names]
    return found


def raise_batch_size(session: Session, old: int, new: int, used: Collection[str], holders: Iterable[Any]) -> list[str]:
    """`used` are the names that a batch was given as its size. `holders` are objects that may keep the size."""
    changes = session.changes
    variables = _holding(session.sites, lambda _, value: value == old, holders)
    names = {name for _, name in variables}
    proposed = {name for name in names if name in used or LIKELY_NAMES["batch-size"].match(name)}
    chosen = proposed.union(changes.also_rewrite).difference(changes.leave_alone)
    for name in sorted(names - chosen):
        session.note("not-rewritten", name)
    changed = _assign([variable for variable in variables if variable[1] in chosen], new)
    for name in changed:
        session.guess("batch-size", name)
    return changed


def change_world_size(
    session: Session, old: int, new: int, parameter: Parameter, used: Collection[str] = ()
) -> list[str]:
    """A variable that the script is passing as `parameter` right now is no guess. `used` were passed so earlier."""
    certain = names_given_as(session.sites, parameter)

    def is_chosen(name: str) -> bool:
        is_proposed = name in certain or name in used or LIKELY_NAMES["world-size"].match(name) is not None
        return is_proposed and name not in session.changes.leave_alone

    changed = _assign(_holding(session.sites, lambda name, value: value == old and is_chosen(name)), new)
    for name in changed:
        if name not in certain:
            session.guess("world-size", name)
    return changed


def set_degrees_to_one(session: Session) -> None:
    """Those that the script hard-codes in its own settings."""
    changes = session.changes
    for namespace, name in _holding(session.sites, lambda name, value: degrees.is_degree(name, value, changes)):
        if namespace[name] != 1:
            degrees.state_rewrite(session, name, namespace[name])
            namespace[name] = 1


def may_rewrite(session: Session, kind: Kind, name: str) -> bool:
    """For a setting that is kept outside the script's own variables."""
    return bool(LIKELY_NAMES[kind].match(name)) and name not in session.changes.leave_alone


class _Locals(dict[str, Any]):
    """A frame's variables. Before Python 3.13, `f_locals` is a copy that has to be written back."""

    def __init__(self, frame: FrameType) -> None:
        super().__init__(frame.f_locals)
        self._frame = frame

    def __setitem__(self, name: str, value: Any) -> None:
        self._frame.f_locals[name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))


def _holding(sites: Sites, is_wanted: Callable[[str, int], bool], holders: Iterable[Any] = ()) -> list[Variable]:
    """The user's variables and settings that hold a whole number, and are wanted by their name and value."""
    found: list[Variable] = []
    seen: set[int] = set()

    def visit(namespace: dict[Any, Any], depth: int) -> None:
        if id(namespace) in seen or depth > MAX_DEPTH or len(namespace) > MAX_ENTRIES:
            return
        seen.add(id(namespace))
        for name, item in list(namespace.items()):
            if type(item) is int and isinstance(name, str) and is_wanted(name, item):
                found.append((namespace, name))
            elif not str(name).startswith("__"):
                for inner in _settings(sites, item):
                    visit(inner, depth + 1)

    for namespace in _namespaces(sites):
        visit(namespace, 0)
    for holder in holders:
        for namespace in _settings(sites, holder):
            visit(namespace, MAX_DEPTH)
    return found


def _namespaces(sites: Sites) -> list[dict[str, Any]]:
    frames = list(sites.frames())
    modules = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    of_the_user = [
        names for names in modules if isinstance(file := names.get("__file__"), str) and sites.user_file(file)
    ]
    return [*map(_Locals, frames), *of_the_user, *(frame.f_globals for frame in frames)]


def _settings(sites: Sites, value: Any) -> Iterator[dict[Any, Any]]:
    """The dictionaries behind a value, if it is the kind that holds a user's settings."""
    kind = type(value)
    if issubclass(kind, dict):
        yield value
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if issubclass(kind, (argparse.Namespace, SimpleNamespace)) or (file and sites.user_file(file)):
        yield getattr(value, "__dict__", {})


def _assign(variables: list[Variable], value: int) -> list[str]:
    for namespace, name in variables:
        namespace[name] = value
    return list(dict.fromkeys(name for _, name in variables))
