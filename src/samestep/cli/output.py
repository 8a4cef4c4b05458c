"""Progress and reports, for every command that has them."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from samestep.cli.destinations import destination, write_whole
from samestep.findings import Report
from samestep.render.html import as_html
from samestep.render.json import as_json
from samestep.render.terminal import styled


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", type=destination, help="also write the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=destination, help="also write it as one offline page")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere, one line for each phase."""
    console = Console(stderr=True, highlight=False)
    if console.is_terminal:
        with console.status("starting") as status:
            yield lambda text: status.update(Text(text))
        return
    said: set[str] = set()

    def say(text: str) -> None:
        for piece in (piece.partition(": step")[0] for piece in text.split("; ")):
            if piece not in said:
                said.add(piece)
                console.print(Text(f"{piece} ..."), soft_wrap=True)

    yield say


def show(report: Report) -> None:
    Console(highlight=False).print(styled(report), soft_wrap=True)


def save(report: Report, json_path: Path | None, html_path: Path | None) -> None:
    for path, render in ((json_path, as_json), (html_path, as_html)):
        if path:
            write_whole(path, render(report))


def deliver(report: Report, json_path: Path | None, html_path: Path | None) -> int:
    try:
        save(report, json_path, html_path)
    finally:
        show(report)
    return report.exit_code
