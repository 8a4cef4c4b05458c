"""Some samples are never read."""

from collections.abc import Iterator

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at

RANDOM_MARGIN = 0.75  # a sampler that draws with replacement covers a different share each time


def check(evidence: Evidence) -> Iterator[Finding]:
    ranks = evidence.ranks.ranks
    for found in [samples.first_epoch(ranks), *samples.read_alongside(ranks)]:
        yield from _in_passes(evidence, found)


def _in_passes(evidence: Evidence, found: list[samples.Pass]) -> Iterator[Finding]:
    cover = samples.coverage(found, evidence.ranks.ranks, evidence.one)
    if cover is None or not cover.own_read or not cover.own_distinct:
        return
    lost = cover.own_distinct - cover.num_distinct
    if lost <= 0 or (cover.own_distinct < cover.own_read and cover.num_distinct > RANDOM_MARGIN * cover.own_distinct):
        return
    epoch = found[0].epoch
    minor = lost < cover.global_batch and 2 * lost < cover.own_distinct
    own = samples.find_pass(evidence.one, epoch.key) if evidence.one else None
    cut_twice = own and epoch.dataset_size and (own.epoch.dataset_size or 0) > epoch.dataset_size
    yield Finding(
        "data-lost",
        f"an epoch reads {cover.num_distinct} of the {cover.own_distinct} samples that one device reads",
        "note" if minor else "error",
        step=epoch.step,
        ranks=tuple(range(evidence.world_size)),
        locations=at(*((site, "") for site in epoch.sites)),
        notes=(f"each rank's dataset holds only {epoch.dataset_size} samples to begin with",)
        if cut_twice and not minor
        else (),
        help=""
        if minor
        else "split the data once: by hand or with a distributed sampler, with a share for every sample",
    )
