"""Runs that record every op of one step, to find where a difference or a NaN begins."""

from dataclasses import replace

from samestep.analysis import divergence, doubts, fit, gradients
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.launch.supervisor import Run
from samestep.pipeline.experiment import open_gaps
from samestep.pipeline.runs import Runs, reached
from samestep.recording.events import Op, Recomputed

# A NaN from one of these needs no faulty kernel to explain it.
PARTIAL_FUNCTIONS = (
    "div",
    "log",
    "sqrt",
    "rsqrt",
    "pow",
    "exp",
    "mean",
    "loss",
    "softmax",
    "std",
    "var",
    "mul",
    "reciprocal",
)


def trace_difference(evidence: Evidence, runs: Runs) -> Evidence:
    gap = open_gaps(evidence, runs)[0]
    # A plain factor that no rule claimed is the replay's doing.
    if fit.common_factor(gap) or doubts.joins_failed(evidence, gap) or doubts.is_untested(evidence, gap):
        return evidence
    step = gap.step
    ranks = runs.rerun("tracing the ranks", step, trace_step=step)
    reference = runs.reference("tracing 1 rank", step, trace_step=step)
    if not (reached(ranks, step) and reached(reference, step)):
        return replace(evidence, unchecked=(*evidence.unchecked, "the op at which the runs part (the trace failed)"))
    parting = divergence.find_parting(ranks.recording, reference.recording.ranks[0], step)
    evidence = replace(evidence, parting=parting)
    if parting is None:
        return evidence
    if parting.positions:
        counted = parting.positions.reference
        if counted.stored and len(counted.output.shape) == 1 and len(ranks.recording.ranks) > 1:
            graft = {parting.positions.instance: counted.stored}
            run = runs.rerun(
                "trying each rank's offset", step, trace_step=step, replaced_outputs=graft, replace_by_rank=True
            )
            evidence = _with_graft(evidence, gap, "offsets", run)
        return evidence
    if parting.statistics and parting.grafts:
        run = runs.rerun("trying global statistics", step, trace_step=step, replaced_outputs=parting.grafts)
        evidence = _with_graft(evidence, gap, "graft", run)
    closed = "graft" in evidence.what_ifs and evidence.what_ifs["graft"].closed
    if not closed and not parting.pair.pairs_samples and parting.pair.reference.recomputable:
        evidence = _recompute(evidence, runs, step, parting.pair.instance)
    return evidence


def _with_graft(evidence: Evidence, gap: Gap, name: str, run: Run) -> Evidence:
    """`run` is one of the ranks, with some ops' outputs replaced by the reference's."""
    found = gradients.updates(run.recording, gap.step)
    if not found:
        return evidence
    new = gradients.compare(gap.step, found, gap.reference, gap.tolerance)
    # With a global sum in place, what is left of DDP's average is a constant factor.
    scaled = fit.common_factor(new) if new.names else (1, new.observed)
    after = new.size_after(scaled[1]) if scaled else new.size
    what_if = WhatIf(gap.step, gap.size, after, scaled is not None, gap.names)
    return replace(evidence, what_ifs={**evidence.what_ifs, name: what_if})


def _recompute(evidence: Evidence, runs: Runs, step: int, instance: str) -> Evidence:
    run = runs.rerun("saving the suspect op", step, trace_step=step, suspect=instance)
    jobs = [f"{index}:{op.stored}" for index, rank in enumerate(run.recording.ranks) for op in rank.of(Op) if op.stored]
    if not jobs:
        return evidence
    return replace(
        evidence,
        recomputed=tuple(runs.runner.run_helper("samestep.probes.torch.recompute", *jobs).everywhere(Recomputed)),
    )


def trace_non_finite(evidence: Evidence, runs: Runs) -> Evidence:
    step = evidence.non_finite_step
    if step is None or step > evidence.sound_until:
        return evidence
    traced = runs.rerun("looking for the first NaN", step, trace_step=step).recording
    evidence = replace(evidence, traced=traced)
    for rank in traced.ranks:
        op = divergence.non_finite_origin(rank, step)
        clean = op and not any(operand.num_nan or operand.num_inf for operand in op.operands)
        if op and clean and op.recomputable and not any(word in op.name for word in PARTIAL_FUNCTIONS):
            index = [other for other in rank.of(Op, step) if (other.key, other.tower) == (op.key, op.tower)].index(op)
            return _recompute(evidence, runs, step, f"{op.key}|{index}")
    return evidence
