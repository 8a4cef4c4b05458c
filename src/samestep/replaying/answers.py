"""Which of three things happened: the fault repeats on one device, only on N, or not at all."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from samestep.advice.wording import for_the_user, plain_names
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding
from samestep.recording import replay_facts
from samestep.recording.events import Input, Update
from samestep.recording.reader import Process
from samestep.recording.snapshot_folder import NON_FINITE
from samestep.replaying import origin as origins
from samestep.replaying.origin import Origin
from samestep.replaying.snapshot import OF_DRIFT, Snapshot
from samestep.rules import judging, non_finite
from samestep.rules.phrases import some

Repeats = Literal["on-one-device", "only-on-several", "yes", "no", "unknown"]
# A machine can cause these. Any other that does not repeat is in a line that this step did not run.
OF_HARDWARE = (NON_FINITE, *OF_DRIFT, "collective-corrupt")
DIVISOR = "the divisor can be zero: clamp it, or add a small epsilon"
LOSS_TOLERANCE = 1e-3
MAX_PATH = 24  # ops. A longer path keeps its two ends


@dataclass(frozen=True)
class Answer:
    repeats: Repeats
    findings: tuple[Finding, ...] = ()
    reason: str = ""
    path: tuple[dict[str, Any], ...] = ()
    path_end: str = "loss"


def nan_repeats(evidence: Evidence, snapshot: Snapshot) -> bool:
    first = snapshot.first
    return any(origins.has_fault(rank, first.first_step, first.loss_scaled) for rank in evidence.ranks)


def for_a_nan(evidence: Evidence, snapshot: Snapshot) -> Answer:
    repeats, note = _on_one_device(evidence, snapshot)
    finding = Finding(NON_FINITE, "the step is not finite, but no traced op made it so", notes=(note,))
    origin = origins.find(evidence.ranks, snapshot.first.first_step)
    if origin:
        rank = snapshot.parts[origin.rank].rank
        finding = non_finite.at_its_origin(evidence, replace(finding, ranks=(rank,)), origin.op, origin.rank)
        finding = replace(
            finding,
            message=finding.message.replace(f"rank {origin.rank}'s", f"rank {rank}'s"),
            notes=(*finding.notes[:-1], *_about_the_step(origin, rank), note),
        )
        if repeats == "on-one-device" and "shard" in finding.help:
            finding = replace(finding, help=DIVISOR)
    finding = replace(for_the_user(evidence, finding, allowed=False), step=snapshot.first.step)
    if origin is None:
        return Answer(repeats, (finding,))
    end = "buffer" if origin.buffer else "gradient" if origin.op.backward else "loss"
    return Answer(repeats, (finding,), path=_path(evidence, origin), path_end=end)


def _about_the_step(origin: Origin, rank: int) -> list[str]:
    notes = [origins.describe_samples(origin, rank)]
    if origin.buffer:
        notes.append(f"it reaches the buffer {origin.buffer}, and from there the next step's loss")
    if held := origins.facts(origin.process, replay_facts.HELD_BEFORE):
        notes.append(f"{some(held)} held a NaN or Inf before this step, so look at the update before it too")
    return notes


def _on_one_device(evidence: Evidence, snapshot: Snapshot) -> tuple[Repeats, str]:
    first, one = snapshot.first, evidence.one
    if first.world_size > 1:
        unknown = "it repeats on the ranks; whether it would on one device is not known, since"
        if not snapshot.has_every_rank:
            return "yes", f"{unknown} not every rank's batch was replayed"
        if one is None or not origins.losses(one, first.first_step):
            return "yes", f"{unknown} the script did not get that far on one"
        if not origins.has_fault(one, first.first_step, first.loss_scaled):
            if not _had_the_ranks_inputs(one, first.first_step):
                return "yes", f"{unknown} the ranks' batches could not be joined"
            return "only-on-several", (
                f"it repeats only on {first.world_size} devices: one device, given the same samples, stays finite"
            )
    return "on-one-device", "it repeats on one device, so it is the code or the data"


def _had_the_ranks_inputs(one: Process, step: int) -> bool:
    matches = [entry.match for entry in one.of(Input, step) if entry.to_model]
    return bool(matches) and "differs" not in matches and bool(one.of(Update, step))


def _path(evidence: Evidence, origin: Origin) -> tuple[dict[str, Any], ...]:
    plain = plain_names(evidence.recording)
    ops = origin.path()
    path: list[dict[str, Any]] = [
        {
            "op": op.name,
            "module": plain(op.module).removesuffix(":"),
            "file": op.site.file if op.site else "",
            "line": op.site.line if op.site else 0,
            "backward": op.backward,
            "shape": list(op.output.shape),
            "num_nan": op.output.num_nan,
            "num_inf": op.output.num_inf,
        }
        for op in ops
    ]
    if len(path) > MAX_PATH:
        path[MAX_PATH // 2 : -MAX_PATH // 2] = [{"left_out": len(path) - MAX_PATH}]
    return tuple(path)


def for_another_fault(evidence: Evidence, snapshot: Snapshot) -> Answer | None:
    """These compare ranks, so one device cannot have them."""
    cause = snapshot.first.cause
    wanted = OF_DRIFT if cause in OF_DRIFT else (cause,)
    found = [finding for finding in judging.judge(evidence).findings if finding.cause in wanted]
    if not found or not snapshot.has_every_rank:
        return None
    note = f"it repeats only on {snapshot.first.world_size} devices, in the script's own step"
    finding = replace(found[0], step=snapshot.first.step, notes=(*found[0].notes, note))
    return Answer("only-on-several", (finding,))


def when_it_does_not_repeat(evidence: Evidence, snapshot: Snapshot, same_precision: bool) -> Answer:
    first = snapshot.first
    lead = f"{first.cause} does not repeat at step {first.step}"
    doubt = _other_conditions(evidence, snapshot, same_precision) or _other_step(evidence, snapshot)
    if edited := snapshot.edited_files():
        note = f"{some(edited)} has changed since the run. If that was the fix, it holds for this step"
        if not doubt:
            return Answer("no", (Finding(first.cause, lead, "note", first.step, notes=(note,)),))
    elif not doubt:
        doubt = _other_losses(evidence, snapshot)
    if doubt:
        return Answer("unknown", reason=f"{lead}, but that proves nothing: {doubt}")
    notes = ["the weights, the batch, the generators, the kind of device and the precision were the run's"]
    if first.cause != NON_FINITE:
        notes.append("this step came after the fault, so a line that runs only now and then would not show in it")
    elif not any(math.isfinite(float(loss)) for part in snapshot.parts for loss in part.losses):
        notes.append(
            "no rank had a finite loss to hold the replay against, "
            "so a value that a snapshot does not hold, such as an object's own counter, could also be the cause"
        )
    help_ = "test the machine that ran it: `samestep doctor`"
    message = f"{lead}, which points at the hardware"
    return Answer("no", (Finding(first.cause, message, "warning", first.step, notes=tuple(notes), help=help_),))


def _other_conditions(evidence: Evidence, snapshot: Snapshot, same_precision: bool) -> str:
    first = snapshot.first
    device = next(iter(origins.facts(evidence.first, replay_facts.DEVICE)), "another device")
    if device != first.device:
        return f"the run was on {first.device}, and this replay on {device}. Replay it on the same kind of device"
    if not same_precision:
        return "the run's own precision does not work here"
    if (framework := evidence.first.machine.get("framework")) != first.framework:
        return f"the run had {first.framework}, and this replay has {framework}"
    if first.compiled:
        return "the run was compiled, and a traced step cannot be. Try the run without torch.compile"
    return ""


def _other_step(evidence: Evidence, snapshot: Snapshot) -> str:
    first = snapshot.first
    if first.cause not in OF_HARDWARE:
        return "the snapshot is of a later step than the fault. `samestep check --from-step` gets to the fault's own"
    if not snapshot.has_every_rank:
        return f"only {len({part.rank for part in snapshot.parts})} of {first.world_size} ranks were replayed"
    if missing := [what for rank in evidence.ranks for what in origins.facts(rank, replay_facts.MISSING)]:
        return f"the replay could not restore {missing[0]}"
    if first.num_optimizers > 1:
        return "the script has several optimizers, and only one's step was restored"
    return ""


def _other_losses(evidence: Evidence, snapshot: Snapshot) -> str:
    """A rank that was sound in the run must get its loss again, or something else went into the step."""
    if snapshot.first.cause != NON_FINITE:
        return ""
    for part, rank in zip(snapshot.parts, evidence.ranks):
        for then, now in zip(map(float, part.losses), origins.losses(rank, part.first_step)):
            if math.isfinite(then) and not _is_same_loss(then, now, part.loss_scaled):
                return (
                    f"rank {part.rank}'s loss was {then:.6g} and is now {now:.6g}, "
                    "so the step depends on something that a snapshot does not hold"
                )
    return ""


def _is_same_loss(then: float, now: float, loss_scaled: bool) -> bool:
    """The run's loss was multiplied by its scale, which is a power of two."""
    if loss_scaled and now and 0 < then / now < math.inf:
        then /= 2 ** round(math.log2(then / now))
    return math.isclose(then, now, rel_tol=LOSS_TOLERANCE)
