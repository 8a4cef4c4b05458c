"""A layer that is split over ranks gives another output than the whole one, though all copies agree."""

from samestep.analysis import doubts
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording import names
from samestep.rules.phrases import gap_note, subjects
from samestep.rules.rule import GRADIENTS, Rule

ADVICE = {
    "positions": "count the positions over the whole sequence, and then take this rank's stretch of them",
    "": "make the ranks' results add up to the whole layer's: add a bias after the all_reduce, and take any "
    "norm, maximum or softmax over all slices",
}


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    found = evidence.divergence_at(gap.step)
    if found is None or not evidence.split.shares_work or found.pair.reference.backward:
        return None
    op, has_one_shard = found.pair.reference, len(evidence.readers) == 1
    # Between shards of the data, a statistic or a loss has causes of its own.
    if not (has_one_shard or found.positions or (op.module and not found.statistics)) or doubts.doubt(evidence, gap):
        return None
    variant = "positions" if found.positions else ""
    what = op.module if names.path_of(op.module) else f"{op.name} at {op.site}"
    return Finding(
        RULE.cause,
        f"the ranks together get another result from {what} than one device does",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects([op.module, *gap.names]),
        locations=at((op.site, f"{op.name} is the first op that differs"), (evidence.backward_site(gap.step), "")),
        notes=(gap_note(gap), "the ranks agree with each other, so only the comparison with one device shows it"),
        help=ADVICE[variant],
        variant=variant,
    )


RULE: Rule = Rule("split-output-differs", 145, GRADIENTS, explain=explain, symptoms=("unexplained",))
