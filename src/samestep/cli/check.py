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
from samestep.cli import options, output
from samestep.findings import Report
from samestep.pipeline.options import DEFAULT_STEPS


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
    add(
        "--single",
        metavar="COMMAND",
        help="the one-device command, if the script counts its own devices, towers or degrees",
    )
    add("--resume", metavar="COMMAND", help="the command that resumes from the script's first save, to check a restart")
    options.add_exceptions(parser)
    options.add_device_and_timeout(parser)
    add("--keep", action="store_true", help="keep the recordings and their tensors, for `samestep judge`")
    output.add_report_options(parser)
    add("command", nargs=argparse.REMAINDER, help="your training command, or just the script and its arguments")


def run(arguments: argparse.Namespace) -> int:
    so_far: list[Report] = []
    try:
        with output.progress() as progress:
            report = api.check(
                options.users_command(arguments),
                n=arguments.n,
                steps=arguments.steps,
                from_step=arguments.from_step,
                single=arguments.single,
                resume=arguments.resume,
                allow=options.allowed(arguments),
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
