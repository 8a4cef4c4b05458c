"""The report for a terminal, in the manner of a compiler's diagnostics."""

import re
from collections.abc import Sequence

from rich.text import Text

from samestep.findings import Finding, Fix, Location, Report
from samestep.render.plot import Plot, plot

COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
VERDICT_COLOURS = {"same": "bold green", "different": "bold red", "inconclusive": "bold yellow"}
GUTTER = "bold blue"
MAX_NAMES = 12
MAX_CHARTS = 2
CHART_WIDTH, CHART_HEIGHT = 64, 9  # with its labels, a chart fits in 80 columns
# Characters and their styles.
GOOD_PEN = (".", "blue")
LAST_PEN = ("*", "red")
MARK_PEN = (":", "dim")
CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(report: Report) -> str:
    return styled(report).plain


def finding_as_text(finding: Finding) -> str:
    return Text("\n").join(_finding(finding)).plain


def styled(report: Report) -> Text:
    blocks = [
        [_line(text) for text in (report.summary, report.layout and f"split: {report.layout}") if text],
        *map(_finding, report.findings),
        *_charts(report),
        _titled("the output ends:", report.script_output.splitlines()),
        _lists(report),
        _titled("what differs:", report.differences),
        _conclusion(report),
    ]
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


def _charts(report: Report) -> list[list[Text]]:
    if report.command != "compare":
        return []
    curves = list(report.figures["curves"].items())
    return [_chart(plot(title, curve)) for title, curve in curves[:MAX_CHARTS]]


def _titled(title: str, rows: Sequence[str]) -> list[Text]:
    if not rows:
        return []
    return [_line((title, "bold")), *(_line(f"  {row}") for row in rows)]


def _lists(report: Report) -> list[Text]:
    lists = (
        ("in order", report.checked, ", "),
        ("not checked", report.not_checked, "; "),
        ("ignored", _abridged(report.ignored), ", "),
        ("altered", report.altered, "; "),
        ("more devices change", report.changes, ", "),
    )
    return [_line((f"{title}: ", "bold"), separator.join(items)) for title, items, separator in lists if items]


def harmless(text: str) -> Text:
    return _line(text)


def _abridged(names: tuple[str, ...]) -> tuple[str, ...]:
    rest = len(names) - MAX_NAMES
    return (*names[:MAX_NAMES], f"and {rest} more, which --json lists") if rest > 1 else names


def _line(*pieces: str | tuple[str, str]) -> Text:
    """Users' text is never markup, and cannot move the cursor."""
    pairs = [(piece, "") if isinstance(piece, str) else piece for piece in pieces]
    return Text.assemble(*((CONTROL.sub("", text), style) for text, style in pairs))


def _finding(finding: Finding) -> list[Text]:
    places = _places(finding)
    width = max((len(str(place.line)) for place in places), default=1)
    label = "allowed" if finding.allowed else finding.severity
    lines = [_line((f"{label}[{finding.cause}]", COLOURS[finding.severity]), (f": {finding.message}", "bold"))]
    lines += _excerpts(finding, places, width)
    lines += [_line((f"{'':{width}} = ", GUTTER), ("note", "bold"), f": {note}") for note in finding.notes]
    if finding.allowed:
        return lines
    if finding.help:
        lines.append(_line(("help", "bold cyan"), f": {finding.help}"))
    if finding.fix:
        lines += _diff(finding.fix, width)
    return lines


def _places(finding: Finding) -> tuple[Location, ...]:
    """A library's line leads where the best of the user's lines does no more than call that library."""
    if finding.locations and not finding.locations[0].label.startswith("calls "):
        return (*finding.locations, *finding.library_locations)
    return (*finding.library_locations, *finding.locations)


def _excerpts(finding: Finding, places: tuple[Location, ...], width: int) -> list[Text]:
    """One for each file. The first place is underlined in the finding's colour."""
    lines = []
    for file in dict.fromkeys(place.file for place in places):
        in_file = [place for place in places if place.file == file]
        where = _where(in_file[0])
        if finding.step and file == places[0].file:
            where += f" (step {finding.step})"
        lines += [_line((f"{'':{width}}--> ", GUTTER), where), _empty_gutter(width)]
        previous = None
        for place in sorted(in_file, key=lambda place: place.line):
            if previous and place.line > previous + 1:
                lines.append(_line(("...", GUTTER)))
            mark = ("^", COLOURS[finding.severity]) if place is places[0] else ("-", GUTTER)
            lines += _source(place, width, mark)
            previous = place.line
        lines.append(_empty_gutter(width))
    return lines


def _where(place: Location) -> str:
    where = f"{place.file}:{place.line}"
    if place.package:
        return f"{where.rpartition('-packages/')[2]} in {place.package}"
    return where


def _empty_gutter(width: int) -> Text:
    return _line((f"{'':{width}} |", GUTTER))


def _diff(fix: Fix, width: int) -> list[Text]:
    lines = [_empty_gutter(width), _line((f"{fix.line:>{width}} ", GUTTER), (f"- {fix.old}", "red"))]
    for number, new in enumerate(fix.new, start=fix.line):
        lines.append(_line((f"{number:>{width}} ", GUTTER), (f"+ {new}", "green")))
    return lines


def _source(place: Location, width: int, mark: tuple[str, str]) -> list[Text]:
    text = place.text.expandtabs(4).rstrip()
    lines = [_line((f"{place.line:>{width}} | ", GUTTER), text)]
    if place.label or mark[0] == "^":
        indent = len(text) - len(text.lstrip())
        underline = f"{' ' * indent}{mark[0] * max(1, len(text) - indent)} {place.label}".rstrip()
        lines.append(_line((f"{' ' * width} | ", GUTTER), (underline, mark[1])))
    return lines


def _chart(chart: Plot) -> list[Text]:
    """The last line is drawn over the others."""
    cells = {
        (round(mark.place * (CHART_WIDTH - 1)), row): MARK_PEN for mark in chart.marks for row in range(CHART_HEIGHT)
    }
    pens = [GOOD_PEN] * (len(chart.lines) - 1) + [LAST_PEN]
    for line, pen in zip(chart.lines, pens):
        cells.update({(round(x * (CHART_WIDTH - 1)), round(y * (CHART_HEIGHT - 1))): pen for x, y in line.points})
    labels = {0: chart.y[0], CHART_HEIGHT - 1: chart.y[1]}
    width = max(map(len, chart.y))
    rows = [
        _line((f"{labels.get(row, ''):>{width}} |", GUTTER), *(cells.get((x, row), " ") for x in range(CHART_WIDTH)))
        for row in reversed(range(CHART_HEIGHT))
    ]
    for row in rows:
        row.rstrip()
    start = f"{chart.axis} {chart.x[0]}"
    legend = [piece for line, pen in zip(chart.lines, pens) for piece in ("   ", pen, f" {line.label}")]
    axis = f"{' ' * width} +{start}{chart.x[1]:->{CHART_WIDTH - len(start)}}"
    return [_line((chart.title, "bold"), *legend), *rows, _line((axis, GUTTER))]


def headline(report: Report) -> str:
    """What follows the verdict."""
    if report.errors:
        return _causes_found(report)
    if report.verdict == "inconclusive":
        return report.reason
    return _nothing_found(report)


def _causes_found(report: Report) -> str:
    text = _counted(len(report.errors), "cause")
    if steps := [finding.step for finding in report.errors if finding.step]:
        text += f", first seen at {report.figures.get('step_unit', 'step')} {min(steps)}"
    return text


def _nothing_found(report: Report) -> str:
    text = "no error found"
    if report.steps_compared:
        text = f"{_counted(report.steps_compared, 'step')} compared, {text}"
    if allowed := [finding.cause for finding in report.findings if finding.allowed]:
        text += f" apart from {', '.join(allowed)}"
    if warnings := [finding for finding in report.findings if finding.severity == "warning"]:
        text += f", {_counted(len(warnings), 'warning')}"
    return text


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def _conclusion(report: Report) -> list[Text]:
    lines = []
    if report.errors and report.reason:
        lines.append(_line(("also: ", "bold"), report.reason))
    lines.append(_line((report.verdict, VERDICT_COLOURS[report.verdict]), (f": {headline(report)}", "bold")))
    more = []
    if report.findings and report.findings[0].severity != "note":
        more.append(f"`samestep explain {report.findings[0].cause}`")
    if report.folder:
        more.append(f"the script's logs are in {report.folder}")
    if more:
        lines.append(_line(f"more: {'; '.join(more)}"))
    return lines
