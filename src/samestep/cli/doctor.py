"""Test whether this machine computes and communicates correctly.

  samestep doctor --json good.json
  samestep doctor --against good.json
  torchrun --nnodes 2 --nproc-per-node 8 ... -m samestep doctor
  srun --nodes 2 --ntasks-per-node 8 samestep doctor

Exit codes: 0 no error found, 1 an error, 2 wrong usage, 3 inconclusive.
"""

import argparse
import os
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from samestep.cli import output
from samestep.doctor.examine import DEADLINE_SECONDS, examine, under_launcher
from samestep.doctor.report import compare_machines
from samestep.doctor.tasks import as_torchrun_would_tell
from samestep.errors import UsageError
from samestep.render.json import from_json

FRAMEWORKS = ("torch", "tensorflow")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--against", type=Path, metavar="FILE", help="show what differs from another machine's --json")
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEADLINE_SECONDS,
        metavar="SECONDS",
        help="a test that takes longer has hung (default: %(default)g)",
    )
    parser.add_argument(
        "--framework",
        choices=FRAMEWORKS,
        help="test through this one only (default: all installed; under a launcher, torch)",
    )
    output.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    os.environ.update(as_torchrun_would_tell())
    frameworks = _frameworks(arguments.framework)
    if not arguments.timeout > 0:
        raise UsageError(f"--timeout must be more than 0, not {arguments.timeout:g}")
    other = _machine_in(arguments.against) if arguments.against else None
    if under_launcher() and os.environ["RANK"] != "0":
        # Rank 0 reports for all, and torchrun would end it early if another rank failed first.
        report = examine(frameworks, arguments.timeout)
        if len(report.machines) < 2:  # its results never reached rank 0
            output.show(report)
        return 0
    with output.progress() as progress:
        report = examine(frameworks, arguments.timeout, progress)
    if other and report.machines:
        report = replace(report, differences=compare_machines(report.machines[0], other, arguments.against.name))
    return output.deliver(report, arguments.json, arguments.html)


def _frameworks(chosen: str | None) -> list[str]:
    wanted = [chosen] if chosen else list(FRAMEWORKS)
    if under_launcher():
        # TensorFlow's tests hold all of a machine's devices in one process, so they have no place under torchrun.
        if chosen == "tensorflow":
            raise UsageError("TensorFlow is tested on one machine at a time: start the doctor without a launcher")
        wanted = ["torch"]
    installed = [name for name in wanted if find_spec(name)]
    if not installed:
        raise UsageError(f"the doctor needs {' or '.join(wanted)}, which is not installed in this environment")
    return installed


def _machine_in(path: Path) -> dict[str, str]:
    try:
        report = from_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a report from `samestep doctor --json`: {error}") from None
    if report.command != "doctor" or not report.machines:
        raise UsageError(f"{path} is a report from `samestep {report.command}`, and describes no machine")
    return report.machines[0]
