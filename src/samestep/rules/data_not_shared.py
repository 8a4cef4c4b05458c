"""Ranks that split one computation read different samples."""

import itertools
from collections.abc import Iterator

from samestep.analysis import fit, partners, samples
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.analysis.split import Split
from samestep.findings import Finding, at, unlabelled
from samestep.recording.events import Draw
from samestep.rules.phrases import gap_note, rank_list
from samestep.rules.rule import Rule

Partners = tuple[str, tuple[int, int]]  # a variant, and two ranks
TOPIC = "sharding"
# By variant: what the ranks are to each other, and what follows.
WORDING = {
    "slices": (
        "compute with different slices of the same layers",
        "their partial results are combined as if they came from the same rows",
    ),
    "stages": ("are the ends of one pipeline", "the last stage scores the first one's samples against other targets"),
}
SHARD_BY_REPLICA = (
    "shard the data by the data-parallel rank and size, not the global ones, and seed its order by that rank too. "
    "Or read it on one of these ranks, and broadcast each batch to the others"
)


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    if fit.common_factor(gap):
        return None
    slices = () if partners.gather_their_rows(evidence) else _slices(evidence.split, gap.step)
    found = next(itertools.chain(_stages(evidence.split, gap.step), slices), None)
    if found is None:
        return None
    variant, pair = found
    relation, consequence = WORDING[variant]
    other = evidence.ranks[pair[1]]
    passes = samples.first_epoch([other])
    picks = [(draw.site, "draws other values on each") for draw in other.of(Draw, gap.step) if not draw.module]
    return Finding(
        RULE.cause,
        f"{rank_list(pair)} {relation}, and read different samples",
        step=gap.step,
        ranks=pair,
        locations=at(
            *unlabelled(passes[0].epoch.sites if passes else ()),
            *picks[:1],
            *((entry.site, "is given other rows on each") for entry in samples.model_inputs(other, gap.step)[:1]),
            (evidence.landmark("seed"), "seeds the generator"),
        ),
        notes=(consequence, gap_note(gap)),
        help=SHARD_BY_REPLICA,
        variant=variant,
    )


def _stages(split: Split, step: int) -> Iterator[Partners]:
    for first, *_, last in (chain for chain in split.pipelines if len(chain) > 1):
        read = split.samples_of(first, step), split.samples_of(last, step)
        if all(read) and read[0] != read[1]:
            yield "stages", (first, last)


def _slices(split: Split, step: int) -> Iterator[Partners]:
    heads = [chain[0] for chain in split.pipelines] if any(split.slices) else []
    for rank in heads:
        shared = {split.work_of(other) for other in heads if _share_samples(split, rank, other, step)}
        talked_to = {member for group in split.groups_in_forward(rank) for member in group}
        for other in sorted(talked_to.intersection(heads)):
            if split.work_of(other) not in shared:
                yield "slices", (rank, other)


def _share_samples(split: Split, one: int, other: int, step: int) -> bool:
    """They may load the same batch, and each give the model a part of it."""
    read = split.samples_of(one, step)
    return split.inputs_of(one, step) == split.inputs_of(other, step) or (
        bool(read) and read == split.samples_of(other, step)
    )


RULE: Rule = Rule(
    "data-not-shared",
    85,
    TOPIC,
    explain=explain,
    symptoms=("rng-shared", "data-lost", "dataset-differs"),
    parts_the_ranks=True,
)
