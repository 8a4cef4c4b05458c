"""An op gives a wrong result on one device."""

import math
from collections.abc import Callable, Iterator

from samestep.analysis import non_finite, op_kinds
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments import tracing
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, one_step
from samestep.findings import Finding, at
from samestep.outcomes import Result, Skipped
from samestep.recording.events import (
    Op,
    Recomputed,
)
from samestep.recording.plan import Changes
from samestep.rules.phrases import (
    percent,
    rank_list,
    subjects,
)
from samestep.rules.rule import GRADIENTS, Rule

LIMIT = 1e-4  # far above what another order of summing does to one float32 op
Recomputation = tuple[Recomputed, ...]


def _unlikely_nan(evidence: Evidence) -> tuple[Op, str] | None:
    """An op that made a NaN out of finite inputs which should not give one, and its name in a trace."""
    traced, step = tracing.TRACE_NAN.result(evidence), evidence.agreement.non_finite_step
    if traced is None or step is None:
        return None
    for rank in traced.ranks:
        op = non_finite.origin(rank, step)
        if op is None or any(operand.num_nan or operand.num_inf for operand in op.operands):
            continue
        if op.recomputable and not op_kinds.is_a(op, op_kinds.CAN_OVERFLOW):
            return op, op.instance(evidence.shards.index_in(rank, op))
    return None


def _unexplained_output(evidence: Evidence) -> tuple[Op, str] | None:
    found = evidence.divergence
    if found is None or found.positions or found.pair.pairs_samples or not found.pair.reference.recomputable:
        return None
    is_gap = any(gap.step == found.step for gap in evidence.gaps)
    if not is_gap or tracing.closed_by_global_statistics(evidence):
        return None
    return found.pair.reference, found.pair.instance


def _recomputing(stage: Stage, suspect: Callable[[Evidence], tuple[Op, str] | None]) -> Experiment[Recomputation]:
    def perform(evidence: Evidence, lab: Lab) -> tuple[Evidence, Recomputation | None]:
        found = suspect(evidence)
        if found is None:
            return evidence, None
        op, instance = found
        trial = Trial(
            "saving the suspect op", "ranks", Changes(trace_step=op.step, suspect=instance), one_step(op.step)
        )
        return evidence, lab.recompute(lab.run(evidence, trial).recording)

    return Experiment(stage, lambda evidence: suspect(evidence) is not None, perform)


RECOMPUTE_NAN = _recomputing(Stage.RECOMPUTE_NAN, _unlikely_nan)
RECOMPUTE_OUTPUT = _recomputing(Stage.RECOMPUTE, _unexplained_output)


def check(evidence: Evidence) -> Iterator[Result]:
    suspect = _unlikely_nan(evidence)
    if suspect and (finding := _finding(suspect[0], RECOMPUTE_NAN.result(evidence))):
        yield finding
    if evidence.first.machine.get("device") == "cpu":
        yield Skipped("GPU kernels and NCCL", "no GPU used")
    elif () in (RECOMPUTE_NAN.result(evidence), RECOMPUTE_OUTPUT.result(evidence)):
        yield Skipped("the GPU's kernel for the first op that differs", "the CPU has none to hold it against")


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    found = evidence.divergence_at(gap.step)
    return _finding(found.pair.reference, RECOMPUTE_OUTPUT.result(evidence)) if found else None


def _finding(op: Op, recomputed: Recomputation | None) -> Finding | None:
    wrong = [entry for entry in recomputed or () if entry.error > LIMIT and op.name in entry.key.split(".")]
    if not wrong:
        return None
    ranks = tuple(entry.rank for entry in wrong)
    error = max(entry.error for entry in wrong)
    how = "has NaN or Inf where the CPU has none" if math.isinf(error) else f"is off by {percent(error)}"
    return Finding(
        RULE.cause,
        f"{op.name} gives a wrong result on {rank_list(ranks)}",
        step=op.step,
        ranks=ranks,
        subjects=subjects([op.name, op.module]),
        locations=at((op.site, f"{op.name}, in the {op.direction} pass")),
        notes=(f"recomputed on the CPU from the same inputs, in a fresh process: the result {how}",),
        help=(
            "the kernel or the device is at fault: run `samestep doctor`, "
            "and try another device, driver or version of the framework"
        ),
        confirmed=True,
    )


RULE: Rule = Rule(
    "op-mismatch",
    20,
    GRADIENTS,
    check,
    explain,
    experiments=(tracing.TRACE_NAN, RECOMPUTE_NAN, RECOMPUTE_OUTPUT),
    parts_the_ranks=True,
)
