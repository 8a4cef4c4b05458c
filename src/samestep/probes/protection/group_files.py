"""An overlay in a user namespace cannot copy a file of another owner or group, so that is done for it."""

import os
import shutil
from pathlib import Path

from samestep.probes.protection.writes import OF_THE_FOLDER, Change


def before_write(path: Path, change: Change) -> None:
    if change in OF_THE_FOLDER or not os.path.isfile(path) or not os.access(path, os.W_OK):
        return
    real = path.resolve()
    info = real.stat()
    if (info.st_uid, info.st_gid) == (os.getuid(), os.getgid()) or real.parts[1] in ("dev", "proc", "sys"):
        return
    own = real.with_name(f".samestep-{os.getpid()}")
    own.touch()
    if change != "replace":
        shutil.copyfile(real, own)
    shutil.copymode(real, own)
    own.replace(real)
