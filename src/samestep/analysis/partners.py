"""Whether ranks with different slices of a layer need the same samples. A layer that gathers their rows does not."""

import math

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.recording.events import Usage
from samestep.recording.reader import Process


def gather_their_rows(evidence: Evidence) -> bool | None:
    """From how many rows the sliced layers get for each sample, against one device. None if none was seen at work."""
    if evidence.one is None:
        return None
    sliced = {name for name in evidence.split.slices[0] if not _is_whole(evidence, name)}
    theirs, own = _rows_for_each_sample(evidence.first), _rows_for_each_sample(evidence.one)
    compared = sliced & theirs.keys() & own.keys()
    if not compared:
        return None
    return all(theirs[name] > own[name] and not math.isclose(theirs[name], own[name]) for name in compared)


def _is_whole(evidence: Evidence, name: str) -> bool:
    pieces = {slices[name] for slices in evidence.split.slices if name in slices}
    return len(pieces) == 1


def _rows_for_each_sample(process: Process) -> dict[str, float]:
    num_samples = sum(samples.first_step_rows(process)[:1])
    made = (usage for usage in process.of(Usage) if usage.how == "made")
    return {usage.weight: usage.length / num_samples for usage in made} if num_samples else {}
