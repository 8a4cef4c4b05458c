"""The same order in every epoch."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Epoch
from samestep.rules.rule import NO_LOADER, Rule

TOPIC = "epoch order"
MIN_SAMPLES = 8  # fewer could come in the same order by chance


def check(evidence: Evidence) -> Iterator[Result]:
    by_rank = [pair for rank in evidence.readers if (pair := samples.two_epochs(rank))]
    if len(by_rank) < len(evidence.readers):
        why = "only one epoch seen" if evidence.first.training_passes() else NO_LOADER
        yield Skipped("epoch order and the end of an epoch", why)
    elif all(_repeats(*pair) for pair in by_rank):
        yield _finding(evidence, by_rank[0][0].epoch, by_rank[0][1].epoch)
    else:
        yield Passed(TOPIC)


def _finding(evidence: Evidence, first: Epoch, second: Epoch) -> Finding:
    alone = samples.two_epochs(evidence.one) if evidence.one else None
    one_device_reshuffles = alone is not None and alone[0].order is not None and not _repeats(*alone)
    finding = Finding(
        RULE.cause,
        "the second epoch reads the same batches in the same order as the first",
        "warning",
        step=second.step,
        ranks=evidence.all_ranks,
        locations=at(*unlabelled([first.sampler_site, *reversed(first.sites)])),
        help="shuffle the data, unless its order is meant to be fixed",
    )
    if not first.shuffled and not one_device_reshuffles:
        return finding
    finding = replace(
        finding,
        severity="error",
        locations=at(
            (first.sampler_site, "shuffles by its epoch number, which never changes"),
            *unlabelled(reversed(first.sites)),
        ),
        notes=("one device reshuffles every epoch",) if one_device_reshuffles else (),
        help="let the seed of the shuffle depend on the epoch's number",
    )
    never_told = first.sampler_epoch is not None and first.sampler_epoch == second.sampler_epoch
    return replace(finding, variant="epoch-not-set") if never_told else finding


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


RULE: Rule = Rule("data-order-repeats", 240, TOPIC, check)
