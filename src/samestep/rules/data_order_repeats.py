"""The same order in every epoch."""

from collections.abc import Iterator

import numpy as np

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at

MIN_SAMPLES = 8  # fewer could come in the same order by chance


def check(evidence: Evidence) -> Iterator[Finding]:
    epochs = [samples.two_epochs(rank) for rank in evidence.ranks.ranks]
    if not all(pair and _repeats(*pair) for pair in epochs) or not epochs[0]:
        return
    first, second = epochs[0]
    own = samples.two_epochs(evidence.one) if evidence.one else None
    reshuffles = own is not None and own[0].order is not None and not _repeats(*own)
    asked = first.epoch.shuffled or reshuffles
    sites, code = first.epoch.sites, evidence.code
    made = next((site for site in sites if "Sampler" in code.line(site)), None)
    sampler = code.assigned_name(made, "sampler")
    sampler = "loader.sampler" if "Loader(" in code.line(made) else sampler
    if not asked:
        advice = "shuffle the data, unless its order is meant to be fixed"
    elif first.epoch.samplers and (
        first.epoch.sampler_epoch is None or first.epoch.sampler_epoch != second.epoch.sampler_epoch
    ):
        advice = "let the seed of the shuffle depend on the epoch's number"
    else:
        advice = f"call {sampler}.set_epoch(epoch) at the start of each epoch"
    yield Finding(
        "data-order-repeats",
        "the second epoch reads the same batches in the same order as the first",
        "error" if asked else "warning",
        step=second.epoch.step,
        ranks=tuple(range(evidence.world_size)),
        locations=at(
            (made, "shuffles by its epoch number, which never changes" if asked else ""),
            *((site, "") for site in reversed(sites)),
        ),
        notes=("one device reshuffles every epoch",) if reshuffles else (),
        help=advice,
    )


def _repeats(first: samples.Pass, second: samples.Pass) -> bool:
    if first.order is None or second.order is None:
        count = min(len(first.samples), len(second.samples))
        return count >= MIN_SAMPLES and first.samples[:count] == second.samples[:count]
    same_indices = np.array_equal(first.order.indices, second.order.indices) and first.order.indices.size >= MIN_SAMPLES
    # A dataset may shuffle itself, or be a new one each epoch, behind an unchanging sampler.
    same_data = first.samples[:1] == second.samples[:1] or (
        first.epoch.shuffled and first.epoch.dataset == second.epoch.dataset
    )
    return same_indices and same_data and first.order.num_batches > 1
