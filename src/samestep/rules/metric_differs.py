"""An evaluation's score depends on the world size: padded, never reduced, or summed."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from samestep.analysis import coverage, samples, scores
from samestep.analysis.evidence import Evidence
from samestep.analysis.scores import Difference
from samestep.experiments import reach, scoring
from samestep.findings import Candidate, Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import (
    Backward,
    Collective,
    Epoch,
    EpochEnd,
    Fetch,
    Input,
    Read,
    Site,
)
from samestep.recording.reader import Process
from samestep.rules.phrases import subjects
from samestep.rules.rule import NO_REFERENCE, NOT_FOLLOWED, Rule

TOPIC = "scores"
OTHER_SCALE = 1.5  # a shard's own mean is the whole set's, give or take less than this factor
SAME_FACTOR = 0.02
SAME_ON_RANKS = 1e-6  # they read one reduced float32
SAME_SCORE = 1e-5  # one device adds the samples up in another order
Scores = dict[tuple[Site | None, int], float]  # by line, and by count on that line


def check(evidence: Evidence) -> Iterator[Result]:
    if evidence.one is None or not evidence.compared:
        yield Skipped(TOPIC, NO_REFERENCE)
        return
    later = reach.furthest(evidence)
    padded = (_padding(later, later.one, *entry) for entry in _padded_evaluations(later) if later.one)
    yield from itertools.islice(filter(None, padded), 1)
    yield from itertools.islice(_left_out(later), 1)
    yield _reported_scores(evidence)


def _left_out(evidence: Evidence) -> Iterator[Finding]:
    """The reference scores the samples that the ranks read, so its numbers cannot show those that none did."""
    evaluated = (call.key for calls in scores.evaluations(evidence.first).values() for call in calls)
    training = set(evidence.first.training_passes())
    for key in (key for key in dict.fromkeys(evaluated) if key not in training):
        passes = samples.passes(evidence.readers, key)
        alone = samples.find_pass(evidence.one, key) if evidence.one else None
        counts = coverage.distinct_indices(passes, alone) if alone else None
        if counts and counts[0] < counts[1] and passes[0].epoch.step < evidence.agreement.sound_until:
            yield Finding(
                RULE.cause,
                f"the evaluation reads {counts[0]} of the {counts[1]} samples that one device scores",
                "warning",
                step=passes[0].epoch.step,
                ranks=evidence.all_ranks,
                locations=at(*unlabelled(passes[0].epoch.sites)),
                help="give every sample to one rank, and evaluate on all of them. A rank that does so alone needs all",
                variant="left-out",
            )


def _reported_scores(evidence: Evidence) -> Result:
    if not evidence.follows_outputs:
        return Skipped(TOPIC, NOT_FOLLOWED)
    later = reach.furthest(evidence)
    steps = scoring.comparable_steps(later)
    if not steps:
        return Skipped(TOPIC, reach.not_reached(evidence)) if reach.was_stopped(later) else Passed()
    if all(steps.values()):
        return Skipped(TOPIC, f"the evaluation before step {min(steps)} could not be compared: {steps[min(steps)]}")
    suspects, num_compared = scoring.differences(later)
    found = scoring.TELL_SCORES.result(evidence)
    if not num_compared:
        return Skipped(TOPIC, "the script printed or logged no number after its evaluation")
    if suspects and (found is None or found.failure):
        return Skipped(TOPIC, found.failure if found else "the check ended before they were looked into")
    return _other_score(later, found) if found and found.wrong else Passed(TOPIC)


def _other_score(evidence: Evidence, found: scoring.Scores) -> Finding:
    by_number: dict[Hashable, list[Difference]] = defaultdict(list)
    for entry in found.wrong:
        by_number[entry.place[1:]].append(entry)
    times = max(by_number.values(), key=lambda entries: min(map(_times_off, entries)))
    entry, step = times[0], times[0].place.step
    is_one_figure = len({number.text for number in entry.by_rank.values()}) == 1
    is_mis_scaled = found.is_certain and is_one_figure and min(map(_times_off, times)) >= OTHER_SCALE
    is_summed = math.isclose(entry.on_ranks.value, evidence.world_size * entry.alone.value, rel_tol=SAME_FACTOR)
    return Finding(
        RULE.cause,
        f"{entry.alone.label or 'a score'} is {entry.on_ranks.text}, and {entry.alone.text} on one device",
        "error" if is_mis_scaled else "warning",
        step=step,
        ranks=tuple(entry.by_rank),
        subjects=subjects([entry.alone.label]),
        locations=at(*_lines(evidence, entry, is_summed)),
        notes=("both evaluated the same weights on the same samples",),
        help="all_reduce the sum over the samples and their count, and divide one by the other",
        variant="summed" if is_summed else "shard",
    )


def _lines(evidence: Evidence, entry: Difference, is_summed: bool) -> list[Candidate]:
    step = entry.place.step
    calls = [call for call in evidence.first.of(Collective, step) if not call.in_backward and call.is_reduction]
    keys = {call.key for call in scores.evaluations(evidence.first).get(step, [])}
    loader = next((epoch.sites[0] for epoch in evidence.first.of(Epoch) if epoch.key in keys and epoch.sites), None)
    return [
        (calls[0].site if calls and is_summed else None, "sums it over the ranks"),
        (next(iter(entry.place.sites), None), "reports it"),
        (loader, "gives each rank its samples"),
    ]


def _times_off(entry: Difference) -> float:
    if not math.isfinite(entry.on_ranks.value):
        return math.inf
    small, large = sorted((abs(entry.on_ranks.value), abs(entry.alone.value)))
    return large / small if small else 1.0  # a shard may score nothing by chance


def _padded_evaluations(evidence: Evidence) -> Iterator[tuple[EpochEnd, list[samples.Pass]]]:
    training = set(evidence.first.training_passes())
    for end in evidence.first.of(EpochEnd):
        passes = samples.passes(evidence.readers, end.key)
        on_all_ranks = len(passes) >= max(2, len(evidence.readers))
        if end.key in training or not on_all_ranks or end.step >= evidence.agreement.sound_until:
            continue
        indices, size = _indices(passes), passes[0].epoch.dataset_size or 0
        if size < len(indices) < 2 * size and len(set(indices)) == size:
            yield end, passes


def _indices(passes: list[samples.Pass]) -> list[int]:
    return [index for entry in passes if entry.order for index in entry.order.indices.tolist()]


def _padding(evidence: Evidence, one: Process, end: EpochEnd, passes: list[samples.Pass]) -> Finding | None:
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
    changed = _changed([_scores(rank, end.key, shared_only=True) for rank in evidence.readers], _scores(one, end.key))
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


RULE: Rule = Rule("metric-differs", 250, TOPIC, check, experiments=(reach.REACH, scoring.TELL_SCORES))
