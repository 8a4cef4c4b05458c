"""Notices a script that is saved while a check runs. Its runs would then be of two programs."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress


def edited_since(began_ns: int, files: Iterable[str]) -> list[str]:
    """The script's own writes never reach them."""
    found = []
    for file in files:
        with suppress(OSError):  # a file that the script wrote for itself is gone
            if began_ns < os.stat(file).st_mtime_ns <= time.time_ns():  # a file server's clock may be far ahead
                found.append(file)
    return found
