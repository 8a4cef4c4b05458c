"""The shape of a library's advice."""

from collections.abc import Callable

from samestep.analysis.evidence import Evidence
from samestep.findings import Finding

# A text, or a function that looks at what the script does first. An empty result leaves the more general advice.
Advice = str | Callable[[Evidence, Finding], str]
# By cause, or by cause and the finding's variant.
Table = dict[str | tuple[str, str], Advice]


def look_up(table: Table, evidence: Evidence, finding: Finding) -> str | None:
    """None if the table has no entry for the finding."""
    advice = table.get((finding.cause, finding.variant), table.get(finding.cause))
    return advice(evidence, finding) if callable(advice) else advice
