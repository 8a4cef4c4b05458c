"""The folder in which `watch` leaves a step for `replay`. Each rank has a part of its own in it.

A part names a command and holds pickles, so it is signed with a key that only its owner can read.
"""

import hashlib
import hmac
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from samestep.errors import UsageError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STEP_FILE = "step.pt"  # the batch, the generators and the script's variables
STATE_FILE = "state.pt"  # the weights and the optimizer's state
NON_FINITE = "non-finite"
READ_BYTES = 1 << 20


@dataclass(frozen=True)
class Part:
    step: int
    rank: int
    world_size: int
    cause: str
    command: list[str]
    working_folder: str
    device: str
    framework: str
    losses: list[str]  # of each backward pass. They are text, since JSON has no NaN
    optimizer: int = 0  # its place among those that the script made
    first_step: int = 1  # in which that optimizer made its first update
    num_optimizers: int = 1
    loss_scaled: bool = False
    compiled: bool = False
    sharded: bool = False
    sources: dict[str, str] = field(default_factory=dict)  # the digests of the user's files
    files: dict[str, str] = field(default_factory=dict)  # and of its own
    signature: str = ""

    def folder_in(self, snapshot: Path) -> Path:
        return snapshot / f"rank-{self.rank}"


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(READ_BYTES):
            digest.update(block)
    return digest.hexdigest()


def write(snapshot: Path, part: Part, writers: Mapping[str, Callable[[Path], None]]) -> None:
    """The part is put together beside the snapshot, and so appears in it whole or not at all."""
    partial = Path(tempfile.mkdtemp(prefix=".samestep-partial-", dir=snapshot.parent))
    try:
        for name, writer in writers.items():
            (partial / name).touch(0o600)
            writer(partial / name)
        part = replace(part, files={name: file_digest(partial / name) for name in writers})
        with suppress(OSError, RuntimeError):  # with no home to keep a key in, `replay` asks first
            part = replace(part, signature=_signature(part, _made_key()))
        (partial / MANIFEST).touch(0o600)
        (partial / MANIFEST).write_text(json.dumps({"samestep_snapshot": FORMAT_VERSION, **asdict(part)}, indent=1))
        snapshot.mkdir(0o700, exist_ok=True)
        partial.rename(part.folder_in(snapshot))
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read(snapshot: Path) -> list[Part]:
    """By rank. It loads no pickle."""
    try:
        folders = [path for path in snapshot.iterdir() if path.name.startswith("rank-")]
    except OSError as error:
        raise UsageError(f"cannot read the snapshot {snapshot}: {error.strerror}") from None
    if not folders:
        raise UsageError(f"{snapshot} is no snapshot. Give the folder that `samestep watch` named")
    parts = sorted(map(_read_part, folders), key=lambda part: part.rank)
    if len({(part.step, part.world_size, part.cause) for part in parts}) > 1:
        raise UsageError(f"{snapshot} holds parts of several snapshots")
    if not any(STATE_FILE in part.files for part in parts):
        raise UsageError(f"{snapshot} is cut off: no rank's weights are in it")
    return parts


def _read_part(folder: Path) -> Part:
    try:
        fields = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        if (version := fields.pop("samestep_snapshot")) != FORMAT_VERSION:
            raise UsageError(f"{folder.parent} has snapshot format {version}, which needs a newer samestep")
        part = Part(**fields)
        if part.folder_in(folder.parent) != folder or STEP_FILE not in part.files or part.rank >= part.world_size:
            raise ValueError("it is another rank's")
    except OSError as error:
        raise UsageError(f"cannot read {folder / MANIFEST}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{folder / MANIFEST} is cut off, or is not a snapshot's") from None
    return part


def require_whole(snapshot: Path, part: Part) -> None:
    for name in filter(part.files.__contains__, (STEP_FILE, STATE_FILE)):
        path = part.folder_in(snapshot) / name
        if not (path.is_file() and os.access(path, os.R_OK)) or file_digest(path) != part.files[name]:
            raise UsageError(f"{path} is missing, cut off or changed. Copy the snapshot again")


def is_own(snapshot: Path, part: Part) -> bool:
    """To own the files proves nothing: so does whoever unpacks a stranger's archive."""
    try:
        is_signed = hmac.compare_digest(
            str(part.signature).encode(), _signature(part, _key_path().read_bytes()).encode()
        )
        return is_signed and all(path.stat().st_uid == os.getuid() for path in (snapshot, part.folder_in(snapshot)))
    except (OSError, RuntimeError):
        return False


def _signature(part: Part, key: bytes) -> str:
    return hmac.new(key, json.dumps(asdict(replace(part, signature="")), sort_keys=True).encode(), "sha256").hexdigest()


def _key_path() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "samestep", "snapshot-key")


def _made_key() -> bytes:
    """Ranks race to make it, and the first link wins."""
    path = _key_path()
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as new, suppress(FileExistsError):
            new.write(secrets.token_bytes(32))
            os.link(new.name, path)
    return path.read_bytes()
