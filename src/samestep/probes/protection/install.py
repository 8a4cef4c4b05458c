"""What every Python process of a run gets, whether or not it loads a framework."""

from collections.abc import Callable
from pathlib import Path

from samestep.probes import patch
from samestep.probes.protection import group_files
from samestep.probes.protection.in_copy import CopyGuard
from samestep.probes.protection.renames import renames
from samestep.probes.protection.uploads import withhold_uploads
from samestep.probes.protection.writes import announce_writes
from samestep.recording import files
from samestep.recording.plan import Plan


def protect(plan: Plan, note: Callable[[str], None]) -> None:
    """`note` is told of each alteration that takes effect."""
    withhold_uploads(note)
    view = Path(plan.folder, "view")
    patch.apply(renames())
    if plan.writable:
        guard = CopyGuard(view, Path(plan.writable))
        announce_writes(guard.before_write)
        patch.apply(guard.patches())
    elif (view / files.HAS_GROUP_FOLDERS).exists():
        announce_writes(group_files.before_write)
