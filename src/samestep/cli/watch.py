"""Run the real job unaltered, and report replicas that drift, NaNs, corrupt reductions and hangs.

  samestep watch torchrun --nproc-per-node 8 train.py

Options come before your command. The exit code is the job's own.
"""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from samestep.cli import output
from samestep.cli.destinations import destination, require_ours
from samestep.cli.options import users_command
from samestep.errors import UsageError
from samestep.launch.command import parse
from samestep.render.terminal import headline
from samestep.rules.registry import rules
from samestep.watching.job import run_job
from samestep.watching.journal import replay_command
from samestep.watching.settings import DEFAULT_HANG_SECONDS, DEFAULT_LOG, DEFAULT_SNAPSHOT_GB, ON_FAULT, Settings


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--on-fault", choices=ON_FAULT, default="warn", help="go on after an error, or end the job (default: warn)")
    add(
        "--every",
        type=int,
        metavar="K",
        help="after the first 20 steps, check one in K (default: as many as 1%% of the time allows)",
    )
    add(
        "--log",
        type=destination,
        default=DEFAULT_LOG,
        metavar="FILE",
        help="per-rank figures, as JSON lines (default: %(default)s)",
    )
    add("--tensorboard", metavar="FOLDER", help="also write the figures for TensorBoard")
    add(
        "--hang-seconds",
        type=float,
        default=DEFAULT_HANG_SECONDS,
        metavar="S",
        help="how long ranks may wait before it is an error (default: %(default)g)",
    )
    add(
        "--snapshot-gb",
        type=float,
        default=DEFAULT_SNAPSHOT_GB,
        metavar="GB",
        help="the most that each rank writes of a failing step, for `samestep replay` (default: %(default)g)",
    )
    add("--no-snapshot", dest="snapshot_gb", action="store_const", const=0.0, help="keep no step")
    output.add_report_options(parser)
    add("command", nargs=argparse.REMAINDER, help="your training command")


def run(arguments: argparse.Namespace) -> int:
    if arguments.tensorboard and not find_spec("tensorboard"):
        raise UsageError("--tensorboard needs the tensorboard package")
    # The log is rotated, and each finding's last steps are saved beside it.
    for path in (Path(f"{arguments.log}.1"), *(arguments.log.with_suffix(f".{cause}.jsonl") for cause in rules())):
        require_ours(path)
    board = arguments.tensorboard and os.path.abspath(arguments.tensorboard)
    settings = Settings(
        arguments.on_fault,
        arguments.every,
        os.path.abspath(arguments.log),
        board,
        arguments.hang_seconds,
        snapshot_gb=arguments.snapshot_gb,
    )
    status, report = run_job(parse(users_command(arguments)), settings)
    if report is None:
        return status
    print(f"samestep: {report.verdict}: {headline(report)}", file=sys.stderr)
    if report.folder:
        print(f"samestep: next, run `{replay_command(report.folder)}`", file=sys.stderr)
    try:
        output.save(report, arguments.json, arguments.html)
    except UsageError as error:  # the job's exit code matters more
        print(f"samestep: {error}", file=sys.stderr)
    return status
