"""A buffer, moving average or codebook follows the local shard."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from samestep.analysis import doubts, gradients, replicas, samples
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording.events import HALF_EPSILONS, Input, Normalise, Update, Value, WrapperCall
from samestep.recording.reader import Process
from samestep.rules.phrases import gap_note, some, subjects

ROUNDING = 2e-6  # some tens of float32 roundings
MAX_SIBLING_RATIO = 100  # a counter or a mask beside a tensor says nothing of its inputs
# The step, the tensors, how they went wrong, and the ranks at fault.
Parted = tuple[int, dict[str, Value], str, tuple[int, ...]]


def check(evidence: Evidence) -> Iterator[Finding]:
    found = _against_one_device(evidence) or _between_ranks(evidence) or _between_towers(evidence)
    if found:
        step, values, how, ranks = found
        names = list(values)
        update = evidence.first.last(Update, step)
        written = [(value.written_at, f"updates {name}") for name, value in values.items()]
        yield Finding(
            "state-not-synced",
            f"{some(names)} {how}",
            step=step,
            ranks=ranks,
            subjects=subjects(names),
            locations=at(*written) or at((update.site if update else None, "")),
            notes=("DDP's broadcast of buffers does not cure this: it keeps rank 0's value and discards the rest",)
            if evidence.world_size > 1 and evidence.landmark("wrap") and values[names[0]].kind == "buffer"
            else (),
            help="update it once, outside the replicas, from their gathered outputs"
            if evidence.world_size == 1
            else "all_reduce the sums and counts that go into it, then update it the same way on every rank",
        )
    yield from _optimizer_state(evidence)


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    """A running value in a plain variable, which no model holds and so no probe compares."""
    parting = evidence.parting
    if (
        not parting
        or parting.step != gap.step
        or gap.step == evidence.comparisons[0].step
        or not parting.uses_carried_value
    ):
        return None
    op = parting.pair.reference
    return Finding(
        "state-not-synced",
        "a value carried over from earlier steps is different on each shard",
        step=gap.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects([op.module, op.name]),
        locations=at((op.site, "uses it")),
        notes=(gap_note(gap),),
        help="all_reduce what goes into it, then update it the same way on every rank",
    )


def _trained(evidence: Evidence) -> set[str]:
    return {name for rank in evidence.ranks.ranks for update in rank.of(Update) for name in update.gradients}


def _against_one_device(evidence: Evidence) -> Parted | None:
    """The value that the ranks begin a step with, against what one device made of the step before."""
    ranks, reference = evidence.pair
    if reference is None:
        return None
    trained, per_shard_norm, first = _trained(evidence), bool(evidence.first.of(Normalise)), ranks.ranks[0]
    wrong: list[tuple[int, dict[str, Value]]] = []
    for step in (gap.step for gap in evidence.comparisons if gap.step < evidence.finite_until):
        before, updated = replicas.in_use(first, step), replicas.values_at(first, step, "updated")
        after, own_after = replicas.in_use(first, step + 1), replicas.in_use(reference, step + 1)
        own_updated, names = replicas.values_at(reference, step, "updated"), {}
        floors, handed_over = _rounding_floors(own_updated), _was_handed_inputs(reference, step)
        for name, value in after.items():
            copies = [entry.get(name) for entry in (before, updated, own_updated, own_after)]
            if name in trained or value.sharded or (value.kind == "running-statistic" and per_shard_norm):
                continue
            if not all(copy and copy.blob.shape == value.blob.shape for copy in copies):
                continue
            differs = partial(_differs, start=before[name], floor=floors[name])
            # The reference is handed the ranks' value after each update, so either half of the step may be wrong.
            during = differs(updated[name], own_updated[name]) and differs(value, own_updated[name])
            later = differs(value, own_after[name]) and differs(value, own_updated[name])
            writer = own_updated[name] if during else own_after[name]
            # Outside the model, such a reference works on data of its own, and rightly gets another value.
            own_data = handed_over and writer.written_outside
            if (during or later) and (not own_data or _apart_before_broadcast(evidence, step + 1, name)):
                names[name] = writer if writer.written_at else value
        if names and not wrong and _had_other_inputs(evidence, step):
            return None  # later inputs may differ because the state does, but not the first
        if names:
            wrong.append((step, names))
    parted = {drift.step for drift in replicas.drifts(evidence.ranks, "updated", "train")}
    # Rounding can send one sample to another code, once. A fault shows again, or parts the replicas.
    if len(wrong) > 1 or (wrong and parted):
        return (
            *wrong[0],
            "follows a shard, where on one device it follows the whole batch",
            tuple(range(evidence.world_size)),
        )
    return None


def _apart_before_broadcast(evidence: Evidence, step: int, name: str) -> bool:
    calls = [call for rank in evidence.ranks.ranks for call in rank.of(WrapperCall, step)]
    return len({call.buffers[name] for call in calls if name in call.buffers}) > 1


def _had_other_inputs(evidence: Evidence, step: int) -> bool:
    _, reference = evidence.pair
    differs = reference is not None and any(e.match == "differs" for e in samples.model_inputs(reference, step))
    return any(gap.step == step and (differs or doubts.joins_failed(evidence, gap)) for gap in evidence.gaps)


def _was_handed_inputs(reference: Process, step: int) -> bool:
    return any(entry.match == "substituted" for near in (step, step + 1) for entry in reference.of(Input, near))


def _rounding_floors(values: dict[str, Value]) -> dict[str, float]:
    """A tensor that is zero in exact arithmetic holds the rounding of what went into it.

    The size of that is taken from the largest values of its own module, or of the typical tensor if that is more.
    """
    sizes = {name: math.sqrt(max(1, math.prod(value.blob.shape))) for name, value in values.items()}
    typical = {
        name: gradients.norm(values[name].sketch) / sizes[name] for name in values if "float" in values[name].blob.dtype
    }
    typical = {name: size for name, size in typical.items() if math.isfinite(size)}
    usual = statistics.median(typical.values()) if typical else 0.0
    by_module: dict[str, float] = defaultdict(lambda: usual)
    for name, size in typical.items():
        module = name.rpartition(".")[0]
        by_module[module] = max(by_module[module], min(size, MAX_SIBLING_RATIO * usual))
    return {name: ROUNDING * sizes[name] * by_module[name.rpartition(".")[0]] for name in values}


def _differs(value: Value, own: Value, start: Value, floor: float) -> bool:
    limit = 1e-3 * gradients.norm(own.sketch - start.sketch) + 1e-5 * gradients.norm(own.sketch) + floor
    coarse = HALF_EPSILONS.get(own.blob.dtype, 0) * gradients.norm(own.sketch)
    return gradients.norm(value.sketch - own.sketch) > limit + coarse


def _between_ranks(evidence: Evidence) -> Parted | None:
    trained, drift = _trained(evidence), evidence.drift
    after_updates = list(replicas.drifts(evidence.ranks, "updated"))
    if drift and not replicas.apart_from_the_start(evidence.ranks, drift):
        in_an_update = {name for parted in after_updates if parted.step < drift.step for name in parted.names}
        if names := [name for name in drift.names if name not in trained or name not in in_an_update]:
            values = {name: drift.values[name][drift.odd_ranks[-1]] for name in names}
            step = drift.step if evidence.watched else max(1, drift.step - 1)
            return step, values, "is no longer the same on every rank", drift.odd_ranks
    for parted in after_updates:
        # Unless the script averages it before the next step, or it only happened once.
        after = replicas.in_use(evidence.first, parted.step + 1)
        kept = {
            name: copies[0]
            for name, copies in parted.values.items()
            if name not in trained and (after[name].blob == copies[0].blob if name in after else len(after_updates) > 1)
        }
        if evidence.one:  # it has answered for all that it could
            handed_over = _was_handed_inputs(evidence.one, parted.step)
            kept = {name: value for name, value in kept.items() if handed_over and value.written_outside}
        if kept:
            return parted.step, kept, "follows each rank's own shard", parted.odd_ranks
    return None


def _between_towers(evidence: Evidence) -> Parted | None:
    for step in replicas.steps(evidence.ranks)[1:]:
        if names := replicas.copies_apart(evidence.first, evidence.one, step):
            values = replicas.in_use(evidence.first, step)
            return (
                step - 1,
                {name: values[name] for name in names},
                "is not brought up to date with the first tower's",
                (),
            )
    return None


def _optimizer_state(evidence: Evidence) -> Iterator[Finding]:
    drift = evidence.drift
    for step in (step for step in replicas.steps(evidence.ranks) if drift and step < drift.step):
        found = gradients.updates(evidence.ranks, step)
        names = [n for n in (drift.names if drift else ()) if len({u.optimizer_state.get(n) for u in found}) > 1]
        if names and not any(
            replicas.unsynced(gradients.updates(evidence.ranks, s))
            for s in range(step - 1, step + 1)
            if gradients.updates(evidence.ranks, s)
        ):
            yield Finding(
                "state-not-synced",
                f"the optimizer's state for {some(names)} is not the same on every rank",
                step=step,
                ranks=tuple(range(len(found))),
                subjects=subjects(names),
                locations=at((found[0].site, "moves each replica its own way"), (evidence.landmark("optimizer"), "")),
                help="load or reset the optimizer's state on every rank, not on one",
            )
            return
