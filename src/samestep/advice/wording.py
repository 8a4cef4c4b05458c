"""Turns what a rule found into what the user reads."""

import re
from collections.abc import Callable
from dataclasses import replace

from samestep.advice import fixes, splitting, tensorflow, torch, trainers
from samestep.advice.table import look_up
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding
from samestep.recording.events import Site, State
from samestep.recording.names import LOOSE, model_of
from samestep.recording.reader import Recording

# By library, as the probes name it. The first that the script uses and that has an entry decides.
BY_LIBRARY = {**trainers.BY_LIBRARY, **splitting.BY_LIBRARY, **tensorflow.BY_LIBRARY}


def for_the_user(evidence: Evidence, finding: Finding, allowed: bool) -> Finding:
    """With its library's advice, the user's own names for tensors, and the source lines."""
    finding, plain = _with_advice(evidence, finding), plain_names(evidence.recording)
    places = [
        replace(place, label=plain(place.label), text=evidence.code.line(Site(place.file, place.line)))
        for place in finding.locations
    ]
    return replace(
        finding,
        severity="note" if allowed else finding.severity,
        allowed=allowed,
        message=plain(finding.message),
        help=plain(finding.help),
        notes=tuple(map(plain, finding.notes)),
        subjects=tuple(map(plain, finding.subjects)),
        locations=tuple(place for place in places if not place.package),
        library_locations=tuple(place for place in places if place.package),
    )


def _with_advice(evidence: Evidence, finding: Finding) -> Finding:
    if not finding.help:
        return finding  # nothing needs mending
    libraries = evidence.recording.notes("library")
    if not tensorflow.BY_LIBRARY.keys() & libraries:
        note = look_up(torch.NOTES, evidence, finding)
        finding = replace(
            finding,
            help=look_up(torch.HELP, evidence, finding) or finding.help,
            notes=(*finding.notes, note) if note else finding.notes,
            fix=fixes.for_finding(evidence, finding),
        )
    for library, table in BY_LIBRARY.items():
        if library in libraries and (advice := look_up(table, evidence, finding)) is not None:
            return replace(finding, help=advice or finding.help)
    return finding


def plain_names(ranks: Recording) -> Callable[[str], str]:
    """A function that names the tensors in a text as the user does: with their model only if there are several."""
    states = ranks.everywhere(State)
    models = {model_of(next(iter(state.values), state.model)) for state in states} - {LOOSE}
    longest_first = sorted({*models, LOOSE}, reverse=True)
    pattern = re.compile(rf"(?<![\w/])({'|'.join(map(re.escape, longest_first))}):(\w?)")

    def respell(match: re.Match[str]) -> str:
        model, start_of_path = match.groups()
        if not start_of_path:
            return model
        return start_of_path if len(models) <= 1 or model == LOOSE else f"{model}.{start_of_path}"

    return lambda text: pattern.sub(respell, text)
