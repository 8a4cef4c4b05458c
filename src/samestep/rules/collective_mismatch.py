"""Ranks disagree on which collective comes next."""

from collections.abc import Iterator

from samestep.analysis import branches, collectives, samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.recording.events import Collective, Site
from samestep.rules.phrases import per_shard, rank_list, subjects


def check(evidence: Evidence) -> Iterator[Finding]:
    mismatch = evidence.mismatch
    if mismatch is None:
        return
    calls = mismatch.calls
    present = {rank: call for rank, call in calls.items() if call}
    blamed = [rank for rank in calls if rank not in present] or _deviant(evidence, present)
    silent = len(present) == len(calls) and len({collectives.signature(call) for call in present.values()}) == 1
    usual = next((call for rank, call in present.items() if rank not in blamed), next(iter(present.values())))
    own = calls[blamed[0]]
    does = f"calls {_describe(own)}" if own else "has finished"
    others = rank_list(rank for rank, call in present.items() if _describe(call) == _describe(usual))
    yield Finding(
        "collective-mismatch",
        f"{rank_list(blamed[:1])} {does} while {others} {'call' if 'and' in others else 'calls'} {_describe(usual)}",
        step=mismatch.step,
        ranks=tuple(blamed),
        subjects=subjects([*(call.subject for call in present.values()), *(call.kind for call in present.values())]),
        locations=at(*_places(evidence, mismatch, blamed)),
        notes=(
            "the sizes match, so nothing hangs: different tensors are averaged with each other"
            if silent and any(call.subject for call in present.values())
            else "on a real run this hangs until the process group times out, or aborts on the wrong rank",
            *_epoch_lengths(evidence),
        ),
        help="give every rank the same number of batches, or wrap the loop in DDP's join()"
        if _epoch_lengths(evidence)
        else "make every rank issue the same collectives in the same order, whatever its own data or rank",
    )


def _places(evidence: Evidence, mismatch: collectives.Mismatch, blamed: list[int]) -> list[tuple[Site | None, str]]:
    """Where the ranks' ways parted, and the calls that they made. A backward pass is never the cause, so it is last."""
    calls = [(rank, call) for rank in [*blamed, *mismatch.calls] if (call := mismatch.calls[rank])]
    own = [(call.site, f"rank {rank}: {_describe(call)}") for rank, call in calls if not call.in_backward]
    late = [(call.site, f"rank {rank}: {_describe(call)}") for rank, call in calls if call.in_backward]
    if _epoch_lengths(evidence):
        epoch = samples.first_epoch(evidence.ranks.ranks)[0].epoch
        loop = [(site, "ends sooner on some ranks") for site in epoch.sites[-1:]]
        return [*own[:1], *loop, *late[:1], *own[1:], *((site, "") for site in epoch.sites)]
    skipped = branches.skipped_call(evidence.ranks, mismatch, blamed[0], evidence.code)
    if skipped is None:
        return own + late
    made = (skipped.site, f"rank {skipped.made_by} calls {skipped.what} here, and rank {skipped.skipped_by} does not")
    branch = (skipped.branch, "is not decided alike on all ranks")
    return [made, branch, *own, *late]


def _describe(call: Collective) -> str:
    if call.kind == "barrier":
        return call.kind
    return f"{call.kind} of {call.subject or f'{call.size} {call.dtype} values'}"


def _deviant(evidence: Evidence, calls: dict[int, Collective]) -> list[int]:
    """The minority or, in a tie, the rank whose call is the least like its earlier ones."""
    odd = collectives.odd_ones({rank: (_describe(call), call.group) for rank, call in calls.items()})
    if 0 < len(odd) < len(calls):
        return odd

    def habit(rank: int) -> int:
        earlier = (c for c in evidence.ranks.ranks[rank].of(Collective) if c.number < calls[rank].number)
        return sum((c.site, _describe(c)) == (calls[rank].site, _describe(calls[rank])) for c in earlier)

    return [min(calls, key=lambda rank: (habit(rank), rank))]


def _epoch_lengths(evidence: Evidence) -> list[str]:
    found = samples.first_epoch(evidence.ranks.ranks)
    lengths = [entry.order.num_batches if entry.order else len(entry.fetches) for entry in found]
    known = all(entry.order for entry in found) or any(entry.ended for entry in found)
    return [f"batches in an epoch: {per_shard(lengths)}"] if known and len(set(lengths)) > 1 else []
