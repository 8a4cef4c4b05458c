"""Replicas start from different weights."""

from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import replicas
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.rules.phrases import some, subjects


def check(evidence: Evidence) -> Iterator[Finding]:
    if evidence.drift is None:
        yield from _towers(evidence)
    elif names := replicas.apart_from_the_start(evidence.ranks, evidence.drift):
        yield _finding(evidence, evidence.drift, names)
    if unread := evidence.unread_start:
        note = "no compared step reads them, so this matters only where they are evaluated or saved"
        yield replace(_finding(evidence, unread, list(unread.names)), severity="warning", notes=(note,))


def _finding(evidence: Evidence, drift: replicas.Drift, names: list[str]) -> Finding:
    written = next((value.written_at for name in names for value in drift.values[name] if value.written_at), None)
    wrap = evidence.landmark("wrap", drift.step)
    return Finding(
        "init-differs",
        f"the ranks start from different values of {some(names)}",
        step=drift.step,
        ranks=drift.odd_ranks,
        subjects=subjects(names),
        locations=at(
            (written, "last sets them"),
            (wrap, "copies rank 0's values once, to what it wraps"),
            (evidence.landmark("seed", drift.step), "seeds the generator"),
        ),
        notes=("averaged gradients never bring different replicas together",),
        help=f"finish initialising before line {wrap.line}, or broadcast these tensors from rank 0 afterwards"
        if wrap and wrap.file and not wrap.library
        else "broadcast every parameter and buffer from rank 0 before the first step",
    )


def _towers(evidence: Evidence) -> Iterator[Finding]:
    step = min(replicas.steps(evidence.ranks), default=0)
    if names := replicas.copies_apart(evidence.first, evidence.one, step):
        yield Finding(
            "init-differs",
            f"the towers start from different values of {some(names)}",
            step=step,
            subjects=subjects(names),
            locations=at((replicas.in_use(evidence.first, step)[names[0]].written_at, "last sets them")),
            help="copy the first tower's weights into the others before the first step",
        )
