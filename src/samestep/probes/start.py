"""Importing this arms a process. It stays light: the probes load only after a framework does."""

import functools
import importlib
import io
import os
import sys
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

from samestep.recording.plan import PLAN_VARIABLE, Plan

if TYPE_CHECKING:
    from samestep.probes.session import Session

LAUNCHERS = ("torchrun", "accelerate")  # they need no more of the plan to start their workers, which wait instead
# What a framework imports by itself once a script trains. It takes as long as the framework's own import.
IMPORTED_LATER = {"torch": ["torch._dynamo"], "tensorflow": []}


@functools.cache
def _session() -> "Session":
    """One for the process, since a script may import several frameworks."""
    from samestep.probes import patch
    from samestep.probes.session import Session
    from samestep.probes.unsupported import refusals

    session = Session(PLAN)
    patch.apply([*session.watch_for_the_end(), *refusals(session)])
    return session


def _probe(framework: ModuleType) -> None:
    session = _session()
    importlib.import_module(f"samestep.probes.{framework.__name__}.install").install(session)
    if session.plan.held and os.path.basename(sys.argv[0]) not in LAUNCHERS:
        with session.mute():
            for module in IMPORTED_LATER[framework.__name__]:
                importlib.import_module(module)
        session.wait_for_release()


if PLAN_VARIABLE in os.environ:
    PLAN = Plan.load(os.environ[PLAN_VARIABLE])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the ranks share one log, so each writes whole lines
            stream.reconfigure(write_through=False, line_buffering=True)
    if PLAN.writable:
        from samestep.probes.write_guard import refuse_writes_outside

        refuse_writes_outside(PLAN.writable)
    wrapt.register_post_import_hook(_probe, "torch")
    wrapt.register_post_import_hook(_probe, "tensorflow")
    wrapt.register_post_import_hook(lambda _: _session(), "jax")
