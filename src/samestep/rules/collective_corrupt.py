"""The transport returns wrong values."""

from collections.abc import Iterator

from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result
from samestep.recording.events import Collective
from samestep.rules.phrases import SEE_THE_DOCTOR, rank_list, subjects
from samestep.rules.rule import Occasion, Rule

TOPIC = "collectives"


def check(evidence: Evidence) -> Iterator[Result]:
    found = evidence.agreement.corruption
    if found is None:
        yield Passed(TOPIC if evidence.world_size > 1 and evidence.recording.everywhere(Collective) else "")
        return
    call = found.call
    yield Finding(
        RULE.cause,
        f"what {call.kind} returned on {rank_list(found.ranks)} {found.how}",
        step=call.step,
        ranks=tuple(found.ranks),
        subjects=subjects([call.subject, call.kind]),
        locations=at((call.site, f"{call.kind} of {call.size} {call.dtype} values")),
        notes=("the result was recomputed from checksums of what each rank sent",),
        help=SEE_THE_DOCTOR,
        confirmed=True,
    )


RULE: Rule = Rule(
    "collective-corrupt", 10, TOPIC, check, occasions=Occasion.CHECK | Occasion.WATCHED_STEP, parts_the_ranks=True
)
