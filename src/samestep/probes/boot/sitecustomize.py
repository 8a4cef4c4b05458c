"""Arms the probes in every Python process of a run, then hands over to the sitecustomize that this one hides.

It also runs in interpreters that lack samestep, so it imports nothing of ours for certain.
"""

import importlib
import os
import sys
import time
from contextlib import suppress
from importlib.machinery import PathFinder


class _Unobserved:
    """Tells the parent of a Python that lacks samestep. That is harmless in a launcher, but not where it trains."""

    def __init__(self, error: ImportError) -> None:
        self._error = error
        self._leave_mark("unobserved")

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        only_asks = sys._getframe(2).f_globals.get("__name__") == "importlib.util"
        if name in ("torch", "tensorflow") and not only_asks and PathFinder.find_spec(name):
            folder = self._leave_mark("unobserved-training")
            while os.path.exists(folder):  # until the parent ends us
                time.sleep(1)
            os._exit(1)

    def _leave_mark(self, kind: str) -> str:
        folder = os.path.dirname(os.environ["SAMESTEP_PLAN"])
        with suppress(FileExistsError):
            os.symlink(f"{sys.executable}\n{self._error}", os.path.join(folder, f"{kind}.{os.getpid()}"))
        return folder


def _arm() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    under_check = "SAMESTEP_PLAN" in os.environ
    try:
        importlib.import_module("samestep.probes.start" if under_check else "samestep.watching.start")
    except ModuleNotFoundError as error:
        print(f"samestep cannot observe {sys.executable}: {error}", file=sys.stderr)
        if under_check:
            sys.meta_path.insert(0, _Unobserved(error))
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


_arm()
