"""Judge a check again from the folder that --keep left, without running anything.

  samestep judge /tmp/samestep-k3x9 --allow batch-statistics --html report.html

The check's own --allow and --ignore stay in force. Exit codes are those of check.
"""

import argparse

from samestep import api
from samestep.cli import options, output


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", help="the folder that the check's report names")
    options.add_exceptions(parser)
    output.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    report = api.judge(arguments.folder, allow=options.allowed(arguments), ignore=arguments.ignore)
    return output.deliver(report, arguments.json, arguments.html)
