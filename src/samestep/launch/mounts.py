"""Linux's calls for mounts and their namespaces."""

import ctypes
import os
import re
import struct
from pathlib import Path

# From Linux's headers.
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
AT_FDCWD, AT_RECURSIVE = -100, 0x8000
SYS_MOUNT_SETATTR = 442
MOUNT_ATTR_RDONLY = 1
ALL_USERS = ["0", "0", "4294967295"]


def _call(function: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def mount(source: object, target: object, flags: int = 0, kind: bytes | None = None, options: str = "") -> None:
    _call("mount", os.fsencode(str(source)), os.fsencode(str(target)), kind, ctypes.c_ulong(flags), options.encode())


def freeze(path: object, flags: int) -> None:
    attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    size = ctypes.c_size_t(len(attributes))
    _call("syscall", SYS_MOUNT_SETATTR, AT_FDCWD, os.fsencode(str(path)), flags, attributes, size)


def bind_frozen(real: Path, target: Path) -> None:
    mount(real, target, MS_BIND | MS_REC)
    freeze(target, AT_RECURSIVE)


def unshare() -> bool:
    """Makes this process's mounts its own. True if it is then in a user namespace, as in a rootless container."""
    uid, gid = os.getuid(), os.getgid()
    try:
        _call("unshare", CLONE_NEWNS)
    except OSError:
        _call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    mount("none", "/", MS_REC | MS_PRIVATE)
    return Path("/proc/self/uid_map").read_text().split() != ALL_USERS


def mount_points() -> list[Path]:
    """The kernel writes a space and the like as an octal escape."""
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    unescaped = (re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), point) for point in points)
    return [Path(os.fsdecode(point)) for point in unescaped]
