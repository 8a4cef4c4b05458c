"""An evaluation counts padded samples."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import (
    samples,
)
from samestep.analysis.evidence import Evidence
from samestep.findings import Candidate, Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import (
    Backward,
    EpochEnd,
    Fetch,
    Input,
    Read,
    Site,
)
from samestep.recording.reader import Process
from samestep.rules.rule import NO_REFERENCE, Rule

TOPIC = "an evaluation's padded samples"
SAME_ON_RANKS = 1e-6  # they read one reduced float32
SAME_SCORE = 1e-5  # one device adds the samples up in another order
Scores = dict[tuple[Site | None, int], float]  # by line, and by count on that line


def check(evidence: Evidence) -> Iterator[Result]:
    for end, passes in _padded_evaluations(evidence):
        if evidence.one is None:
            yield Skipped(TOPIC, NO_REFERENCE)
            return
        if finding := _finding(evidence, evidence.one, end, passes):
            yield finding
            return
    yield Passed()


def _padded_evaluations(evidence: Evidence) -> Iterator[tuple[EpochEnd, list[samples.Pass]]]:
    training = set(evidence.first.training_passes())
    for end in evidence.first.of(EpochEnd):
        passes = samples.passes(evidence.ranks, end.key)
        on_all_ranks = len(passes) >= max(2, evidence.world_size)
        if end.key in training or not on_all_ranks or end.step >= evidence.agreement.sound_until:
            continue
        indices, size = _indices(passes), passes[0].epoch.dataset_size or 0
        if size < len(indices) < 2 * size and len(set(indices)) == size:
            yield end, passes


def _indices(passes: list[samples.Pass]) -> list[int]:
    return [index for entry in passes if entry.order for index in entry.order.indices.tolist()]


def _finding(evidence: Evidence, one: Process, end: EpochEnd, passes: list[samples.Pass]) -> Finding | None:
    epoch = passes[0].epoch
    counts = f"{len(_indices(passes))} samples, where the dataset has {epoch.dataset_size}"
    pads = [(site, "pads the shards to one length") for site in epoch.sites[:1]]
    finding = Finding(
        RULE.cause,
        f"the evaluation reads {counts}",
        "note",
        step=end.step,
        ranks=evidence.all_ranks,
        locations=at(*pads, *unlabelled(epoch.sites)),
        help="shard without padding, as range(rank, len(dataset), world_size) does, and all_reduce sums and counts",
    )
    if any(entry.skipped for entry in passes):
        return finding  # we cut it short, so its scores say nothing
    changed = _changed([_scores(rank, end.key, shared_only=True) for rank in evidence.ranks], _scores(one, end.key))
    if changed is None:
        return None
    locations = at(*pads, changed, *unlabelled(epoch.sites))
    return replace(finding, message=f"the evaluation counts {counts}", severity="warning", locations=locations)


def _scores(process: Process, key: str, shared_only: bool = False) -> Scores:
    """The numbers that the script reads between the end of a pass and its next batch."""
    after = itertools.dropwhile(lambda event: not (isinstance(event, EpochEnd) and event.key == key), process.events)
    found: Scores = {}
    counts: Counter[Site | None] = Counter()
    for event in itertools.takewhile(lambda event: not isinstance(event, (Fetch, Input, Backward)), after):
        if isinstance(event, Read):
            for value in event.values:
                if event.shared or not shared_only:
                    found[event.site, counts[event.site]] = value
                counts[event.site] += 1
    return found


def _changed(by_rank: list[Scores], alone: Scores) -> Candidate | None:
    """A figure that the ranks share and one device does not. A sum of the ranks' means is N times one mean."""
    for key, value in by_rank[0].items():
        shared = all(math.isclose(scores[key], value, rel_tol=SAME_ON_RANKS) for scores in by_rank if key in scores)
        if not shared or key not in alone:
            continue
        if not any(math.isclose(value, alone[key] * count, rel_tol=SAME_SCORE) for count in (1, len(by_rank))):
            return key[0], f"gets {value:.6g}, and one device {alone[key]:.6g}"
    return None


RULE: Rule = Rule("metric-differs", 250, TOPIC, check)
