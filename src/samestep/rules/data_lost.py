"""Some samples are never read."""

from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import samples
from samestep.analysis.coverage import coverage
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Pipeline
from samestep.recording.reader import Process
from samestep.rules.rule import NO_LOADER, NO_REFERENCE, Rule

RANDOM_MARGIN = 0.75  # a sampler that draws with replacement covers a different share each time
LOST = "samples that no rank reads"


def check(evidence: Evidence) -> Iterator[Result]:
    if len(evidence.readers) == 1:
        yield Passed()  # towers cut up batches that one loader has read
    elif evidence.first.of(Pipeline):
        yield from _in_pipelines(evidence)
    elif not evidence.first_epoch:
        yield Skipped(LOST, NO_LOADER)
    else:
        for passes in [evidence.first_epoch, *samples.read_alongside(evidence.readers)]:
            yield _in_passes(evidence, passes)
        for passes in samples.later_passes(evidence.readers):
            result = _in_passes(evidence, passes)
            if isinstance(result, Finding) and result.severity == "error":
                yield result


def _in_pipelines(evidence: Evidence) -> Iterator[Result]:
    on_one_device = evidence.one.of(Pipeline) if evidence.one else []
    if not on_one_device:
        yield Skipped(LOST, NO_REFERENCE)
    for theirs, own in zip(evidence.first.of(Pipeline), on_one_device):
        together, alone = theirs.num_distinct, own.num_distinct
        if together is None or alone is None or str(theirs.site) != str(own.site):
            yield Skipped(LOST, "the input pipeline could not be read to its end")
        elif alone - together < min(theirs.batch_size, alone / 2):
            yield Passed("sharding")
        else:
            yield Finding(
                RULE.cause,
                f"an epoch reads {together} of the {alone} samples that one device reads",
                step=1,
                ranks=evidence.all_ranks,
                locations=at((theirs.site, "spreads the pipeline over the replicas")),
                help="shard by the number of input pipelines: the replicas of one machine all read from one",
            )


def _in_passes(evidence: Evidence, passes: list[samples.Pass]) -> Result:
    if samples.is_sliced(evidence.readers, passes[0].epoch.key):
        return Passed()  # every rank reads all that one device does
    if evidence.one is None:
        return Skipped(LOST, NO_REFERENCE)
    cover = coverage(passes, evidence.readers, evidence.one)
    if cover is None or cover.on_one_device is None:
        return Skipped(LOST, "the samples of a whole epoch could not be listed")
    together, alone = cover.on_all_ranks.num_distinct, cover.on_one_device.num_distinct
    num_lost = alone - together
    if num_lost <= 0 or (cover.on_one_device.num_repeats and together > RANDOM_MARGIN * alone):
        return Passed()
    epoch = passes[0].epoch
    finding = Finding(
        RULE.cause,
        f"an epoch reads {together} of the {alone} samples that one device reads",
        step=epoch.step,
        ranks=evidence.all_ranks,
        locations=at(*unlabelled(epoch.sites)),
    )
    if cover.is_a_remainder(num_lost, of=alone):
        return replace(finding, severity="note")
    return replace(
        finding,
        notes=_cut_beforehand(passes[0], evidence.one),
        help="split the data once: by hand or with a distributed sampler, with a share for every sample",
    )


def _cut_beforehand(on_rank: samples.Pass, one: Process) -> tuple[str, ...]:
    size, alone = on_rank.epoch.dataset_size, samples.find_pass(one, on_rank.epoch.key)
    if size and alone and (alone.epoch.dataset_size or 0) > size:
        return (f"each rank's dataset holds only {size} samples to begin with",)
    return ()


RULE: Rule = Rule("data-lost", 100, "sharding", check)
