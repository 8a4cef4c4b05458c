"""How each of the doctor's three causes ends: found, ruled out, or not tested."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from samestep import causes
from samestep.doctor.machine import FORCED, ON, TF32
from samestep.doctor.messages import Done, Kind, Trying
from samestep.doctor.protocol import FURTHER_TRIES
from samestep.doctor.visit import Visit
from samestep.findings import Finding
from samestep.outcomes import Outcome, Passed, Result, Skipped
from samestep.rules.phrases import rank_list

TRANSPORT_HANG = causes.named("transport-hang")
OP_MISMATCH = causes.named("op-mismatch")
COLLECTIVE_CORRUPT = causes.named("collective-corrupt")
BUS_SETTINGS = ("IOMMU", "ACS")  # NCCL's user guide warns that these can disturb copies between GPUs
MAX_PROBLEMS = 3  # that a finding quotes
NOT_FINISHED = "the tests did not finish"


def judge(visit: Visit) -> list[Outcome]:
    return [
        Outcome.of(TRANSPORT_HANG.name, "hangs", _hangs(visit)),
        Outcome.of(OP_MISMATCH.name, "ops", _ops(visit)),
        Outcome.of(COLLECTIVE_CORRUPT.name, "copies and collectives", [*_copies(visit), *_collectives(visit)]),
    ]


def _hangs(visit: Visit) -> Iterator[Result]:
    if visit.hung:
        trial = visit.hung[0].trial
        ranks = _ranks(visit.hung)
        yield Finding(
            TRANSPORT_HANG.name,
            f"{trial.name} ({trial.where}) does not finish on {rank_list(ranks)}",
            ranks=ranks,
            subjects=(trial.name,),
            notes=_bus_notes(visit),
            help=_transport_advice(visit),
        )
    elif _finished(visit, "copy") and _finished(visit, "collective"):
        yield Passed()  # the copies and collectives that are in order say so already
    else:
        yield Skipped("hangs", NOT_FINISHED)


def _ops(visit: Visit) -> Iterator[Result]:
    failures = _failures(visit, "op")
    for dones in failures:
        trial = dones[0].trial
        message = f"{trial.name} is wrong on {trial.where}"
        yield _finding(OP_MISMATCH, dones, message, "try another device, driver or version", confirmed=True)
    yield from _quirks(visit)
    yield from _lacking(visit, "op")
    if any(machine.get(TF32) == FORCED for machine in visit.machines.values()):
        yield Skipped("float32 beyond TF32's precision", "the environment forces TF32 on")
    if not _finished(visit, "op"):
        yield Skipped("ops", NOT_FINISHED)
    elif not failures:
        yield Passed(", ".join(f"{len(names)} ops on {where}" for where, names in visit.tested("op").items()))


def _quirks(visit: Visit) -> Iterator[Finding]:
    by_op = {done.trial.name: done.quirks for done in visit.done("op") if done.quirks}
    for name, quirks in by_op.items():
        message = f"{name} has what looks like a quirk of the framework's own"
        yield Finding(OP_MISMATCH.name, message, "note", subjects=(name,), notes=tuple(quirks[:MAX_PROBLEMS]))


def _lacking(visit: Visit, kind: Kind) -> Iterator[Skipped]:
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for done in visit.done(kind):
        if done.lacking:
            types = f" in {' and '.join(done.lacking)}" if done.ran else ""
            names[f"{types} {'on' if kind == 'op' else 'over'} {done.trial.where}"][done.trial.name] = None
    for where, lacking in names.items():
        yield Skipped(", ".join(lacking) + where, "not in this build of the framework")


def _copies(visit: Visit) -> Iterator[Result]:
    failures = _failures(visit, "copy")
    advice = "keep data off this path: NCCL_P2P_DISABLE=1 does so for NCCL, but not for DataParallel or .to()"
    for dones in failures:
        yield _corruption(visit, dones, f"copies from {dones[0].trial.where} arrive wrong", advice)
    if not _finished(visit, "copy"):
        yield Skipped("copies", NOT_FINISHED)
    elif not failures:
        yield Passed("copies between every pair of GPUs" if visit.num_gpus > 1 else "copies to and from the device")


def _collectives(visit: Visit) -> Iterator[Result]:
    failures = _failures(visit, "collective")
    for dones in failures:
        trial = dones[0].trial
        message = f"{trial.name} over {trial.where} is wrong on {rank_list(_ranks(dones))}"
        yield _corruption(visit, dones, message, _transport_advice(visit))
    yield from _lacking(visit, "collective")
    if not _finished(visit, "collective"):
        yield Skipped("collectives", NOT_FINISHED)
    elif not failures:
        first, *others = visit.tested("collective")
        if speed := visit.bandwidth:
            first += f" on {speed.world_size} ranks (all-reduce at {speed.bytes_per_second / 1e9:.2g} GB/s)"
        yield Passed(f"collectives over {' and '.join([first, *others])}")


def _failures(visit: Visit, kind: Kind) -> list[list[Done]]:
    return [dones for trial, dones in visit.failures.items() if trial.kind == kind]


def _finished(visit: Visit, kind: Kind) -> bool:
    interrupted = any(trying.trial.kind == kind for trying in [*visit.hung, *visit.crashed])
    return bool(visit.tested(kind)) and not interrupted


def _corruption(visit: Visit, dones: list[Done], message: str, advice: str) -> Finding:
    cured = visit.cure is not None and visit.cure.found is not None
    return _finding(COLLECTIVE_CORRUPT, dones, message, advice, confirmed=cured, notes=_bus_notes(visit))


def _finding(
    cause: causes.Cause, dones: list[Done], message: str, advice: str, confirmed: bool, notes: tuple[str, ...] = ()
) -> Finding:
    """`dones` are the ranks' failures in one test."""
    first = dones[0]
    repeated = any(done.repeated for done in dones)
    if not repeated:
        message += f", but only once in {1 + FURTHER_TRIES} tries"
        advice = "run the doctor a few more times: a result that is wrong now and then points at the hardware"
    return Finding(
        cause.name,
        f"{message}, and again when repeated" if repeated else message,
        "error" if repeated else "warning",
        ranks=_ranks(dones),
        subjects=(first.trial.name, first.trial.where),
        notes=(*first.problems[:MAX_PROBLEMS], *notes),
        help=advice,
        confirmed=confirmed and repeated,
    )


def _ranks(messages: Iterable[Trying | Done]) -> tuple[int, ...]:
    return tuple(sorted({message.rank for message in messages}))


def _bus_notes(visit: Visit) -> tuple[str, ...]:
    machine = visit.machine
    suspects = [f"{name} is {machine[name]}" for name in BUS_SETTINGS if machine.get(name, "").startswith(ON)]
    if suspects and "GPUs" in machine:
        return (f"{' and '.join(suspects)}, which can disturb copies between GPUs",)
    return ()


def _transport_advice(visit: Visit) -> str:
    if visit.cure:
        return visit.cure.advice
    return (
        "check the links between the ranks; with gloo GLOO_SOCKET_IFNAME, "
        "and with TensorFlow try another cross_device_ops"
    )
