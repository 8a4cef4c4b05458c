"""The options that several commands take."""

import argparse

from samestep.pipeline.options import DEFAULT_TIMEOUT, DEVICES


def add_device_and_timeout(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=DEVICES,
        default="auto",
        help="auto uses GPUs if there are any (for TensorFlow, enough), and emulates them if not",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help="limit for each run of the command (default: %(default)g)",
    )


def add_exceptions(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="CAUSE",
        help="accept this cause and look past it; may be repeated, or be a list with commas",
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


def users_command(arguments: argparse.Namespace) -> list[str]:
    words: list[str] = arguments.command
    return words[1:] if words[:1] == ["--"] else words
