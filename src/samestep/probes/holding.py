"""Holds a process that was started before its turn, until the parent gives it the rest of its plan.

Another run is at work meanwhile. So it may import its framework, but it waits before anything that could meet that run.
"""

import importlib
import os
import sys
import time
from pathlib import Path

from samestep.recording.plan import RELEASE_FILE, Plan

POLL_SECONDS = 0.01
LAUNCHERS = ("torchrun", "accelerate")  # they need no more of the plan to start their workers, which wait instead
RUN_PATH = {"--run-path", "--run_path"}
# Audit events. Its files are its own, but ports and processes are not.
OUTWARD = {"socket.bind", "socket.connect", "subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.kill"}
FRAMEWORKS = ("torch", "tensorflow")


class Hold:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._imported: set[str] = set()
        if plan.held:
            sys.addaudithook(self._audit)

    def after_import(self, framework: str) -> None:
        if self._is_held():
            for module in importlib.import_module(f"samestep.probes.{framework}.install").IMPORTED_LATER:
                importlib.import_module(module)
            self._wait()
        self._imported.add(framework)

    def _audit(self, event: str, arguments: object) -> None:
        if event in OUTWARD and self._is_held() and not self._is_importing_a_framework():
            self._wait()

    def _is_held(self) -> bool:
        # With --run-path the launcher opens a port, and its workers pass for the launcher itself.
        only_launches = os.path.basename(sys.argv[0]) in LAUNCHERS and RUN_PATH.isdisjoint(sys.argv)
        return self.plan.held and not only_launches

    def _is_importing_a_framework(self) -> bool:
        return any(name in sys.modules and name not in self._imported for name in FRAMEWORKS)

    def _wait(self) -> None:
        """The parent ends the process if it is not needed after all."""
        path = Path(self.plan.folder, RELEASE_FILE)
        while not path.exists():
            time.sleep(POLL_SECONDS)
        self.plan = Plan.load(path)
