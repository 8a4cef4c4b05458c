"""What samestep concludes: findings, and the report that holds them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from samestep.recording.events import Site

Severity = Literal["error", "warning", "note"]
Verdict = Literal["same", "different", "inconclusive"]

EXIT_CODES: dict[Verdict, int] = {"same": 0, "different": 1, "inconclusive": 3}
MAX_LOCATIONS = 3
MAX_LIBRARY_LOCATIONS = 2
Candidate = tuple[Site | None, str]  # a line that a finding may point at, and what to say of it


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    label: str = ""
    text: str = ""  # the source line, so that a report can be read away from the script
    package: str = ""  # with its version, if the line is a library's


@dataclass(frozen=True)
class Fix:
    """Lines to write in place of one of the user's."""

    file: str
    line: int
    old: str
    new: tuple[str, ...]


@dataclass(frozen=True)
class Finding:
    cause: str
    message: str
    severity: Severity = "error"
    step: int | None = None
    ranks: tuple[int, ...] = ()
    subjects: tuple[str, ...] = ()
    locations: tuple[Location, ...] = ()
    notes: tuple[str, ...] = ()
    help: str = ""
    fix: Fix | None = None
    confirmed: bool = False
    allowed: bool = False
    library_locations: tuple[Location, ...] = ()  # where the user's lines led to, if the fault is there
    variant: str = ""  # which form of the cause this is, where its forms need different fixes


def at(*candidates: Candidate) -> tuple[Location, ...]:
    """The first few distinct lines among (site, label) pairs, best first, and the lines of libraries behind them."""
    own: dict[tuple[str, int], Location] = {}
    libraries: dict[tuple[str, int], Location] = {}
    for site, label in candidates:
        if site is None:
            continue
        inner = site.library
        if inner and label and len(libraries) < MAX_LIBRARY_LOCATIONS:
            libraries.setdefault(inner[1:], Location(inner.file, inner.line, label, package=inner.package))
            label = f"calls {inner.package.split()[0]}"
        if site.file:
            own.setdefault((site.file, site.line), Location(site.file, site.line, label))
    return (*list(own.values())[:MAX_LOCATIONS], *libraries.values())


def unlabelled(sites: Iterable[Site | None]) -> list[Candidate]:
    return [(site, "") for site in sites]


def verdict(findings: Iterable[Finding], reason: str) -> Verdict:
    """`reason` says why the absence of an error would prove nothing."""
    if any(finding.severity == "error" for finding in findings):
        return "different"
    return "inconclusive" if reason else "same"


@dataclass(frozen=True)
class RuleStatus:
    cause: str
    status: Literal["passed", "failed", "skipped"]
    reason: str = ""  # what was skipped, and why


@dataclass(frozen=True)
class Report:
    verdict: Verdict
    command: str = "check"
    invocation: str = ""
    summary: str = ""
    steps_compared: int = 0
    findings: tuple[Finding, ...] = ()
    reason: str = ""  # why nothing could be concluded, and what to try
    script_output: str = ""
    checked: tuple[str, ...] = ()
    not_checked: tuple[str, ...] = ()
    altered: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()  # what N devices change even when every step is right
    differences: tuple[str, ...] = ()  # between this machine and another
    machines: tuple[dict[str, str], ...] = ()
    figures: dict[str, Any] = field(default_factory=dict)
    folder: str = ""
    ignored: tuple[str, ...] = ()  # the tensors that --ignore hid
    rules: tuple[RuleStatus, ...] = ()  # how each rule ended
    layout: str = ""  # how the model is split over the ranks, if it is

    @property
    def exit_code(self) -> int:
        return EXIT_CODES[self.verdict]

    @property
    def errors(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "error")
