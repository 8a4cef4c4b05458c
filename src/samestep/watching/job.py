"""Runs the user's job as it is, with the hooks armed, and collects rank 0's report."""

import os
import signal
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

from samestep.findings import Report
from samestep.launch.command import Command, search_path
from samestep.launch.environment import BOOT
from samestep.render.json import from_json
from samestep.watching.settings import WATCH_VARIABLE, Settings

NOTHING = (
    "no optimizer step was seen here. With several machines, the report is on rank 0's. "
    "In TensorFlow, only fit and strategy.run are watched"
)
PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


def run_job(command: Command, settings: Settings) -> tuple[int, Report]:
    """The job's exit code, as a shell would give it, and the report."""
    with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
        report = Path(folder, "report.json")
        environment = {
            **os.environ,
            WATCH_VARIABLE: replace(settings, report=str(report)).dumps(),
            "PATH": search_path(),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), os.environ.get("PYTHONPATH")])),
        }
        job = subprocess.Popen(command.argv(), env=environment, close_fds=False)

        def pass_on(number: int, frame: object) -> None:
            if number != signal.SIGINT or not _in_foreground():  # a terminal sends Ctrl-C to the job itself
                job.send_signal(number)

        for number in PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, pass_on)
        status = job.wait()
        found = from_json(report.read_text()) if report.exists() else Report("inconclusive", "watch", reason=NOTHING)
    return 128 - status if status < 0 else status, replace(found, invocation=str(command))


def _in_foreground() -> bool:
    return os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()
