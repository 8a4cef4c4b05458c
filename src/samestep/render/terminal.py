"""The report for a terminal, in the manner of a compiler's diagnostics."""

import re

from rich.text import Text

from samestep.findings import Finding, Location, Report
from samestep.render.plot import Plot, plot

COLOURS = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
VERDICT_COLOURS = {"same": "bold green", "different": "bold red", "inconclusive": "bold yellow"}
GUTTER = "bold blue"
MAX_NAMES = 12
MAX_CHARTS, CHART_WIDTH, CHART_HEIGHT = 2, 64, 9
GOOD, LAST = (".", "blue"), ("*", "red")
CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def as_text(report: Report) -> str:
    return styled(report).plain


def finding_as_text(finding: Finding) -> str:
    return Text("\n").join(_finding(finding)).plain


def styled(report: Report) -> Text:
    blocks = [[_line(report.summary)] if report.summary else []]
    blocks += [_finding(finding) for finding in report.findings]
    if report.command == "compare":
        blocks += [_chart(plot(*entry)) for entry in list(report.figures["curves"].items())[:MAX_CHARTS]]
    if report.script_output:
        blocks.append(
            [
                _line(("the output ends:", "bold")),
                *(_line(f"  {row}") for row in report.script_output.splitlines()),
            ]
        )
    lists = (
        ("in order", report.checked, ", "),
        ("not checked", report.not_checked, "; "),
        ("ignored", _abridged(report.ignored), ", "),
        ("altered", report.altered, "; "),
        ("more devices change", report.changes, ", "),
    )
    blocks.append([_line((f"{title}: ", "bold"), separator.join(items)) for title, items, separator in lists if items])
    if report.differences:
        blocks.append([_line(("what differs:", "bold")), *(_line(f"  {line}") for line in report.differences)])
    blocks.append(_conclusion(report))
    return Text("\n\n").join(Text("\n").join(block) for block in blocks if block)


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
    colour = COLOURS[finding.severity]
    # A library's line leads where the best of the user's lines does no more than call that library.
    leads = not finding.locations or finding.locations[0].label.startswith("calls ")
    shown = (
        (*finding.library_locations, *finding.locations) if leads else (*finding.locations, *finding.library_locations)
    )
    width = max((len(str(place.line)) for place in shown), default=1)
    pad = " " * width
    label = "allowed" if finding.allowed else finding.severity
    lines = [_line((f"{label}[{finding.cause}]", colour), (f": {finding.message}", "bold"))]
    step = f" (step {finding.step})" if finding.step else ""
    for file in dict.fromkeys(place.file for place in shown):
        places = [place for place in shown if place.file == file]
        where = f"{file}:{places[0].line}"
        if places[0].package:
            where = f"{where.rpartition('-packages/')[2]} in {places[0].package}"
        lines += [_line((f"{pad}--> ", GUTTER), f"{where}{step}"), _line((f"{pad} |", GUTTER))]
        previous, step = None, ""
        for place in sorted(places, key=lambda place: place.line):
            if previous and place.line > previous + 1:
                lines.append(_line(("...", GUTTER)))
            lines += _source(place, width, ("^", colour) if place is shown[0] else ("-", GUTTER))
            previous = place.line
        lines.append(_line((f"{pad} |", GUTTER)))
    lines += [_line((f"{pad} = ", GUTTER), ("note", "bold"), f": {note}") for note in finding.notes]
    if finding.help and not finding.allowed:
        lines.append(_line(("help", "bold cyan"), f": {finding.help}"))
    if (fix := finding.fix) and not finding.allowed:
        lines += [_line((f"{pad} |", GUTTER)), _line((f"{fix.line:>{width}} ", GUTTER), (f"- {fix.old}", "red"))]
        lines += [_line((f"{fix.line + i:>{width}} ", GUTTER), (f"+ {new}", "green")) for i, new in enumerate(fix.new)]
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
        (round(mark * (CHART_WIDTH - 1)), row): (":", "dim") for mark in chart.marks for row in range(CHART_HEIGHT)
    }
    pens = [GOOD] * (len(chart.lines) - 1) + [LAST]
    for line, pen in zip(chart.lines, pens):
        cells.update({(round(x * (CHART_WIDTH - 1)), round(y * (CHART_HEIGHT - 1))): pen for x, y in line.points})
    labels, width = {0: chart.y[0], CHART_HEIGHT - 1: chart.y[1]}, max(map(len, chart.y))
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
    errors = report.errors
    if errors:
        steps = [finding.step for finding in errors if finding.step]
        return f"{len(errors)} cause{'s' * (len(errors) > 1)}" + (
            f", first seen at {report.figures.get('step_unit', 'step')} {min(steps)}" if steps else ""
        )
    if report.verdict == "inconclusive":
        return report.reason
    warnings = sum(finding.severity == "warning" for finding in report.findings)
    allowed = [finding.cause for finding in report.findings if finding.allowed]
    compared = f"{report.steps_compared} step{'s' * (report.steps_compared != 1)} compared, " * bool(
        report.steps_compared
    )
    apart = f" apart from {', '.join(allowed)}" if allowed else ""
    return f"{compared}no error found{apart}" + (f", {warnings} warning{'s' * (warnings > 1)}" if warnings else "")


def _conclusion(report: Report) -> list[Text]:
    lines = [_line((report.verdict, VERDICT_COLOURS[report.verdict]), (f": {headline(report)}", "bold"))]
    if report.errors and report.reason:
        lines.insert(0, _line(("also: ", "bold"), report.reason))
    more = [f"`samestep explain {finding.cause}`" for finding in report.findings[:1] if finding.severity != "note"]
    more += [f"the script's logs are in {report.folder}"] if report.folder else []
    return lines + ([_line(f"more: {'; '.join(more)}")] if more else [])
