"""Counts what each rank did between two updates, to find one that left something out."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import permutations
from typing import Literal

from samestep.analysis.split import Split
from samestep.recording.events import Backward, Collective, End, Fetch, Tally, Transfer, Update
from samestep.recording.reader import Process, Recording


@dataclass(frozen=True)
class Effort:
    batches: int
    backwards: int
    collectives: int
    updated: bool
    over: bool  # the rank got to the end of this step, or of the script


@dataclass(frozen=True)
class Omission:
    step: int
    ranks: list[int]
    what: Literal["update", "batch", "stage"]


def first_skip(recording: Recording) -> Omission | None:
    """The first step at which some ranks let an update or a batch go by."""
    by_rank = [_by_step(rank) for rank in recording.ranks]
    if len(by_rank) < 2:
        return None
    split, stages = Split(recording.ranks), defaultdict(list)  # a pipeline's stages rightly do different amounts
    for rank in range(len(by_rank)):
        stages[split.stage_of(rank)].append(rank)
    for step in sorted(set.intersection(*map(set, by_rank))):
        efforts = [by_step[step] for by_step in by_rank]
        for stage in stages.values():
            alike = [efforts[rank] for rank in stage]
            if found := _missed_an_update(alike):
                return Omission(step, [stage[index] for index in found], "update")
            if found := _dropped_a_batch(alike):
                return Omission(step, [stage[index] for index in found], "batch")
        if found := _stages_that_went_on(recording.ranks, split, step):
            return Omission(step, found, "stage")
    return None


def _stages_that_went_on(ranks: list[Process], split: Split, step: int) -> list[int]:
    """Those that took and returned more micro-batches in a step than a neighbour that had ended it."""

    def count(rank: int, peer: int, sends: bool) -> int:
        return sum(entry.peer == peer and entry.sends == sends for entry in ranks[rank].of(Transfer, step))

    def outran(rank: int, peer: int) -> bool:
        is_ahead = all(count(rank, peer, sends) > count(peer, rank, not sends) for sends in (True, False))
        return is_ahead and bool(ranks[peer].of(Update, step)) and len(ranks[rank].of(Backward, step)) > 1

    return sorted({rank for chain in split.pipelines for rank, peer in permutations(chain, 2) if outran(rank, peer)})


def _missed_an_update(efforts: list[Effort]) -> list[int]:
    updated = [effort for effort in efforts if effort.updated]
    if not updated:
        return []
    usual = min(updated, key=lambda effort: (effort.backwards, effort.batches))

    def missed(effort: Effort) -> bool:
        ended_without_it = effort.backwards >= max(1, usual.backwards) and effort.over and not effort.updated
        went_on_without_it = effort.backwards > usual.backwards and effort.collectives > usual.collectives
        return ended_without_it or went_on_without_it

    return [rank for rank, effort in enumerate(efforts) if missed(effort)]


def _dropped_a_batch(efforts: list[Effort]) -> list[int]:
    # One rank may read for all, so nothing is concluded unless all of them read.
    if not all(effort.batches and effort.updated for effort in efforts):
        return []
    if len({effort.batches for effort in efforts}) == 1:
        return []
    unused = [effort.batches - effort.backwards for effort in efforts]
    return [rank for rank, count in enumerate(unused) if count > min(unused)]


def _by_step(process: Process) -> dict[int, Effort]:
    if tallies := process.of(Tally):
        return {tally.step: Effort(0, tally.backwards, tally.collectives, updated=True, over=True) for tally in tallies}
    training = set(process.training_passes())
    batches = Counter(fetch.step for fetch in process.of(Fetch) if fetch.key in training)
    end = process.last(End)
    finished = end is not None and end.reason == "finished"
    return {
        step: Effort(
            batches[step],
            len(process.of(Backward, step)),
            len(process.of(Collective, step)),
            updated=any(not update.skipped for update in process.of(Update, step)),
            over=finished or bool(process.of(Update, step)),
        )
        for step in {event.step for event in [*process.of(Update), *process.of(Backward)]}
    }
