"""Turns watching on: from a script by `watch()`, or in every process of `samestep watch` by being imported."""

import importlib
import os
import sys
from types import ModuleType

import wrapt

from samestep.probes.versions import too_old
from samestep.recording.plan import PLAN_VARIABLE
from samestep.watching.settings import DEFAULT_HANG_SECONDS, DEFAULT_LOG, DEFAULT_SNAPSHOT_GB, WATCH_VARIABLE, Settings

_armed: list[Settings] = []


def watch(
    *,
    on_fault: str = "warn",
    every: int | None = None,
    log: str | os.PathLike[str] = DEFAULT_LOG,
    tensorboard: str | os.PathLike[str] | None = None,
    hang_seconds: float = DEFAULT_HANG_SECONDS,
    snapshot_gb: float = DEFAULT_SNAPSHOT_GB,
) -> None:
    """Watches this process's training, as `samestep watch` does. Call it on every rank, before the first step."""
    board = None if tensorboard is None else os.path.abspath(tensorboard)
    _arm(Settings(on_fault, every, os.path.abspath(log), board, hang_seconds, snapshot_gb=snapshot_gb))


def _arm(settings: Settings) -> None:
    def install(framework: ModuleType) -> None:
        if reason := too_old(framework):
            print(f"samestep: not watching: {reason}", file=sys.stderr)
            return
        try:
            importlib.import_module(f"samestep.watching.{framework.__name__}.hooks").Hooks(settings).install()
        except Exception as error:  # the job matters more than we do
            print(f"samestep: not watching: {error!r}", file=sys.stderr)

    if not _armed and PLAN_VARIABLE not in os.environ:  # a check has probes of its own
        _armed.append(settings)
        for framework in ("torch", "tensorflow"):
            wrapt.register_post_import_hook(install, framework)


if WATCH_VARIABLE in os.environ:
    _arm(Settings.loads(os.environ[WATCH_VARIABLE]))
