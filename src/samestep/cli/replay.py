"""Run the failing step that `watch` kept, and find its op, its line and its samples.

  samestep replay samestep-snapshot-261230041500-123-step-1207

Exit codes: 0 the fault does not repeat, 1 it does, 2 wrong usage or a damaged folder, 3 inconclusive.
"""

import argparse

from samestep.cli import options, output
from samestep.replaying.run import replay


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", help="the folder that the report of `watch` names")
    add("--command", metavar="COMMAND", help="run this in place of the recorded command, as where paths differ")
    add("--trust", action="store_true", help="run a snapshot that you did not write on this machine")
    options.add_device_and_timeout(parser)
    output.add_report_options(parser)


def run(arguments: argparse.Namespace) -> int:
    with output.progress() as progress:
        report = replay(
            arguments.folder,
            command=arguments.command,
            trust=arguments.trust,
            device=arguments.device,
            timeout=arguments.timeout,
            progress=progress,
        )
    return output.deliver(report, arguments.json, arguments.html)
