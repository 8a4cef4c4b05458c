"""The `samestep` command. Only this file turns errors into exit codes."""

import argparse
import signal
import sys
import traceback
from typing import NoReturn

from samestep import __version__
from samestep.cli import check, compare, demo, doctor, explain, judge, replay, watch
from samestep.errors import UsageError
from samestep.findings import EXIT_CODES

COMMANDS = (check, judge, watch, replay, doctor, compare, explain, demo)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def build_parser() -> Parser:
    parser = Parser(
        prog="samestep",
        description="Proves that N devices take the same training step as one, or shows the line where they stop.",
    )
    parser.add_argument("--version", action="version", version=f"samestep {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in COMMANDS:
        name, summary = module.__name__.rpartition(".")[2], (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    return parser


def _terminate(number: int, frame: object) -> NoReturn:
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, signal.SIG_IGN)  # a second one must not cut the clean-up short
    raise SystemExit(128 + number)


def main(argv: list[str] | None = None) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, _terminate)
    try:
        arguments = build_parser().parse_args(argv)
        return arguments.run(arguments)
    except UsageError as error:
        print(f"samestep: {error}", file=sys.stderr)
        return 2
    except Exception:
        # Python's own exit code, 1, would read as `different`.
        traceback.print_exc()
        print("inconclusive: samestep itself failed. Please report the traceback above", file=sys.stderr)
        return EXIT_CODES["inconclusive"]
