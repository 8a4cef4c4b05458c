"""Matching calls never finish."""

from collections.abc import Iterator

from samestep.analysis import collectives
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result
from samestep.rules.phrases import SEE_THE_DOCTOR
from samestep.rules.rule import Occasion, Rule


def check(evidence: Evidence) -> Iterator[Result]:
    calls = collectives.stalled(evidence.recording) if evidence.stalled else {}
    if not calls:
        yield Passed()
        return
    call = calls[0]
    yield Finding(
        RULE.cause,
        f"every rank entered the same {call.kind}, and it never returned",
        step=call.step,
        ranks=tuple(calls),
        subjects=(call.kind,),
        locations=at(*((entry.site, f"rank {rank} waits here") for rank, entry in calls.items())),
        help=SEE_THE_DOCTOR,
    )


RULE: Rule = Rule(
    "transport-hang", 60, "collectives", check, occasions=Occasion.CHECK | Occasion.STANDSTILL, parts_the_ranks=True
)
