"""Notes which of a scheduler's variables the script's own code looks for and does not find."""

import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samestep.probes.session import Session

PREFIXES = ("SLURM_", "SLURMD_", "OMPI_COMM_WORLD_")
PASSING_ON = ("os", "_collections_abc", "collections.abc")  # getenv, get and `in` all end in __getitem__


def note_lookups(session: Callable[[], "Session"]) -> None:
    kind = type(os.environ)
    real = kind.__getitem__

    def look_up(variables: "os._Environ[str]", name: str) -> str:
        try:
            return real(variables, name)
        except KeyError:
            if isinstance(name, str) and name.startswith(PREFIXES) and session().sites.user_file(_asking_file()):
                session().note("lookup", name)
            raise

    kind.__getitem__ = look_up  # type: ignore[method-assign]


def _asking_file() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__") in PASSING_ON:
        frame = frame.f_back
    return frame.f_code.co_filename
