"""Importing this arms a process. It stays light: the probes load only after a framework does."""

import functools
import importlib
import io
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

from samestep.probes import patch
from samestep.probes.cluster.lookups import note_lookups
from samestep.probes.degrees import Degrees
from samestep.probes.hidden_gpus import hide_gpus
from samestep.probes.holding import Hold
from samestep.probes.protection.install import protect
from samestep.probes.versions import too_old
from samestep.recording.plan import PLAN_VARIABLE, Plan

if TYPE_CHECKING:
    from samestep.probes.session import Session


@functools.cache
def _session() -> "Session":
    """One for the process, since a script may import several frameworks."""
    from samestep.probes.session import Session
    from samestep.probes.unsupported import refusals

    session = Session(HOLD.plan)
    patch.apply([*session.watch_for_the_end(), *refusals(session)])
    return session


def _probe(framework: ModuleType) -> None:
    session = _session()
    # A PyTorch script may import TensorFlow only for TensorBoard, so its probes refuse once it trains.
    if framework.__name__ == "torch" and (reason := too_old(framework)):
        session.refuse(reason)
    importlib.import_module(f"samestep.probes.{framework.__name__}.install").install(session)
    with session.mute():
        HOLD.after_import(framework.__name__)
    session.follow(HOLD.plan)


if PLAN_VARIABLE in os.environ:
    HOLD = Hold(Plan.load(os.environ[PLAN_VARIABLE]))
    # This process may have begun as a Python without samestep, and have replaced itself.
    Path(HOLD.plan.folder, f"unobserved.{os.getpid()}").unlink(missing_ok=True)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the ranks share one log, so each writes whole lines
            stream.reconfigure(write_through=False, line_buffering=True)
    protect(HOLD.plan, lambda text: _session().note("altered", text))
    note_lookups(_session)
    if HOLD.plan.changes.degrees_dividing:
        DEGREES = Degrees(HOLD.plan.changes, _session)
        DEGREES.rewrite_command()
        DEGREES.rewrite_constants(HOLD.plan.root)
        patch.apply(DEGREES.patches())
    if HOLD.plan.device == "cpu":
        hide_gpus()
    wrapt.register_post_import_hook(_probe, "torch")
    wrapt.register_post_import_hook(_probe, "tensorflow")
    wrapt.register_post_import_hook(lambda _: _session(), "jax")
