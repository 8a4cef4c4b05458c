"""Rewrites numbers that a script hard-codes, so that one process can stand for several."""

import argparse
import ctypes
import re
import sys
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from samestep.analysis.user_code import UserCode
from samestep.probes.session import Session
from samestep.probes.sites import Sites

BATCH_SIZE = re.compile(r"(?!.*(batches|step|accum|norm|idx|index|eval|val|test))(.*batch.*|(.*_)?(bs|bsz|b))$", re.I)
WORLD_SIZE = re.compile(
    r".*(world.*|n(um)?_?(gpu|proc|process|replica|device|rank)e?s?(_per_node)?|gpus)$|size$|ws$", re.I
)
MAX_DEPTH = 3
NAMES = {"batch-size": BATCH_SIZE, "world-size": WORLD_SIZE}


def may_rewrite(session: Session, kind: str, name: object) -> bool:
    return isinstance(name, str) and bool(NAMES[kind].match(name)) and name not in session.changes.leave_alone


def rewrite(session: Session, kind: str, old: int, new: int, extra: Iterable[Any] = ()) -> list[str]:
    """Sets each of the user's variables and settings whose value is `old`, if its name suggests that it is a `kind`.

    Each is stated as a guess, so that a difference that follows is put to a control. A variable that the script
    is passing as its number of devices right now is no guess.
    """
    sites = session.sites
    certain = UserCode().names_passed(sites.here()) if kind == "world-size" else set()
    changed: list[str] = []
    seen: set[int] = set()

    def visit(namespace: dict[Any, Any], depth: int) -> None:
        if id(namespace) in seen or depth > MAX_DEPTH or len(namespace) > 1000:
            return
        seen.add(id(namespace))
        for name, value in list(namespace.items()):
            if type(value) is int and value == old and may_rewrite(session, kind, name):
                namespace[name] = new
                changed.append(name)
                if name not in certain:
                    session.guess(kind, name)
            elif not str(name).startswith("__"):
                for inner in _settings(sites, value):
                    visit(inner, depth + 1)

    frames = list(sites.frames())
    variables = [frame.f_locals for frame in frames]
    for frame, local in zip(frames, variables):
        visit(local, 0)
        if sys.version_info < (3, 13):  # before PEP 667, f_locals is a copy
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str) and sites.user_file(file):
            visit(vars(module), 0)
    for frame in frames:
        visit(frame.f_globals, 0)
    for value in extra:
        for namespace in _settings(sites, value):
            visit(namespace, MAX_DEPTH)
    return list(dict.fromkeys(changed))


def _settings(sites: Sites, value: Any) -> Iterator[dict[Any, Any]]:
    """The dictionaries behind a value, if it is the kind that holds a user's settings."""
    kind = type(value)
    if issubclass(kind, dict):
        yield value
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if issubclass(kind, (argparse.Namespace, SimpleNamespace)) or (file and sites.user_file(file)):
        yield getattr(value, "__dict__", {})
