"""Compares the tensors that no optimizer trains, such as buffers and moving averages, with one device's."""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from samestep.analysis import doubts, gradients, replicas
from samestep.analysis.evidence import Evidence
from samestep.recording import names
from samestep.recording.events import (
    HALF_EPSILONS,
    Chance,
    Collective,
    Draw,
    Input,
    Normalise,
    Update,
    Value,
    WrapperCall,
)
from samestep.recording.reader import Process

ROUNDING = 2e-6  # some tens of float32 roundings
OF_THE_CHANGE = 1e-3  # what a step adds comes from activations, which carry the rounding of all layers before them
OF_THE_VALUE = 1e-5  # about a hundred float32 roundings
MAX_SIBLING_RATIO = 100  # a counter or a mask beside a tensor says nothing of its inputs


def trained_names(evidence: Evidence) -> set[str]:
    return {name for rank in evidence.ranks for update in rank.of(Update) for name in update.gradients}


def was_handed_inputs(one: Process, step: int) -> bool:
    """Whether the reference's own data may be other than the ranks'.

    Inputs that were equal at first, with no chance in them, differ later only through state such as a running mean.
    """
    inputs = one.of(Input)
    began_equal = all(entry.match in ("equal", "") for entry in inputs if entry.step == inputs[0].step)
    if began_equal and not one.of(Chance) and all(draw.module for draw in one.of(Draw)):
        return False
    return any(entry.match == "substituted" for near in (step, step + 1) for entry in one.of(Input, near))


def were_out_of_sight(evidence: Evidence) -> bool:
    """Whether the script updates such tensors outside its model, from data that the reference did not have."""
    one = evidence.comparison.one
    trained = trained_names(evidence)
    for gap in evidence.compared[1:] if one else []:
        now, before = (replicas.in_use(evidence.first, step) for step in (gap.step, gap.step - 1))
        written = (name for name, value in now.items() if value.written_outside and name not in trained)
        changed = [name for name in written if name in before and now[name].blob != before[name].blob]
        if one and any(_differs_by_bits(now[name], one, gap.step, name) for name in changed):
            return was_handed_inputs(one, gap.step)
    return False


def _differs_by_bits(value: Value, one: Process, step: int, name: str) -> bool:
    alone = replicas.in_use(one, step).get(name)
    return alone is not None and alone.blob != value.blob


@dataclass(frozen=True)
class Unlike:
    step: int
    values: dict[str, Value]
    had_other_inputs: bool  # so that it proves nothing


def first_unlike(evidence: Evidence) -> Unlike | None:
    """Rounding can send one sample to another code, once. A fault shows again, or parts the replicas."""
    one = evidence.comparison.one
    steps = [gap.step for gap in evidence.compared if gap.step < evidence.agreement.finite_until]
    wrong = [(step, values) for step in steps if one and (values := unlike_one_device(evidence, one, step))]
    if not wrong:
        return None
    # Later inputs may differ because the state does, but not the first.
    first = Unlike(*wrong[0], _had_other_inputs(evidence, wrong[0][0]))
    is_no_accident = len(wrong) > 1 or any(replicas.drifts(evidence.recording, "updated", "train"))
    return first if first.had_other_inputs or is_no_accident else None


def _had_other_inputs(evidence: Evidence, step: int) -> bool:
    gap = next((gap for gap in evidence.gaps if gap.step == step), None)
    if gap is None:
        return False
    return doubts.unmatched_input(evidence, step) is not None or doubts.joins_failed(evidence, gap)


def may_follow_a_shard(evidence: Evidence, tensors: Collection[str]) -> bool:
    """False only if the ranks each computed the same values, and none was given another's."""
    ranks = evidence.ranks
    if len({rank.start.pid for rank in ranks}) < 2:
        return True  # towers may share one copy
    if any(
        name in drift.values for drift in replicas.drifts(evidence.recording, "updated", "train") for name in tensors
    ):
        return True
    for calls in zip(*(rank.of(WrapperCall) for rank in ranks)):
        if any(len({call.buffers.get(name) for call in calls}) > 1 for name in tensors):
            return True
    return _broadcasts_by_hand(ranks[0])


def _broadcasts_by_hand(rank: Process) -> bool:
    own_calls = (call for call in rank.of(Collective) if call.step > 1 and call.kind == "broadcast")
    wrapper_lines = {call.site for call in rank.of(WrapperCall)}
    return any(call.site not in wrapper_lines for call in own_calls)


def unlike_one_device(evidence: Evidence, one: Process, step: int) -> dict[str, Value]:
    """Those that the ranks begin the next step with otherwise than one device does, as the line at fault left them."""
    rank = evidence.comparison.candidate.ranks[0]
    before, updated = replicas.in_use(rank, step), replicas.values_at(rank, step, "updated")
    updated_alone, after_alone = replicas.values_at(one, step, "updated"), replicas.in_use(one, step + 1)
    floors = _rounding_floors(updated_alone)
    found = {}
    for name, after in _comparable(evidence, replicas.in_use(rank, step + 1)).items():
        moments = (before, updated, updated_alone, after_alone)
        if not all(name in values and values[name].blob.shape == after.blob.shape for values in moments):
            continue
        start, floor = before[name], floors[name]
        if not _differs(after, updated_alone[name], start, floor):
            continue
        # The reference is handed the ranks' value after each update, so either half of the step may be wrong.
        if _differs(updated[name], updated_alone[name], start, floor):
            written = updated_alone[name]
        elif _differs(after, after_alone[name], start, floor):
            written = after_alone[name]
        else:
            continue
        if not _follows_other_data(evidence, one, step, name, written):
            found[name] = written if written.written_at else after
    return found


def _comparable(evidence: Evidence, values: dict[str, Value]) -> dict[str, Value]:
    trained = trained_names(evidence)
    # Where layers normalise each shard apart, that is the finding, and their running figures follow from it.
    left_out = {"running-statistic"} if evidence.first.of(Normalise) else set()
    return {
        name: value
        for name, value in values.items()
        if name not in trained and not value.piece and value.kind not in left_out
    }


def _follows_other_data(evidence: Evidence, one: Process, step: int, name: str, written: Value) -> bool:
    """Outside the model, a reference that was handed its inputs works on data of its own, and gets another value."""
    if not (written.written_outside and was_handed_inputs(one, step)):
        return False
    calls = [call for rank in evidence.ranks for call in rank.of(WrapperCall, step + 1)]
    apart_before_broadcast = len({call.buffers[name] for call in calls if name in call.buffers}) > 1
    return not apart_before_broadcast


def _rounding_floors(values: dict[str, Value]) -> dict[str, float]:
    """A tensor that is zero in exact arithmetic holds the rounding of what went into it.

    The size of that is taken from the largest values of its own module, or of the typical tensor if that is more.
    """
    roots = {name: math.sqrt(max(1, math.prod(value.blob.shape))) for name, value in values.items()}
    floats = (name for name, value in values.items() if "float" in value.blob.dtype)
    magnitudes = {
        name: size for name in floats if math.isfinite(size := gradients.norm(values[name].sketch) / roots[name])
    }
    usual = statistics.median(magnitudes.values()) if magnitudes else 0.0
    by_module: dict[str, float] = defaultdict(lambda: usual)
    for name, magnitude in magnitudes.items():
        module = names.module_of(name)
        by_module[module] = max(by_module[module], min(magnitude, MAX_SIBLING_RATIO * usual))
    return {name: ROUNDING * roots[name] * by_module[names.module_of(name)] for name in values}


def _differs(value: Value, alone: Value, start: Value, floor: float) -> bool:
    of_the_value = OF_THE_VALUE + HALF_EPSILONS.get(alone.blob.dtype, 0)
    limit = OF_THE_CHANGE * gradients.norm(alone.sketch - start.sketch) + of_the_value * gradients.norm(alone.sketch)
    return gradients.norm(value.sketch - alone.sketch) > limit + floor
