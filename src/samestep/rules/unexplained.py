"""A real difference that no rule accounts for."""

from collections.abc import Iterator

from samestep.analysis import doubts, gradients
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording.events import Update
from samestep.rules.phrases import gap_note, percent, some, subjects

UPDATE_LIMIT = 0.5  # Adam turns honest noise into several percent


def remainder(evidence: Evidence, gap: Gap) -> list[Finding]:
    """A gap is an error only if the reference provably had the same inputs."""
    if doubt := doubts.doubt(evidence, gap):
        return [
            Finding(
                "unexplained",
                f"the gradient differs from the 1-rank run's by {percent(gap.size)}, which may be samestep's own doing",
                "warning",
                step=gap.step,
                ranks=tuple(range(evidence.world_size)),
                subjects=subjects(gap.names),
                notes=(doubt,),
            )
        ]
    parting = evidence.parting if evidence.parting and evidence.parting.step == gap.step else None
    op = parting.pair.reference if parting else None
    where = (
        f"the first output that differs is {op.name}'s, in the {'backward' if op.backward else 'forward'} pass"
        if op
        else ""
    )
    return [
        Finding(
            "unexplained",
            f"the gradient of {some(gap.names)} differs from one device's",
            step=gap.step,
            ranks=tuple(range(evidence.world_size)),
            subjects=subjects([op.module if op else "", *gap.names]),
            locations=at((op.site if op else None, "the runs part here"), (evidence.backward_site(gap.step), "")),
            notes=tuple(filter(None, (gap_note(gap), where))),
            help="look for anything near this line that depends on the rank, the world size or the rest of the shard",
        )
    ]


def check(evidence: Evidence) -> Iterator[Finding]:
    if drift := evidence.drift:
        update = evidence.first.last(Update, drift.step - 1)
        yield Finding(
            "unexplained",
            f"the ranks hold different values of {some(drift.names)}",
            step=drift.step,
            ranks=drift.odd_ranks,
            subjects=subjects(drift.names),
            locations=at((update.site if update else None, "they were equal before this update")),
            help="look for an optimizer that uses the local loss, or draws random numbers",
        )
    elif not evidence.gaps and not evidence.what_ifs:
        yield from _updates(evidence)


def _updates(evidence: Evidence) -> Iterator[Finding]:
    """Equal gradients and settings, and yet another update."""
    wrong = []
    for gap, theirs, own in evidence.update_pairs:
        if (size := gradients.relative(theirs, own)) > UPDATE_LIMIT:
            wrong.append((gap, size, list(own)))
    if len(wrong) > 1:
        gap, size, names = wrong[0]
        yield Finding(
            "unexplained",
            f"the gradients agree, but the update differs from one device's by {percent(size)}",
            step=gap.step,
            ranks=tuple(range(evidence.world_size)),
            subjects=subjects(names),
            locations=at((gap.ranks[0].site, "makes the update")),
            help=(
                "look for an optimizer that takes norms or statistics of a shard, or code that changes weights after it"
            ),
        )
