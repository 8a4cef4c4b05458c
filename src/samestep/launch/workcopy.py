"""The fallback where no overlay can be mounted: run in a copy of the working folder, and refuse other writes."""

import ctypes
import os
import shutil
import struct
import sys
from collections import deque
from pathlib import Path

# The folder may hold a dataset, and it is copied for every run.
MAX_FILE_BYTES = 16 << 20
MAX_TOTAL_BYTES = 512 << 20
MAX_ENTRIES = 20_000
# From Linux's headers.
SYS_CREATE_RULESET, SYS_ADD_RULE, SYS_RESTRICT_SELF = 444, 445, 446
PR_SET_NO_NEW_PRIVS = 38
LANDLOCK_CREATE_RULESET_VERSION = 1
LANDLOCK_RULE_PATH_BENEATH = 1
# Landlock's write rights, by the version of its interface that brought them.
WRITE_RIGHTS = {1: 0x1FF2, 2: 1 << 13, 3: 1 << 14}


def copy_folder(real: Path, copy: Path, leave_out: Path) -> None:
    """Small files are copied, nearest first. The rest are linked, and copied only if the script writes to them."""
    pending = deque([(real, copy)])
    num_entries = num_bytes = 0
    while pending:
        source, target = pending.popleft()
        if target != copy and (num_entries > MAX_ENTRIES or not _is_worth_entering(source)):
            target.symlink_to(source)
            continue
        target.mkdir(parents=True)
        for child in source.iterdir():
            if child == leave_out:
                continue
            num_entries += 1
            room = min(MAX_FILE_BYTES, MAX_TOTAL_BYTES - num_bytes)
            if child.is_dir() and not child.is_symlink():
                pending.append((child, target / child.name))
            elif _is_readable_file(child) and (size := child.stat().st_size) <= room:
                num_bytes += size
                shutil.copy2(child, target / child.name)
            else:
                (target / child.name).symlink_to(child)


def _is_worth_entering(folder: Path) -> bool:
    """A repository's history and a virtual environment are large, and a script does not write to them."""
    if folder.name == ".git" or not os.access(folder, os.R_OK | os.X_OK):
        return False
    return not (folder / "pyvenv.cfg").exists()


def _is_readable_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and os.access(path, os.R_OK)


def link_neighbours(real: Path, copy: Path) -> None:
    """Lets paths such as ../data be read from the copy."""
    for real_parent, copy_parent in zip(real.parents, copy.parents):
        if not os.access(real_parent, os.R_OK):
            continue
        for child in real_parent.iterdir():
            if not os.path.lexists(copy_parent / child.name):
                (copy_parent / child.name).symlink_to(child)


def landlock_version() -> int:
    """0 where there is none."""
    if sys.platform != "linux":
        return 0
    return max(0, ctypes.CDLL(None).syscall(SYS_CREATE_RULESET, None, 0, LANDLOCK_CREATE_RULESET_VERSION))


def refuse_writes_outside(folder: Path) -> None:
    """Binds this process and its children, native code included, where the kernel has Landlock."""
    if not (version := landlock_version()):
        return
    libc = ctypes.CDLL(None, use_errno=True)
    rights = sum(bits for since, bits in WRITE_RIGHTS.items() if since <= version)
    handled = struct.pack("Q", rights)
    ruleset = libc.syscall(SYS_CREATE_RULESET, handled, len(handled), 0)
    for allowed in (folder, "/dev", "/proc"):
        rule = struct.pack("=Qi", rights, os.open(allowed, os.O_PATH))
        libc.syscall(SYS_ADD_RULE, ruleset, LANDLOCK_RULE_PATH_BENEATH, rule, 0)
    if libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) or libc.syscall(SYS_RESTRICT_SELF, ruleset, 0):
        raise OSError(ctypes.get_errno(), "Landlock refused the ruleset")
