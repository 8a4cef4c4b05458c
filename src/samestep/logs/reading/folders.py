"""Finds the log in a run's folder."""

import os
import re
from fnmatch import fnmatch
from pathlib import Path

from samestep.errors import UsageError

# These end the search soon in a folder that holds a dataset.
MAX_DEPTH = 4
MAX_FILES = 20_000
MAX_LISTED = 4
EVENTS = "*tfevents*"
# The first kind that the folder has is its log.
KINDS = (
    ("trainer_state.json",),
    ("metrics.csv", "summary.csv"),
    ("log.txt", "samestep-watch.jsonl"),
    (EVENTS,),
    ("*.jsonl", "*.csv", "*.tsv"),
    ("*.log", "*.out", "*log*.txt"),
    ("*.txt", "*.json"),
)
SPLITS = ("train", "validation", "val", "eval", "test")  # folders that hold parts of one run's events


def find_log(folder: Path) -> list[tuple[Path, str]]:
    """The files that make up the log, oldest first, each with a prefix for its columns."""
    files = _files(folder)
    for patterns in KINDS:
        found = sorted((path for path in files if any(fnmatch(path.name, p) for p in patterns)), key=_naturally)
        if not found:
            continue
        if patterns == (EVENTS,):
            run = _only(folder, sorted({_run_of(path) for path in found}))
            apart = len({path.parent for path in found}) > 1
            return [(path, f"{path.parent.name}/" if apart and path.parent != run else "") for path in found]
        if len({_run_of(path) / path.name for path in found}) == 1:  # each checkpoint holds the history so far
            found = [min(reversed(found), key=lambda path: len(path.parts))]
        return [(_only(folder, found), "")]
    raise UsageError("it holds no log: no trainer_state.json, CSV, JSON lines, TensorBoard events or text log")


def _files(folder: Path) -> list[Path]:
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        deep = len(Path(parent).relative_to(folder).parts) >= MAX_DEPTH
        folders[:] = [name for name in folders if not deep and not name.startswith((".", "__"))]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
        if len(found) > MAX_FILES:
            raise UsageError(f"it holds more than {MAX_FILES} files. Name the log itself")
    return found


def _naturally(path: Path) -> list[str]:
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", str(path))]


def _run_of(path: Path) -> Path:
    part_of_a_run = path.parent.name in SPLITS or re.fullmatch(r"checkpoint-\d+", path.parent.name)
    return path.parent.parent if part_of_a_run else path.parent


def _only(folder: Path, found: list[Path]) -> Path:
    if len(found) > 1:
        names = ", ".join(os.path.relpath(path, folder) for path in found[:MAX_LISTED])
        if len(found) > MAX_LISTED:
            names += ", ..."
        raise UsageError(f"it holds {len(found)} logs ({names}). Name one of them")
    return found[0]
