"""Replicas start from different weights, or all lack those that one device loads."""

from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import replicas, start
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import some, subjects
from samestep.rules.rule import NO_REFERENCE, NO_STEP, Occasion, Rule

TOPIC = "initial weights"
LOADED = "weights that only one device loads"


def check(evidence: Evidence) -> Iterator[Result]:
    drift, unread = evidence.agreement.drift, evidence.agreement.unread_start
    if drift is None:
        yield from _towers(evidence)
    elif apart := replicas.apart_from_the_start(evidence.recording, drift):
        yield _finding(evidence, drift, apart)
    if unread:
        note = "no compared step reads them, so this matters only where they are evaluated or saved"
        yield replace(_finding(evidence, unread, list(unread.names)), severity="warning", notes=(note,))
    if not evidence.agreement.steps:
        yield Skipped(TOPIC, NO_STEP)
    else:
        yield Passed(TOPIC if evidence.world_size > 1 else "")
        if not evidence.watched:
            yield _against_one_device(evidence)


def _against_one_device(evidence: Evidence) -> Result:
    one = evidence.one
    if one is None or not evidence.compared:
        return Skipped(LOADED, NO_REFERENCE)
    starts = start.compare(evidence.ranks, one)
    if starts is None:
        return Skipped(LOADED, "the first step was not compared")
    if not starts.not_loaded:
        why = f"{some(starts.unclear)} start otherwise on one device, perhaps at random" if starts.unclear else ""
        return Skipped(LOADED, why) if why else Passed()
    name = starts.not_loaded[0]
    return Finding(
        RULE.cause,
        f"one device loads or sets {some(starts.not_loaded)} before it trains, and the ranks do not",
        step=1,
        ranks=evidence.all_ranks,
        subjects=subjects(starts.not_loaded),
        locations=at(
            (replicas.in_use(one, 1)[name].written_at, "sets them on one device only"),
            (evidence.landmark("wrap", 1), "wraps the model, which changes its tensors' names"),
            (evidence.values_at(1, *replicas.MOMENTS)[name].written_at, "gives them the values that the ranks keep"),
        ),
        help="load the weights into the bare model, before it is wrapped or sharded, and look at the keys left over",
        variant="not-loaded",
    )


def _finding(evidence: Evidence, drift: replicas.Drift, apart: list[str]) -> Finding:
    written = next((value.written_at for name in apart for value in drift.values[name] if value.written_at), None)
    wrap = evidence.landmark("wrap", drift.step)
    advice = "broadcast every parameter and buffer from rank 0 before the first step"
    if wrap and wrap.file and not wrap.library:
        advice = f"finish initialising before line {wrap.line}, or broadcast these tensors from rank 0 afterwards"
    return Finding(
        RULE.cause,
        f"the ranks start from different values of {some(apart)}",
        step=drift.step,
        ranks=drift.odd_ranks,
        subjects=subjects(apart),
        locations=at(
            (written, "last sets them"),
            (wrap, "copies rank 0's values once, to what it wraps"),
            (evidence.landmark("seed", drift.step), "seeds the generator"),
        ),
        notes=("averaged gradients never bring different replicas together",),
        help=advice,
    )


def _towers(evidence: Evidence) -> Iterator[Finding]:
    step = min(evidence.agreement.steps, default=0)
    if apart := replicas.copies_apart(evidence.first, evidence.one, step):
        yield Finding(
            RULE.cause,
            f"the towers start from different values of {some(apart)}",
            step=step,
            subjects=subjects(apart),
            locations=at((replicas.in_use(evidence.first, step)[apart[0]].written_at, "last sets them")),
            help="copy the first tower's weights into the others before the first step",
        )


RULE: Rule = Rule(
    "init-differs", 30, TOPIC, check, occasions=Occasion.CHECK | Occasion.WATCHED_STEP, parts_the_ranks=True
)
