"""A private copy-on-write view of the whole file system, on Linux. It lasts as long as this process's children."""

import ctypes
import os
import re
import shutil
import stat
import struct
import tempfile
from pathlib import Path

from samestep.launch import downloads

# From Linux's headers.
CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
AT_FDCWD, AT_RECURSIVE = -100, 0x8000
SYS_MOUNT_SETATTR = 442
MOUNT_ATTR_RDONLY = 1

KERNELS_OWN = {"/proc", "/sys", "/dev"}
READ_ONLY = {"/etc", "/boot", "/snap", "/lost+found"}
MAX_COPIED_BYTES = 1 << 20  # beside a mount point, a larger file is shown read-only instead of being copied
DOWNLOADS = "downloads"


def _call(function: str, *args: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*args) < 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def _mount(source: object, target: object, flags: int, kind: bytes | None = None, options: str = "") -> None:
    _call("mount", os.fsencode(str(source)), os.fsencode(str(target)), kind, ctypes.c_ulong(flags), options.encode())


def _freeze(path: object, flags: int) -> None:
    attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
    size = ctypes.c_size_t(len(attributes))
    _call("syscall", SYS_MOUNT_SETATTR, AT_FDCWD, os.fsencode(str(path)), flags, attributes, size)


def enter(scratch: Path, shared: Path) -> None:
    """Changes go to `scratch`. Only `shared`, which holds it, stays the real folder. Raises OSError if refused."""
    cwd = Path.cwd()
    options = _unshare_mounts()
    _mount("none", "/", MS_REC | MS_PRIVATE)
    view = _View(options, [cwd, Path.home(), Path(tempfile.gettempdir())], shared / DOWNLOADS)
    real_shared = os.open(shared, os.O_PATH)
    os.chdir(scratch)  # relative paths keep working once the folders above are covered
    tops = _top_folders()
    for index, top in enumerate(tops):
        view.cover(top, Path(f"top{index}"))
        Path(f"top{index}.real").symlink_to(top)
    for index, top in enumerate(tops):
        _mount(f"top{index}", top, MS_BIND | MS_REC)
    _mount(f"/proc/self/fd/{real_shared}", shared, MS_BIND)
    _freeze("/", 0)
    os.close(real_shared)
    os.chdir(cwd)
    if os.statvfs(cwd).f_flag & os.ST_RDONLY:
        raise OSError(f"no overlay can be mounted on {cwd}")


def _unshare_mounts() -> str:
    """Takes a user namespace too if it must. Returns the options that an overlay then needs."""
    uid, gid = os.getuid(), os.getgid()
    try:
        _call("unshare", CLONE_NEWNS)
    except OSError:
        _call("unshare", CLONE_NEWUSER | CLONE_NEWNS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
        return ",userxattr"
    return ""


def _top_folders() -> list[Path]:
    tops = [top for top in Path("/").iterdir() if top.is_dir() and not top.is_symlink() and str(top) not in KERNELS_OWN]
    if Path("/dev/shm").is_dir():
        tops.append(Path("/dev/shm"))
    return tops


def _mount_points() -> list[str]:
    """The kernel writes a space and the like as an octal escape."""
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    return [os.fsdecode(re.sub(rb"\\(\d{3})", lambda match: bytes([int(match[1], 8)]), point)) for point in points]


def keep_downloads(scratch: Path, shared: Path) -> None:
    """Once the run is over. The next view starts with them."""
    for link in scratch.glob("upper*.real"):
        downloads.keep(link.with_suffix(""), link.readlink(), shared / DOWNLOADS)


class _View:
    def __init__(self, options: str, written: list[Path], kept_downloads: Path) -> None:
        self._kept_downloads = kept_downloads
        self._options = options
        self._written = [path.resolve() for path in written]
        self._num_layers = 0
        self._mounts = _mount_points()

    def cover(self, real: Path, staged: Path) -> None:
        """Makes `staged` show `real`: writable where an overlay can be had, and read-only elsewhere."""
        staged.mkdir()
        try:
            if str(real) in READ_ONLY:
                self._bind_frozen(real, staged)
            elif any(point.startswith(f"{real}/") for point in self._mounts):
                self._rebuild(real, staged)
            else:
                self._overlay(real, staged)
        except OSError:
            self._bind_frozen(real, staged)

    def _bind_frozen(self, real: Path, staged: Path) -> None:
        _mount(real, staged, MS_BIND | MS_REC)
        _freeze(staged, AT_RECURSIVE)

    def _rebuild(self, real: Path, staged: Path) -> None:
        """An overlay does not reach through mount points, so a folder that has some is put together by hand."""
        for child in real.iterdir():
            target = staged / child.name
            info = child.lstat()
            if stat.S_ISLNK(info.st_mode):
                target.symlink_to(child.readlink())
            elif stat.S_ISDIR(info.st_mode):
                self.cover(child, target)
            elif stat.S_ISREG(info.st_mode) and info.st_size <= MAX_COPIED_BYTES and os.access(child, os.R_OK):
                shutil.copy2(child, target)
            else:
                target.touch()
                self._bind_frozen(child, target)

    def _overlay(self, real: Path, staged: Path) -> None:
        self._num_layers += 1
        upper, work = Path(f"upper{self._num_layers}"), Path(f"work{self._num_layers}")
        upper.mkdir()
        work.mkdir()
        upper.with_suffix(".real").symlink_to(real)
        downloads.restore(self._kept_downloads, real, upper)
        # A user namespace cannot copy up other people's folders, so those above the user's own are made here.
        for path in self._written:
            if path.is_relative_to(real) and path.is_dir():
                (upper / path.relative_to(real)).mkdir(parents=True, exist_ok=True)
        lower = os.open(real, os.O_PATH)  # a path with a comma or colon would break the option string
        try:
            layers = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work}"
            _mount("overlay", staged, 0, b"overlay", layers + self._options)
        finally:
            os.close(lower)
