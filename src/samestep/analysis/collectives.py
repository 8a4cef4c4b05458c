"""Lines up the ranks' collectives: where they disagree, who waits, and whether the values arrived."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from samestep.recording.events import HALF_EPSILONS, Awaits, Collective, Completed, End, Failure, Transfer
from samestep.recording.reader import Process, Recording

SIZED = ("all_reduce", "broadcast", "reduce", "reduce_scatter")
NUM_RECENT = 8  # a rank cannot get far ahead of one that waits for it
SUM_FLOOR = 1e-4  # a float32 checksum adds up millions of values
ROUNDINGS_PER_RANK = 4  # in half precision


@dataclass(frozen=True)
class Mismatch:
    """What each rank did in place of one shared call. None means that it had finished the script."""

    calls: dict[int, Collective | None]

    @property
    def step(self) -> int:
        return min(call.step for call in self.calls.values() if call)


@dataclass(frozen=True)
class Corruption:
    """A call whose result is not what its inputs make."""

    call: Collective
    ranks: list[int]  # those that got it wrong
    how: str

    @property
    def step(self) -> int:
        return self.call.step


def rounds(recording: Recording) -> list[dict[int, Collective]]:
    """For each collective, the ranks that entered it."""
    found: dict[tuple[str, int], dict[int, Collective]] = defaultdict(dict)
    for rank in recording.ranks:
        number = rank.start.rank
        for call in rank.of(Collective):
            found[call.group, call.number][number] = call
    return sorted(found.values(), key=lambda calls: min(call.step for call in calls.values()))


def pending(rank: Process) -> Collective | None:
    """The call that a rank waits in. A send or a receive counts as a collective of its two ranks."""
    if (wait := rank.last(Awaits)) and wait.index is not None:
        call = _as_call(rank, rank.of(Transfer)[wait.index])
        return call and replace(call, step=wait.step, site=wait.site)
    calls = rank.of(Collective)
    return calls[-1] if len(calls) > len(rank.of(Completed)) else None


def _as_call(rank: Process, transfer: Transfer) -> Collective | None:
    if transfer.peer is None:
        return None
    ends = (rank.start.rank, transfer.peer) if transfer.sends else (transfer.peer, rank.start.rank)
    kind = "send" if transfer.sends else "recv"
    group = f"{transfer.group} from {ends[0]} to {ends[1]}"
    return Collective(transfer.step, group, ends, transfer.number, kind, transfer.size, transfer.dtype, transfer.site)


def _entered(rank: Process) -> list[Collective]:
    return [*rank.of(Collective), *filter(None, (_as_call(rank, transfer) for transfer in rank.of(Transfer)))]


def at_rest(recording: Recording) -> bool:
    """Whether every rank has ended or sits in a collective. One that is merely slow has done neither."""
    return all(rank.of(End) or pending(rank) for rank in recording.ranks)


def is_finishing(recording: Recording) -> bool:
    """Whether a rank is about to leave its call: another has already left it, or all its members have come."""
    done = {(call.group, call.number) for rank in recording.ranks for call in rank.of(Completed)[-NUM_RECENT:]}
    waiting = list(filter(None, map(pending, recording.ranks)))
    return any((call.group, call.number) in done for call in waiting) or _one_has_all_members(waiting, recording)


def deadlocked(recording: Recording) -> bool:
    """Whether all ranks wait, and no call has all its members."""
    waiting = list(filter(None, map(pending, recording.ranks)))
    if any(transfer.peer is None for transfer in recording.everywhere(Transfer)):
        return False  # a receive from any rank may yet take a send
    return len(waiting) == len(recording.ranks) and not _one_has_all_members(waiting, recording)


def _one_has_all_members(calls: list[Collective], recording: Recording) -> bool:
    entered = {(rank.start.rank, call.group, call.number) for rank in recording.ranks for call in _entered(rank)}
    return any(all((member, call.group, call.number) in entered for member in call.members) for call in calls)


def signature(call: Collective) -> tuple[str, int, str]:
    return (call.kind, call.size, call.dtype) if call.kind in SIZED or call.equal_sizes else (call.kind, 0, "")


def conflicts(calls: list[Collective]) -> bool:
    return len(set(map(signature, calls))) > 1


def first_mismatch(recording: Recording) -> Mismatch | None:
    """Calls that cannot complete together, or that silently mix different tensors."""
    finished = {rank.start.rank for rank in recording.ranks if (end := rank.last(End)) and end.reason == "finished"}
    for calls in rounds(recording):
        subjects = {call.subject for call in calls.values() if call.subject and call.kind == "all_reduce"}
        if conflicts(list(calls.values())) or len(subjects) > 1:
            return Mismatch(dict(calls))
        if absent := finished.intersection(next(iter(calls.values())).members) - set(calls):
            return Mismatch({**calls, **dict.fromkeys(absent)})
    if unanswered := _unanswered_receive(recording, finished):
        return unanswered
    if recording.ranks and deadlocked(recording):
        return Mismatch({rank.start.rank: pending(rank) for rank in recording.ranks})
    return None


def _unanswered_receive(recording: Recording, finished: set[int]) -> Mismatch | None:
    for call in (call for call in map(pending, recording.ranks) if call and call.kind == "recv"):
        sender, receiver = call.members
        sent = (entry for rank in recording.ranks if rank.start.rank == sender for entry in _entered(rank))
        if sender in finished and not any((entry.group, entry.number) == (call.group, call.number) for entry in sent):
            return Mismatch({receiver: call, sender: None})
    return None


def waiting_in_conflict(recording: Recording) -> bool:
    """A quick test, for a run in progress: some rank waits in a call that another has contradicted."""
    for call in filter(None, map(pending, recording.ranks)):
        recent = [other for rank in recording.ranks for other in rank.of(Collective)[-NUM_RECENT:]]
        if conflicts([other for other in recent if (other.group, other.number) == (call.group, call.number)]):
            return True
    return False


def stalled(recording: Recording) -> dict[int, Collective]:
    """The call that every rank entered alike and none left, if there is one."""
    waiting = {rank.start.rank: call for rank in recording.ranks if (call := pending(rank)) and not rank.of(Failure)}
    alike = len({(call.group, call.number, signature(call)) for call in waiting.values()}) == 1
    return waiting if alike and len(waiting) == recording.world_size else {}


def describe_waiting(recording: Recording) -> str:
    return "; ".join(
        f"rank {rank.start.rank} waits in {call.kind} at {call.site}"
        for rank in recording.ranks
        if (call := pending(rank))
    )


def first_corruption(recording: Recording) -> Corruption | None:
    results = {
        (rank.start.rank, done.group, done.number): done for rank in recording.ranks for done in rank.of(Completed)
    }
    for calls in rounds(recording):
        first = next(iter(calls.values()))
        done = {rank: results[key] for rank in calls if (key := (rank, first.group, first.number)) in results}
        if len(done) < len(first.members) or conflicts(list(calls.values())):
            continue
        sent = [calls[member] for member in first.members]
        for wrong, how in _tests(sent, done):
            if wrong:
                return Corruption(first, wrong, how)
    return None


def _tests(sent: list[Collective], done: dict[int, Completed]) -> Iterator[tuple[list[int], str]]:
    """For each test that a call of this kind allows: the ranks that fail it, and what that means."""
    kind, digests = sent[0].kind, tuple(call.digest for call in sent)
    if kind == "all_reduce":
        yield _wrong_sums(sent, done), "is not the sum of what the ranks sent"
        yield odd_ones({rank: result.digests for rank, result in done.items()}), "is not the same on all ranks"
    if kind == "all_gather" and all(digests):
        yield [rank for rank, result in done.items() if result.digests != digests], "is not what the ranks sent"
    if kind == "broadcast" and all(digests):
        yield [rank for rank, result in done.items() if result.digests[0] not in digests], "is not what was sent"


def sum_tolerance(dtype: str, num_ranks: int) -> float:
    """What rounding can do to a checksum, as a share of the size of what was sent."""
    return max(SUM_FLOOR, ROUNDINGS_PER_RANK * num_ranks * HALF_EPSILONS.get(dtype, 0))


def _wrong_sums(sent: list[Collective], done: dict[int, Completed]) -> list[int]:
    checksums = [call.checksum for call in sent if call.checksum is not None]
    if len(checksums) < len(sent) or sent[0].reduction not in ("sum", "avg") or "float" not in sent[0].dtype:
        return []
    stacked = np.array(checksums, np.float64) / (len(sent) if sent[0].reduction == "avg" else 1)
    if not np.isfinite(stacked).all():
        return []
    limit = sum_tolerance(sent[0].dtype, len(sent)) * (
        np.linalg.norm(stacked, axis=1).sum() + sum(call.magnitude for call in sent)
    )

    def is_wrong(checksum: np.ndarray) -> bool:
        error = np.linalg.norm(checksum - stacked.sum(0))
        if not np.isfinite(error):
            return sent[0].dtype != "float16"  # which may overflow honestly
        return bool(error > limit)

    return [rank for rank, result in done.items() if result.checksum is not None and is_wrong(result.checksum)]


def odd_ones(values: Mapping[int, Hashable]) -> list[int]:
    """The ranks outside the majority, or all of them if they differ and there is none."""
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for rank, value in values.items():
        groups[value].append(rank)
    largest = max(groups.values(), key=len, default=[])
    return sorted(rank for rank in values if rank not in largest or 2 * len(largest) <= len(values))
