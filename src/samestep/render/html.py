"""The report as one offline page. It has no script, and Jinja escapes every piece of the user's text."""

from jinja2 import Environment, PackageLoader

from samestep.findings import Report
from samestep.render.plot import Curve, plot
from samestep.render.terminal import headline

SIDE = 1000  # of a chart's SVG, which the page stretches. Labels are outside it, so that they keep their size
# Upper bounds of difference over tolerance, for each shade of a cell.
SHADES = (0.1, 1, 10, 1000)


def as_html(report: Report) -> str:
    environment = Environment(
        loader=PackageLoader("samestep.render", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        report=report,
        headline=headline(report),
        charts=[plot(title, curve) for title, curve in _curves(report).items()],
        shade=_shade,
        across=lambda share: round(SIDE * share),
        up=lambda share: round(SIDE * (1 - share)),
        percent=lambda share: f"{100 * share:.1f}%",
        side=SIDE,
    )


def _curves(report: Report) -> dict[str, Curve]:
    """With the first bad step marked, and led by the worst layer's difference where layers were compared."""
    curves = dict(report.figures.get("curves", {}))
    layers = report.figures.get("layers")
    if layers and layers["rows"] and layers["steps"]:
        by_step = zip(*(row["ratios"] for row in layers["rows"]))
        worst = [max((ratio for ratio in ratios if ratio is not None), default=None) for ratios in by_step]
        series = {"the worst layer": worst}
        curve = {"x": layers["steps"], "axis": "step", "series": series, "tolerance": 1.0}
        curves = {"gradient difference over tolerance": curve, **curves}
    steps = sorted(finding.step for finding in report.errors if finding.step)
    return {title: {"marks": steps[:1], **curve} for title, curve in curves.items()}  # type: ignore[typeddict-item]


def _shade(ratio: float | None) -> str:
    """A cell's CSS class. A NaN is within no bound, so it gets the darkest."""
    if ratio is None:
        return "none"
    level = next((level for level, bound in enumerate(SHADES) if ratio <= bound), len(SHADES))
    return f"s{level}"
