"""Notices a script that is saved while a check runs. Its runs would then be of two programs."""

import os
import time
from contextlib import suppress

from samestep.recording.events import Site
from samestep.recording.reader import Recording


def edited_since(began_ns: int, ranks: Recording) -> list[str]:
    """The user's files that ran and were written since. The script's own writes never reach them."""
    sites = (getattr(event, "site", None) for process in ranks.processes for event in process.events)
    found = []
    for file in sorted({site.file for site in sites if isinstance(site, Site)}):
        with suppress(OSError):  # a file that the script wrote for itself is gone
            if began_ns < os.stat(file).st_mtime_ns <= time.time_ns():  # a file server's clock may be far ahead
                found.append(file)
    return found
