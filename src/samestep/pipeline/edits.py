"""Notices a script that is saved while a check runs. Its runs would then be of two programs."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from samestep.recording.events import Site
from samestep.recording.reader import Recording


def user_files(recording: Recording) -> set[str]:
    """Those that ran."""
    sites = (getattr(event, "site", None) for process in recording.processes for event in process.events)
    return {site.file for site in sites if isinstance(site, Site) and site.file}


def edited_since(began_ns: int, files: Iterable[str]) -> list[str]:
    """The script's own writes never reach them."""
    found = []
    for file in files:
        with suppress(OSError):  # a file that the script wrote for itself is gone
            if began_ns < os.stat(file).st_mtime_ns <= time.time_ns():  # a file server's clock may be far ahead
                found.append(file)
    return found
