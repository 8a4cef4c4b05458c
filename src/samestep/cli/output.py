"""Progress and reports, for every command that has them."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.text import Text

from samestep.cli.destinations import destination, write_whole
from samestep.findings import Report
from samestep.render.html import as_html
from samestep.render.json import as_json
from samestep.render.terminal import harmless, styled

LINE_SECONDS = 10  # off a terminal, one phase gets a new line at most this often


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", metavar="FILE", type=destination, help="also write the report as JSON")
    parser.add_argument("--html", metavar="FILE", type=destination, help="also write it as one offline page")


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on a terminal; elsewhere, a line for each phase and now and then. A traceback is printed whole."""
    console = Console(stderr=True, highlight=False)
    said: set[str] = set()
    last_line = time.monotonic()

    def say(text: str) -> None:
        nonlocal last_line
        state, *remarks = text.split("; ")
        phase = state.partition(": ")[0]
        lines = [remark for remark in remarks if remark not in said]
        if state == phase or phase not in said or time.monotonic() - last_line > LINE_SECONDS:
            lines.insert(0, state)
            last_line = time.monotonic()
        said.update([phase, *remarks])
        for line in lines:
            console.print(Text(f"{line} ..."), soft_wrap=True)

    def with_tracebacks(update: Callable[[str], None]) -> Callable[[str], None]:
        def tell(text: str) -> None:
            if "\n" in text:
                console.print(harmless(text.rstrip()), soft_wrap=True)
            else:
                update(text)

        return tell

    if console.is_terminal:
        with console.status("starting") as status:
            yield with_tracebacks(lambda text: status.update(Text(text)))
    else:
        yield with_tracebacks(say)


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
