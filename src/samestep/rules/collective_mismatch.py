"""Ranks disagree on which collective comes next."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

from samestep.analysis import branches, collectives
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Candidate, Finding, at, unlabelled
from samestep.outcomes import Passed, Result
from samestep.recording import names
from samestep.recording.events import Collective, ModuleCall
from samestep.rules.phrases import gap_note, per_shard, rank_list, some, subjects
from samestep.rules.rule import Occasion, Rule


def check(evidence: Evidence) -> Iterator[Result]:
    mismatch = evidence.agreement.mismatch
    if mismatch is None:
        yield Passed()
        return
    present = {rank: call for rank, call in mismatch.calls.items() if call}
    blamed = [rank for rank in mismatch.calls if rank not in present] or _deviant(evidence, present)
    finding = Finding(
        RULE.cause,
        _message(present, blamed),
        step=mismatch.step,
        ranks=tuple(blamed),
        subjects=subjects([*(call.subject for call in present.values()), *(call.kind for call in present.values())]),
        notes=(_consequence(mismatch),),
    )
    calls, in_backward = _calls_made(mismatch, blamed)
    if lengths := _unequal_epoch_lengths(evidence):
        sites = evidence.first_epoch[0].epoch.sites
        loop = [(site, "ends sooner on some ranks") for site in sites[-1:]]
        yield replace(
            finding,
            variant="epoch-length",
            locations=at(*calls[:1], *loop, *in_backward[:1], *calls[1:], *unlabelled(sites)),
            notes=(*finding.notes, f"batches in an epoch: {per_shard(lengths)}"),
            help="give every rank the same number of batches",
        )
    else:
        yield replace(
            finding,
            locations=at(*_branch(evidence, mismatch, blamed[0]), *calls, *in_backward),
            help="make every rank issue the same collectives in the same order, whatever its own data or rank",
        )


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    """ZeRO fills its buckets as the gradients arrive, so the all-reduce itself looks sound."""
    first = gap.ranks[0].arrivals
    for rank, update in enumerate(gap.ranks):
        displaced = [
            name for pair in zip_longest(first, update.arrivals) if pair[0] != pair[1] for name in pair if name
        ]
        if displaced and set(gap.names) <= set(displaced):
            layers = set(map(names.module_of, displaced))
            calls = [call.site for call in evidence.ranks[rank].of(ModuleCall) if call.module in layers]
            return Finding(
                RULE.cause,
                f"{rank_list([0, rank])} compute the gradients of {some(gap.names)} in different orders",
                step=gap.step,
                ranks=(rank,),
                subjects=subjects(gap.names),
                locations=at(*unlabelled(calls), (evidence.backward_site(gap.step), "reduces them as they arrive")),
                notes=("different tensors are then averaged with each other, and nothing hangs", gap_note(gap)),
                help="call the same layers in the same order on every rank",
                variant="gradient-order",
            )
    return None


def _message(present: dict[int, Collective], blamed: list[int]) -> str:
    usual = next((call for rank, call in present.items() if rank not in blamed), next(iter(present.values())))
    does = f"calls {_describe(present[blamed[0]])}" if blamed[0] in present else "has finished"
    others = [rank for rank, call in present.items() if _describe(call) == _describe(usual)]
    verb = "call" if len(others) > 1 else "calls"
    return f"{rank_list(blamed[:1])} {does} while {rank_list(others)} {verb} {_describe(usual)}"


def _consequence(mismatch: collectives.Mismatch) -> str:
    calls = [call for call in mismatch.calls.values() if call]
    completes = len(calls) == len(mismatch.calls) and not collectives.conflicts(calls)
    if completes and any(call.subject for call in calls):
        return "the sizes match, so nothing hangs: different tensors are averaged with each other"
    return "on a real run this hangs until the process group times out, or aborts on the wrong rank"


def _calls_made(mismatch: collectives.Mismatch, blamed: list[int]) -> tuple[list[Candidate], list[Candidate]]:
    """The script's own calls, and apart from them those of a backward pass, which is never the cause."""
    by_script: list[Candidate] = []
    in_backward: list[Candidate] = []
    for rank in [*blamed, *mismatch.calls]:
        if call := mismatch.calls[rank]:
            (in_backward if call.in_backward else by_script).append((call.site, f"rank {rank}: {_describe(call)}"))
    return by_script, in_backward


def _branch(evidence: Evidence, mismatch: collectives.Mismatch, blamed: int) -> list[Candidate]:
    """Where the ranks' ways parted."""
    skipped = branches.skipped_call(evidence.recording, mismatch, blamed, evidence.code)
    if skipped is None:
        return []
    return [
        (skipped.site, f"rank {skipped.made_by} calls {skipped.what} here, and rank {skipped.skipped_by} does not"),
        (skipped.branch, "is not decided alike on all ranks"),
    ]


def _describe(call: Collective) -> str:
    if call.kind == "barrier":
        return call.kind
    if call.kind in ("send", "recv"):
        return f"send to rank {call.members[1]}" if call.kind == "send" else f"recv from rank {call.members[0]}"
    return f"{call.kind} of {call.subject or f'{call.size} {call.dtype} values'}"


def _deviant(evidence: Evidence, calls: dict[int, Collective]) -> list[int]:
    """The minority or, in a tie, the rank whose call is the least like its earlier ones."""
    odd = collectives.odd_ones({rank: (_describe(call), call.group) for rank, call in calls.items()})
    if 0 < len(odd) < len(calls):
        return odd

    def times_made_before(rank: int) -> int:
        last = calls[rank]
        earlier = (call for call in evidence.ranks[rank].of(Collective) if call.number < last.number)
        return sum((call.site, _describe(call)) == (last.site, _describe(last)) for call in earlier)

    return [min(calls, key=lambda rank: (times_made_before(rank), rank))]


def _unequal_epoch_lengths(evidence: Evidence) -> list[int]:
    passes = evidence.first_epoch
    lengths = [entry.order.num_batches if entry.order else len(entry.fetches) for entry in passes]
    known = all(entry.order for entry in passes) or any(entry.ended for entry in passes)
    return lengths if known and len(set(lengths)) > 1 else []


RULE: Rule = Rule(
    "collective-mismatch",
    50,
    "collectives",
    check,
    explain,
    occasions=Occasion.CHECK | Occasion.OTHER_MODEL | Occasion.PAUSE | Occasion.STANDSTILL,
    parts_the_ranks=True,
)
