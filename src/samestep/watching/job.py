"""Runs the user's job as it is, with the hooks armed, and collects rank 0's report."""

import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from samestep.findings import Report
from samestep.launch.command import Command, search_path
from samestep.launch.environment import BOOT
from samestep.recording.cluster import LAUNCHERS
from samestep.render.json import from_json
from samestep.watching.commands import of_the_job
from samestep.watching.settings import OF_OTHER_RANKS, WATCH_VARIABLE, Settings

NOTHING = (
    "no optimizer step was seen here. With several machines, the report is on rank 0's. "
    "In TensorFlow, only fit and strategy.run are watched"
)
OF_A_TASK = ("SLURM_STEP_ID", "OMPI_COMM_WORLD_RANK")
PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT)


def run_job(command: Command, settings: Settings) -> tuple[int, Report | None]:
    """The job's exit code, as a shell would give it, and the report, unless another of a scheduler's tasks has it."""
    with _folder_for_report(command) as folder:
        report = Path(folder, "report.json")
        environment = {
            **os.environ,
            WATCH_VARIABLE: replace(
                settings, report=str(report), command=of_the_job(command), working_folder=os.getcwd()
            ).dumps(),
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
        if report.exists():
            found = from_json(report.read_text())
        elif any(name in os.environ for name in OF_A_TASK) and Path(f"{report}{OF_OTHER_RANKS}").exists():
            return _as_in_a_shell(status), None
        else:
            found = Report("inconclusive", "watch", reason=NOTHING)
    return _as_in_a_shell(status), replace(found, invocation=str(command))


def _folder_for_report(command: Command) -> tempfile.TemporaryDirectory[str]:
    """A scheduler may start rank 0 on another machine, which has the working folder too, but a /tmp of its own."""
    if command.program in LAUNCHERS or ("SLURM_JOB_ID" in os.environ and not command.is_python):
        with suppress(OSError):
            return tempfile.TemporaryDirectory(prefix=".samestep-", dir=os.getcwd(), ignore_cleanup_errors=True)
    return tempfile.TemporaryDirectory(prefix="samestep-", ignore_cleanup_errors=True)


def _as_in_a_shell(status: int) -> int:
    return 128 - status if status < 0 else status


def _in_foreground() -> bool:
    return os.isatty(0) and os.tcgetpgrp(0) == os.getpgrp()
