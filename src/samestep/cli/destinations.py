"""Files that a command writes. One that holds anything but our own output is never replaced."""

import json
import os
from pathlib import Path

from samestep.errors import UsageError

HEAD_BYTES = 1024  # holds a page's title, or the first line of a watch log
MAX_REPORT_BYTES = 64 << 20  # a larger file is not read whole to see whether it is a report
WATCH_LOG_FIELDS = {"step", "rank", "grad_norm", "seconds"}
REPORT_FIELDS = {"schema", "verdict", "findings"}
STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


def destination(text: str) -> Path:
    """For an option's value, so that it is refused now and not after minutes of work."""
    path = Path(text)
    written_to = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(written_to, os.W_OK):
        raise UsageError(
            f"cannot write a report to {text!r}: it must be a file in a folder that exists and is writable"
        )
    require_ours(path)
    return path


def require_ours(path: Path) -> None:
    if _is_stream(path) or not path.is_file() or not path.stat().st_size or _is_ours(path):
        return
    raise UsageError(
        f"{str(path)!r} exists, and is not a report or log of samestep's, so it will not be overwritten. "
        "The option takes the name of a file to write"
    )


def _is_stream(path: Path) -> bool:
    """The shell may have pointed a descriptor at a regular file, which is then its to truncate."""
    return os.path.abspath(path).startswith(STREAMS) or (path.exists() and not path.is_file())


def _is_ours(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            head = file.read(HEAD_BYTES)
        if head.lstrip().startswith(b"<!doctype html>"):
            return b"<title>samestep: " in head
        if _has_fields(head.partition(b"\n")[0], WATCH_LOG_FIELDS):
            return True
        return path.stat().st_size <= MAX_REPORT_BYTES and _has_fields(path.read_bytes(), REPORT_FIELDS)
    except OSError:
        return False


def _has_fields(text: bytes, fields: set[str]) -> bool:
    try:
        value = json.loads(text)
    except ValueError:
        return False
    return isinstance(value, dict) and fields <= set(value)


def write_whole(path: Path, text: str) -> None:
    """A file appears complete or not at all. A stream such as /dev/stdout is added to."""
    require_ours(path)  # again, since a watched job may have made it meanwhile
    try:
        if _is_stream(path):
            with path.open("a", encoding="utf-8", errors="replace") as stream:
                stream.write(text)
        else:
            _replace(path.resolve(), text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8", errors="replace")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
