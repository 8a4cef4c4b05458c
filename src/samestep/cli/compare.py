"""Find where a bad run's log leaves a good run's, or look for trouble inside one log.

  samestep compare one-gpu/log.txt four-gpu/log.txt
  samestep compare seed-1/ seed-2/ suspect/
  samestep compare suspect/metrics.csv
  tail train.log | samestep compare -

Exit codes: 0 no error found, 1 an error, 2 wrong usage or an unreadable log, 3 inconclusive.
"""

import argparse
import os

from samestep.cli import output
from samestep.errors import UsageError
from samestep.logs.compare import compare
from samestep.logs.names import AXES


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logs",
        nargs="+",
        metavar="LOG",
        help="files or runs' folders: the good ones, then the bad one; - is standard input",
    )
    parser.add_argument(
        "--by", choices=AXES, help="what to align the logs by (default: the best that all of them count)"
    )
    parser.add_argument(
        "--samples-per-step",
        type=sizes,
        default=(),
        metavar="N,N",
        help="each run's global batch, in the order of the logs, to align them by samples",
    )
    output.add_report_options(parser)


def sizes(text: str) -> list[float]:
    return [float(size) for size in text.split(",")]


def run(arguments: argparse.Namespace) -> int:
    for path in filter(None, (arguments.json, arguments.html)):
        if path.exists() and any(os.path.exists(log) and path.samefile(log) for log in arguments.logs):
            raise UsageError(f"the report would overwrite the log {path}")
    report = compare(*arguments.logs, by=arguments.by, samples_per_step=arguments.samples_per_step)
    return output.deliver(report, arguments.json, arguments.html)
