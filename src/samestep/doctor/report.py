"""From what the workers said to the doctor's report."""

from collections.abc import Iterator
from typing import get_args

from samestep.doctor.machine import UNREADABLE
from samestep.doctor.rules import BUS_SETTINGS, judge
from samestep.doctor.visit import Visit
from samestep.findings import Finding, Report, Severity, verdict
from samestep.outcomes import Outcome, Skipped, in_order, not_checked

SEVERITIES = get_args(Severity)
CAVEAT = "faults that need heat, load or hours to show: a clean result does not clear the hardware"


def report(visit: Visit) -> Report:
    outcomes = judge(visit)
    findings = _in_order_of_tests(visit, outcomes)
    reason = _reason(visit)
    return Report(
        verdict(findings, reason),
        "doctor",
        summary=", ".join(f"{name} {value}".removeprefix("framework ") for name, value in visit.machine.items()),
        findings=findings,
        reason=reason,
        script_output=visit.output,
        checked=in_order(outcomes),
        not_checked=not_checked([*outcomes, Outcome.of("", "", _out_of_reach(visit))]),
        machines=tuple({"rank": str(rank), **machine} for rank, machine in sorted(visit.machines.items())),
        rules=tuple(outcome.status for outcome in outcomes),
    )


def _in_order_of_tests(visit: Visit, outcomes: list[Outcome]) -> tuple[Finding, ...]:
    """A hang comes first, and what is no error last."""
    places: dict[tuple[str, ...], int] = {
        (trial.name, trial.where): place for place, trial in enumerate(visit.failures)
    }
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    return tuple(
        sorted(findings, key=lambda finding: (SEVERITIES.index(finding.severity), places.get(finding.subjects, -1)))
    )


def _reason(visit: Visit) -> str:
    """Why finding no error would prove nothing, if it would not."""
    if visit.crashed:
        first = visit.crashed[0]
        reason = f"the test of {first.trial.name} crashed or took too long on rank {first.rank}"
        return f"{reason}; {visit.cure.advice}" if visit.cure else reason
    if visit.not_started:
        return f"{visit.not_started[0]} could not be started"
    if untested := {done.trial.where for done in visit.done("op")} - set(visit.tested("op")):
        return f"this build of the framework can run no op on {', '.join(sorted(untested))}"
    if visit.done("collective") and not visit.tested("collective"):
        return "this build of the framework can run no collective"
    return ""


def _out_of_reach(visit: Visit) -> Iterator[Skipped]:
    """What no rule could test on this visit."""
    for framework in visit.not_started:
        yield Skipped(framework, "it could not be started")
    if not visit.machines:
        return
    if visit.num_gpus == 0:
        yield Skipped("GPUs and NCCL", "no GPU found")
    if visit.num_gpus == 1:
        yield Skipped("links between GPUs, and ops from a non-default one", "only one GPU")
    if not visit.across_machines:
        yield Skipped("links between machines", "start the doctor under torchrun or srun")
    if visit.num_gpus:
        yield from (Skipped(name, UNREADABLE) for name in BUS_SETTINGS if visit.machine.get(name) == UNREADABLE)
    yield Skipped(CAVEAT)


def compare_machines(own: dict[str, str], other: dict[str, str], name: str) -> tuple[str, ...]:
    keys = [key for key in {**own, **other} if key != "rank" and own.get(key) != other.get(key)]
    lines = tuple(f"{key}: {own.get(key, 'not set')} here, {other.get(key, 'not set')} in {name}" for key in keys)
    return lines or (f"nothing that was recorded in {name}",)
