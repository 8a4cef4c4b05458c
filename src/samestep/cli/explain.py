"""Describe a cause: its symptom, mechanism and fix, and when it is harmless."""

import argparse

from rich.console import Console
from rich.markdown import Markdown

from samestep import causes


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("cause", nargs="?", help="leave it out to list them all")


def run(arguments: argparse.Namespace) -> int:
    if arguments.cause is None:
        for cause in causes.catalogue().values():
            print(f"{cause.name:24}{cause.summary}")
        return 0
    page = causes.named(arguments.cause).page
    console = Console()
    if console.is_terminal:
        console.print(Markdown(page), width=min(console.width, 100))
    else:
        print(page, end="")
    return 0
