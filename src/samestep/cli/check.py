"""Run a training command on N ranks and on one, and compare their steps.

  samestep check train.py --lr 3e-4
  samestep check torchrun --nproc-per-node 4 train.py
  samestep check -n 2 python train.py
  samestep check --single "python train.py --towers 1" python train.py --towers 2
  samestep check --resume "train.py --resume last.pt" train.py

Options come before your command. Exit codes: 0 same, 1 different, 2 wrong usage, 3 inconclusive.
"""

import argparse

from samestep import api
from samestep.cli import output
from samestep.findings import Report
from samestep.pipeline.options import DEFAULT_STEPS, DEFAULT_TIMEOUT, DEVICES


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", type=int, metavar="N", help="number of ranks (default: the launcher's count, or 2)")
    add(
        "--steps",
        type=int,
        default=DEFAULT_STEPS,
        metavar="K",
        help="steps to compare before skipping to the epoch's end (default: %(default)s)",
    )
    add("--from-step", type=int, default=1, metavar="K", help="run unobserved until this step")
    add("--single", metavar="COMMAND", help="the one-device command, for a script that counts its own devices")
    add("--resume", metavar="COMMAND", help="the command that resumes from the script's first save, to check a restart")
    add_exceptions(parser)
    add("--device", choices=DEVICES, default="auto", help="auto uses GPUs if there are any, and emulates them if not")
    add(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="limit for each run of the command (default: %(default)g)",
    )
    add("--keep", action="store_true", help="keep the recordings and their tensors, for `samestep judge`")
    output.add_report_options(parser)
    add("command", nargs=argparse.REMAINDER, help="your training command, or just the script and its arguments")


def add_exceptions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="CAUSE",
        help="accept this cause and look past it; may be repeated",
    )
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="PATTERN",
        help="leave out the tensors whose names match, as in 'ema.*'; may be repeated",
    )


def allowed(arguments: argparse.Namespace) -> list[str]:
    return [cause for entry in arguments.allow for cause in entry.split(",")]


def run(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    so_far: list[Report] = []
    try:
        with output.progress() as progress:
            report = api.check(
                command,
                n=arguments.n,
                steps=arguments.steps,
                from_step=arguments.from_step,
                single=arguments.single,
                resume=arguments.resume,
                allow=allowed(arguments),
                ignore=arguments.ignore,
                device=arguments.device,
                timeout=arguments.timeout,
                keep=arguments.keep,
                progress=progress,
                on_interrupt=so_far.append,
            )
    finally:
        for unfinished in so_far:  # shown and not saved, so that no program takes it for a whole check
            output.show(unfinished)
    return output.deliver(report, arguments.json, arguments.html)
