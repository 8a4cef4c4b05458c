"""Runs on to the first evaluation and the first save, where those lie past the compared steps."""

import math

import numpy as np

from samestep.analysis import replicas, scores
from samestep.analysis.evidence import Evidence
from samestep.experiments.experiment import Crash, Experiment, Lab, Stage, in_doubt
from samestep.recording.events import End, Epoch, Loader, Saved, Scored
from samestep.recording.sketch import WIDTH

MAX_STEPS = 200
MAX_BYTES = 1 << 30
SKETCHES_PER_STEP = 5  # of each tensor, on each rank and in the reference
FAR_APART = 0.1  # no control is run there, and rounding does not come to this
# Calls that suggest that there is something to reach. They only decide whether a run is worth trying.
EVALUATES = {"eval", "evaluate", "validation_step", "inference_mode"}
SAVES = {"save", "save_file", "save_checkpoint", "save_pretrained", "save_model", "save_state", "async_save"}
LIBRARIES_THAT_SAVE = {"trainer", "lightning"}


def was_stopped(evidence: Evidence) -> bool:
    return not all(end.reason == "finished" for end in evidence.recording.everywhere(End))


def may_save(evidence: Evidence) -> bool:
    used = evidence.code.attributes_used(evidence.recording.user_files())
    return bool(used & SAVES or LIBRARIES_THAT_SAVE.intersection(evidence.recording.notes("library")))


def _may_evaluate(evidence: Evidence) -> bool:
    iterated = {site for epoch in evidence.first.of(Epoch) for site in epoch.sites}
    has_idle_loader = any(loader.site not in iterated for loader in evidence.first.of(Loader))
    return has_idle_loader or bool(evidence.code.attributes_used(evidence.recording.user_files()) & EVALUATES)


def _awaited(evidence: Evidence) -> tuple[str, ...]:
    found = []
    if not any(step > 1 for rank in evidence.ranks for step in scores.evaluations(rank)) and _may_evaluate(evidence):
        found.append(Scored.__name__)
    if not evidence.recording.everywhere(Saved) and evidence.compared[0].step == 1 and may_save(evidence):
        found.append(Saved.__name__)
    return tuple(found)


def _last_step(evidence: Evidence) -> int:
    """As far as the recording's size allows."""
    step = evidence.compared[-1].step
    step_bytes = 1
    for value in replicas.values_at(evidence.first, step, "updated").values():
        size = np.float32().nbytes * math.prod(value.whole_shape)
        stored = 2 * size if value.kind == "parameter" else 0  # with its gradient
        step_bytes += stored + min(size, np.float32().nbytes * WIDTH) * SKETCHES_PER_STEP * (evidence.world_size + 1)
    return evidence.compared[0].step - 1 + min(MAX_STEPS, MAX_BYTES // step_bytes)


def _applies(evidence: Evidence) -> bool:
    if not (evidence.compared and evidence.follows_outputs and was_stopped(evidence)):
        return False
    return bool(_awaited(evidence)) and _last_step(evidence) > evidence.compared[-1].step


def _reach(evidence: Evidence, lab: Lab) -> tuple[Evidence, Evidence | Crash | None]:
    if lab.has_errors(evidence):
        return evidence, None
    later = lab.compare_further(evidence, _awaited(evidence), _last_step(evidence))
    if isinstance(later, Evidence) and (step := _parts_at(evidence, later)):
        why = f"on its way to the first evaluation or save, the run differs at step {step}. Give --steps {step + 1}"
        return in_doubt(evidence, why), None
    return evidence, later


def _parts_at(evidence: Evidence, later: Evidence) -> int | None:
    """A difference that the compared steps did not show. It has had no control, so it is no error yet."""
    steps = [later.agreement.drift.step] if later.agreement.drift and not evidence.agreement.drift else []
    if not evidence.gaps and evidence.comparison.candidate is evidence.recording:
        steps += [gap.step for gap in later.gaps if gap.size > FAR_APART]
    return min(steps, default=None)


REACH = Experiment(Stage.REACH, _applies, _reach)


def furthest(evidence: Evidence) -> Evidence:
    later = REACH.result(evidence)
    return later if isinstance(later, Evidence) else evidence


def not_reached(evidence: Evidence) -> str:
    reason = f"none came in the {max(furthest(evidence).agreement.steps, default=0)} steps that were compared"
    if isinstance(crash := REACH.result(evidence), Crash):
        return f"{reason}, and in a longer run {crash.problem}, with {crash.last_line!r}"
    return reason
