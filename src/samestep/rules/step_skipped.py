"""Some ranks skip an update, or drop a batch that they fetched."""

from collections.abc import Iterator

from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Read, Update
from samestep.rules.phrases import rank_list
from samestep.rules.rule import NO_STEP, Occasion, Rule

TOPIC = "replicas"
MAX_READS_SHOWN = 2
# By what was skipped: what the rank did, and what follows from it.
WORDING = {
    "update": ("skipped an update", "the others applied the averaged gradient, so the replicas differ from here on"),
    "stage": ("skipped an update", "only a part of the model took this step, where one device takes all of it or none"),
    "batch": (
        "dropped a batch",
        "its next gradient is averaged with the others' current one, and it will run out of batches first",
    ),
}


def check(evidence: Evidence) -> Iterator[Result]:
    skip = evidence.agreement.skip
    if skip is None:
        yield Passed() if evidence.agreement.steps else Skipped(TOPIC, NO_STEP)
        return
    step, rank = skip.step, skip.ranks[0]
    other = next(process for index, process in enumerate(evidence.ranks) if index not in skip.ranks)
    update = other.last(Update, step)
    reads = _decisive(evidence.ranks[rank].of(Read, step), other.of(Read, step))
    deed, consequence = WORDING[skip.what]
    yield Finding(
        RULE.cause,
        f"{rank_list(skip.ranks)} {deed} that the others did not",
        step=step,
        ranks=tuple(skip.ranks),
        locations=at(
            *((read.site, f"reads {read.values[0]:g} on rank {rank}") for read in reads),
            (update.site if update else None, "is not reached on every rank"),
            (evidence.backward_site(step), ""),
        ),
        notes=(consequence,),
        help="decide from a value that all ranks share: all_reduce the loss or the flag before the test",
    )


def _decisive(reads: list[Read], others: list[Read]) -> list[Read]:
    """Tests that came out one way here and the other way there; failing that, any number that differs."""
    elsewhere = {(read.site, read.values) for read in others}
    shared_lines = {read.site for read in others}
    differing = [read for read in reads if (read.site, read.values) not in elsewhere]
    differing.sort(key=lambda read: (read.values[0] not in (0, 1), read.site not in shared_lines))
    return differing[:MAX_READS_SHOWN]


RULE: Rule = Rule(
    "step-skipped", 40, TOPIC, check, occasions=Occasion.CHECK | Occasion.WATCHED_STEP, parts_the_ranks=True
)
