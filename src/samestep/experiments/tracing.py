"""Runs that record every op of one step, to find where a difference or a NaN begins."""

from dataclasses import replace

from samestep.analysis import divergence, doubts, fit, gradients
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, one_step
from samestep.outcomes import Skipped
from samestep.recording.plan import Changes
from samestep.recording.reader import Recording


def _trace_difference(evidence: Evidence, lab: Lab) -> tuple[Evidence, Skipped | None]:
    """What it finds becomes the evidence's `divergence`, which many rules read. Its own result is only a failure."""
    gap = lab.explanations(evidence).open_gaps[0]
    # A plain factor that no rule claimed is the replay's doing.
    if fit.common_factor(gap) or doubts.joins_failed(evidence, gap) or doubts.is_untested(evidence, gap):
        return evidence, None
    on_ranks = Trial("tracing the ranks", "ranks", Changes(trace_step=gap.step), one_step(gap.step))
    on_one = replace(on_ranks, title="tracing 1 rank", side="reference")
    ranks = lab.run(evidence, on_ranks, then=[on_one])
    # What a trace finds is put to the test on the ranks.
    reference = lab.run(evidence, on_one, then=[on_ranks])
    if not (ranks.finished and reference.finished):
        return evidence, Skipped("the op at which the runs part", "the trace failed")
    return replace(evidence, divergence=divergence.find(ranks.recording, reference.recording.ranks[0], gap.step)), None


def with_other_outputs(evidence: Evidence, lab: Lab, title: str, changes: Changes) -> Recording | None:
    """The ranks' traced step, with some ops' outputs replaced by the reference's."""
    if evidence.divergence is None:
        return None
    step = evidence.divergence.step
    return lab.run(evidence, Trial(title, "ranks", replace(changes, trace_step=step), one_step(step))).recording


def effect_of(experiment: Experiment[Recording], evidence: Evidence) -> WhatIf | None:
    """What such a run did to the gap. It is judged only now, since the tolerance may have been measured after it."""
    run = experiment.result(evidence)
    gap = evidence.at_step(evidence.divergence.step) if evidence.divergence else None
    updates = gradients.updates(run, gap.step) if run and gap else []
    if gap is None or not updates:
        return None
    new = gradients.compare(gap.step, updates, gap.reference, gap.tolerance, gap.groups)
    if not new.names:
        return WhatIf(gap.step, gap.size, new.size, True, gap.names)
    # With a global sum in place, what is left of the average over the ranks is a constant factor.
    if factor := fit.common_factor(new):
        return WhatIf(gap.step, gap.size, new.size_after(factor.corrected), True, gap.names)
    return WhatIf(gap.step, gap.size, new.size, False, gap.names)


def _parts_at_a_statistic(evidence: Evidence) -> bool:
    found = evidence.divergence
    return found is not None and not found.positions and bool(found.statistics and found.global_statistics)


def _use_global_statistics(evidence: Evidence, lab: Lab) -> tuple[Evidence, Recording | None]:
    outputs = evidence.divergence.global_statistics if evidence.divergence else {}
    return evidence, with_other_outputs(evidence, lab, "trying global statistics", Changes(replaced_outputs=outputs))


def closed_by_global_statistics(evidence: Evidence) -> WhatIf | None:
    what_if = effect_of(GLOBAL_STATISTICS, evidence)
    return what_if if what_if and what_if.closed else None


def _has_a_nan_of_its_own(evidence: Evidence) -> bool:
    step = evidence.agreement.non_finite_step
    return step is not None and step <= evidence.agreement.sound_until


def _trace_nan(evidence: Evidence, lab: Lab) -> tuple[Evidence, Recording]:
    step = evidence.agreement.non_finite_step or 1
    trial = Trial("looking for the first NaN", "ranks", Changes(trace_step=step), one_step(step))
    return evidence, lab.run(evidence, trial).recording


TRACE_DIFFERENCE = Experiment(Stage.TRACE, lambda evidence: True, _trace_difference, needs_open_gap=True)
GLOBAL_STATISTICS = Experiment(Stage.REPLACE_OUTPUTS, _parts_at_a_statistic, _use_global_statistics)
TRACE_NAN = Experiment(Stage.FIRST_NAN, _has_a_nan_of_its_own, _trace_nan)
