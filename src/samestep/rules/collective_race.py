"""An asynchronous collective's tensor is used before the script has waited for it."""

from collections.abc import Iterator

from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Race
from samestep.rules.phrases import subjects
from samestep.rules.rule import NO_STEP, Rule

TOPIC = "collectives"


def check(evidence: Evidence) -> Iterator[Result]:
    races = {rank: process.of(Race)[0] for rank, process in enumerate(evidence.ranks) if process.of(Race)}
    if not races:
        yield Passed() if evidence.agreement.steps else Skipped(TOPIC, NO_STEP)
        return
    race = min(races.values(), key=lambda race: race.step)
    verb = "written" if race.writes else "read"
    yield Finding(
        RULE.cause,
        f"a tensor is {verb} while its asynchronous {race.kind} may still be running",
        step=race.step,
        ranks=tuple(races),
        subjects=subjects([race.subject, race.kind]),
        locations=at(
            (race.used_at, f"{race.op} uses it before any wait"), (race.started_at, f"starts the {race.kind}")
        ),
        notes=("a check lets every collective finish at once; in a real run, the result depends on timing",),
        help="keep the handle that the call returns, and wait for it before this use",
    )


RULE: Rule = Rule("collective-race", 45, TOPIC, check)
