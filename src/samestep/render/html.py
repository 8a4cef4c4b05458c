"""The report as one offline page. It has no script, and Jinja escapes every piece of the user's text."""

from jinja2 import Environment, PackageLoader

from samestep.findings import Report
from samestep.render.plot import plot
from samestep.render.terminal import headline

# A chart, in the units of its SVG.
WIDTH, HEIGHT = 460, 200
LEFT, MARGIN = 58, 22  # room for the labels, to the left and below
PADDING = 10  # to the right and above
# Upper bounds of difference over tolerance, for each shade of a cell.
SHADES = (0.1, 1, 10, 1000)


def as_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("samestep.render", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        report=report,
        headline=headline(report),
        charts=[plot(title, curve) for title, curve in report.figures.get("curves", {}).items()],
        shade=_shade,
        across=lambda share: round(LEFT + share * (WIDTH - LEFT - PADDING)),
        up=lambda share: round(HEIGHT - MARGIN - share * (HEIGHT - MARGIN - PADDING)),
        size=(WIDTH, HEIGHT, LEFT, MARGIN),
    )


def _shade(ratio: float | None) -> str:
    """A cell's CSS class. A NaN is within no bound, so it gets the darkest."""
    if ratio is None:
        return "none"
    level = next((level for level, bound in enumerate(SHADES) if ratio <= bound), len(SHADES))
    return f"s{level}"
