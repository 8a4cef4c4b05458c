"""How far the comparison with one device went. The rule for `unexplained` answers for it."""

from collections.abc import Iterator

from samestep.analysis.evidence import Evidence
from samestep.experiments import tracing
from samestep.outcomes import Passed, Skipped
from samestep.recording.events import FLOAT32_EPSILON
from samestep.rules.rule import GRADIENTS, NO_REFERENCE


def of_comparison(evidence: Evidence) -> Iterator[Passed | Skipped]:
    yield _agreement(evidence)
    yield from map(Skipped, evidence.recording.notes("unchecked"))
    if failed_trace := tracing.TRACE_DIFFERENCE.result(evidence):
        yield failed_trace
    last_step, sound_until = max(evidence.agreement.steps, default=0), evidence.agreement.sound_until
    if sound_until <= last_step:
        yield Skipped(f"steps from {sound_until:.0f} on", "the ranks had parted")
    elif evidence.compared and evidence.compared[-1].step < last_step:
        yield Skipped(f"steps after {evidence.compared[-1].step} against one device", "those could not be compared")
    if _is_coarse(evidence):
        yield Skipped("differences below the rounding of half-precision weights or reductions")


def _agreement(evidence: Evidence) -> Passed | Skipped:
    if not evidence.compared:
        return Skipped(GRADIENTS, NO_REFERENCE)
    if evidence.gaps or evidence.what_ifs:
        return Passed()
    if evidence.made_good:
        return Passed("updates against one device")
    return Passed(GRADIENTS, f"within {max(gap.size for gap in evidence.compared):.1g}")


def _is_coarse(evidence: Evidence) -> bool:
    return any(gap.tolerance.epsilon > FLOAT32_EPSILON for gap in evidence.compared)
