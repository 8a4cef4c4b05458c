"""Rows meet the wrong partners."""

from collections.abc import Iterator

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording.events import Collective, Fetch, Input, Op
from samestep.rules.phrases import gap_note, outcome, proof, subjects


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _cut_differently(evidence)
    yield from _groups_dealt_apart(evidence)


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    if evidence.parting is None or evidence.parting.step != gap.step:
        return None
    return _wrong_offsets(evidence, gap) or _wrong_axis(evidence, gap)


def _cut_differently(evidence: Evidence) -> Iterator[Finding]:
    what_if = evidence.what_ifs.get("hand_over")
    if what_if is None:
        return
    pairs = [pair for pair in samples.side_by_side(evidence.ranks.ranks, evidence.one, Input) if pair[1]]
    in_step = [(shards[0], own.match) for shards, own in pairs if own and own.step == what_if.step]
    odd = next((entry for entry, match in in_step if match == "misaligned"), None)
    first = next((entry for entry, _ in in_step if entry.to_model), None)
    yield Finding(
        "rows-misaligned",
        "two tensors of one batch are dealt to the ranks in different ways, so their rows no longer belong together",
        "error" if what_if.closed or evidence.is_settled else "warning",
        step=what_if.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(what_if.names),
        locations=at(
            (odd.cut_at if odd else None, "takes other rows"),
            (first.cut_at if first else None, "takes the model's input"),
            (odd.site if odd else None, "they meet here"),
        ),
        notes=(outcome("pairing the rows as the ranks did in the 1-rank run too", what_if, evidence.is_settled),),
        help="cut every tensor of the batch with the same indices",
        confirmed=what_if.closed or evidence.is_settled,
    )


def _groups_dealt_apart(evidence: Evidence) -> Iterator[Finding]:
    what_if = evidence.what_ifs.get("row_order")
    if what_if is None:
        return
    found = samples.first_epoch(evidence.ranks.ranks)
    dealt = ", ".join(map(str, found[0].order.indices[:4])) if found[0].order else ""
    loss = next(iter(evidence.first.of(Op, what_if.step)), None)
    yield Finding(
        "rows-misaligned",
        "the loss depends on which rows are neighbours, and the ranks hold them in another order than one device",
        step=what_if.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(what_if.names),
        locations=at(
            (
                found[0].epoch.sites[0] if found[0].epoch.sites else None,
                f"gives rank 0 the samples {dealt}, ..." if dealt else "",
            ),
            (loss.site if loss else None, "makes the loss"),
            *((site, "") for site in found[0].epoch.sites),
        ),
        notes=(proof("giving the 1-rank run the ranks' order", what_if.before, what_if.after),),
        help="deal whole groups to each rank: make a group one sample of the dataset, or shard the groups' numbers",
        confirmed=True,
    )


def _wrong_offsets(evidence: Evidence, gap: Gap) -> Finding | None:
    parting, what_if = evidence.parting, evidence.what_ifs.get("offsets")
    if parting is None or parting.positions is None or what_if is None or not what_if.closed:
        return None
    gathers = [c for c in evidence.first.of(Collective, gap.step) if c.kind == "all_gather" and "float" in c.dtype]
    rows = parting.positions.shards[0].output.shape[0]
    return Finding(
        "rows-misaligned",
        "every rank numbers its rows from 0, though they stand for later rows of the whole",
        step=gap.step,
        ranks=tuple(range(1, evidence.world_size)),
        subjects=subjects([parting.positions.reference.name, *gap.names]),
        locations=at(
            (parting.positions.reference.site, "is the same on every rank"),
            (gathers[0].site if gathers else None, "puts each rank's rows after those of the ranks before it"),
        ),
        notes=(gap_note(gap), proof("adding each rank's offset", what_if.before, what_if.after)),
        help=f"add the number of rows that earlier ranks hold, here rank * {rows}",
        confirmed=True,
    )


def _wrong_axis(evidence: Evidence, gap: Gap) -> Finding | None:
    """Towers that each hold every sample of the loader's batch, and a part of another axis."""
    fetch = evidence.first.last(Fetch, gap.step)
    if fetch is None or any(call.kind == "all_gather" for call in evidence.first.of(Collective, gap.step)):
        return None
    count = len(fetch.samples)
    for shards, own in samples.side_by_side(evidence.ranks.ranks, evidence.one, Input):
        if own is None or own.step != gap.step or not own.to_model or own.match != "equal":
            continue
        shape, whole = shards[0].blob.shape, own.blob.shape
        cut = [axis for axis, sizes in enumerate(zip(shape, whole)) if sizes[0] != sizes[1]]
        uncut = [axis for axis, sizes in enumerate(zip(shape, whole)) if sizes == (count, count)]
        all_here = evidence.world_size == 1 or samples.is_sliced(evidence.ranks.ranks, fetch.key)
        if len(cut) != 1 or not uncut or whole[cut[0]] == count or not all_here:
            return None
        parting = evidence.parting
        return Finding(
            "rows-misaligned",
            f"the batch is split along axis {cut[0]} of {list(whole)}, "
            f"but its {count} samples lie along axis {uncut[0]}",
            step=gap.step,
            ranks=tuple(range(evidence.world_size)),
            subjects=subjects([parting.pair.reference.module if parting else "", *gap.names]),
            locations=at(
                (shards[0].cut_at or shards[0].site, f"gives each device shape {list(shape)}"),
                (parting.pair.reference.site if parting else None, "needs the whole of that axis"),
                (evidence.landmark("wrap"), ""),
            ),
            notes=(gap_note(gap),),
            help="split along the samples' axis: pass the batch with the samples first, and transpose inside the model",
        )
    return None
