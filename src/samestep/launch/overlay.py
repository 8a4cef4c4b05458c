"""A private copy-on-write view of the whole file system, on Linux. It lasts as long as this process's children."""

import os
import shutil
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from samestep.launch import downloads, mounts
from samestep.launch.mounts import MS_BIND, MS_REC, mount
from samestep.recording.files import SHARED_MEMORY

KERNELS_OWN = {"/proc", "/sys", "/dev"}
READ_ONLY = {"/etc", "/boot", "/snap", "/lost+found"}
MAX_COPIED_BYTES = 1 << 20  # beside a mount point, a larger file is shown read-only instead of being copied
DOWNLOADS = "downloads"
IN_MEMORY = Path("memory")  # in the scratch folder, for what is written to shared memory


def options(as_user: bool, sets_files_aside: bool) -> str:
    """A redirect renames a folder at no cost, but its files are then not among those that the run has written."""
    if as_user:
        return ",userxattr"  # which rules out redirects
    return "" if sets_files_aside else ",redirect_dir=on"


def enter(scratch: Path, shared: Path, mount_options: str, group_folders: Sequence[Path]) -> None:
    """Changes go to `scratch`. Only `shared`, which holds it, stays the real folder. Raises OSError if refused."""
    cwd = Path.cwd()
    view = _View(mount_options, [cwd, Path.home(), Path(tempfile.gettempdir()), *group_folders], shared / DOWNLOADS)
    real_shared = os.open(shared, os.O_PATH)
    sockets = _open_sockets()
    os.chdir(scratch)  # relative paths keep working once the folders above are covered
    IN_MEMORY.mkdir()
    mount("tmpfs", IN_MEMORY, kind=b"tmpfs")
    tops = _top_folders()
    for index, top in enumerate(tops):
        view.cover(top, Path(f"top{index}"))
        Path(f"top{index}.real").symlink_to(top)
    for index, top in enumerate(tops):
        mount(f"top{index}", top, MS_BIND | MS_REC)
    _uncover(shared, real_shared)
    mount(IN_MEMORY, scratch / IN_MEMORY, MS_BIND)
    for path, descriptor in sockets.items():
        with suppress(OSError):  # its server has just ended
            _uncover(path, descriptor)
    mounts.freeze("/", 0)
    os.chdir(cwd)
    if os.statvfs(cwd).f_flag & os.ST_RDONLY:
        raise OSError(f"no overlay can be mounted on {cwd}")


def _uncover(path: Path, real: int) -> None:
    mount(f"/proc/self/fd/{real}", path, MS_BIND)
    os.close(real)


def _open_sockets() -> dict[Path, int]:
    """Those that a server is bound to. Seen through an overlay, a socket refuses connections."""
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines()[1:])
    found = {}
    for path in {Path(os.fsdecode(row[7])) for row in rows if row[7:] and row[7].startswith(b"/")}:
        with suppress(OSError):
            if path.is_socket():
                found[path] = os.open(path, os.O_PATH)
    return found


def _top_folders() -> list[Path]:
    tops = [top for top in Path("/").iterdir() if top.is_dir() and not top.is_symlink() and str(top) not in KERNELS_OWN]
    if SHARED_MEMORY.is_dir():
        tops.append(SHARED_MEMORY)
    return tops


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
        self._mounts = mounts.mount_points()

    def cover(self, real: Path, staged: Path) -> None:
        """Makes `staged` show `real`: writable where an overlay can be had, and read-only elsewhere."""
        staged.mkdir()
        try:
            if str(real) in READ_ONLY or self._holds_a_driver(real):
                mounts.bind_frozen(real, staged)
            elif any(real in point.parents for point in self._mounts):
                self._rebuild(real, staged)
            else:
                self._overlay(real, staged)
        except OSError:
            mounts.bind_frozen(real, staged)

    def _holds_a_driver(self, real: Path) -> bool:
        """NVIDIA's runtime mounts single files among the system's, which are too many to copy for every run."""
        if not real.is_relative_to("/usr") or any(path.is_relative_to(real) for path in self._written):
            return False
        return any(point.parent == real and os.path.isfile(point) for point in self._mounts)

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
                mounts.bind_frozen(child, target)

    def _overlay(self, real: Path, staged: Path) -> None:
        self._num_layers += 1
        listed = Path(f"upper{self._num_layers}")
        listed.with_suffix(".real").symlink_to(real)
        # NCCL pins its pages in shared memory, and pages of a file on disk cannot be pinned.
        upper = IN_MEMORY / listed if real.is_relative_to(SHARED_MEMORY) else listed
        work = upper.with_name(f"work{self._num_layers}")
        upper.mkdir()
        work.mkdir()
        if upper != listed:
            listed.symlink_to(upper)
        downloads.restore(self._kept_downloads, real, upper)
        # A user namespace cannot copy up other people's folders, so those above the user's own are made here.
        for path in self._written:
            if path.is_relative_to(real) and path.is_dir():
                (upper / path.relative_to(real)).mkdir(parents=True, exist_ok=True)
        lower = os.open(real, os.O_PATH)  # a path with a comma or colon would break the option string
        try:
            layers = f"lowerdir=/proc/self/fd/{lower},upperdir={upper},workdir={work}"
            mount("overlay", staged, 0, b"overlay", layers + self._options)
        finally:
            os.close(lower)
