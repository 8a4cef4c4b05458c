"""Runs that test the reference itself: its randomness, and its guesses."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from samestep.analysis import fit, gradients, obstacles, samples, scales
from samestep.analysis.comparison import JOINS, REWRITES
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, from_the_start, one_step
from samestep.recording.events import Chance, Draw
from samestep.recording.plan import Changes

MAX_NAMES_TRIED = 6  # each costs a run
REMAINS = 0.5  # a gap that keeps this share of its size without a rewrite does not come from the rewrite
SURVIVES = 0.1  # a control that moves the gradient by less than this share of the gap leaves the gap standing


def _has_unreplayed_randomness(evidence: Evidence) -> bool:
    one = evidence.one
    if one is None or evidence.comparison.candidate is not evidence.recording:
        return False
    steps = [gap.step for gap in evidence.gaps]
    # The masks of slices, stages and experts are not put back together.
    if evidence.split.shares_work and any(draw.module for step in steps for draw in one.of(Draw, step)):
        return True
    if evidence.controls.joins_hold is False and any(evidence.comparison.guesses(step, ["draw"]) for step in steps):
        return True
    return any(one.of(Chance, step) or samples.draws_on_merged_axis(one, step) for step in steps)


def _fix_randomness(evidence: Evidence, lab: Lab) -> tuple[Evidence, None]:
    comparison = lab.compare_with_fixed_randomness(evidence)
    if comparison is None:
        return evidence, None
    return _with_joins(replace(evidence, comparison=comparison), hold=None), None


def _has_rewrites(evidence: Evidence) -> bool:
    return bool(evidence.gaps and evidence.comparison.guesses(evidence.gaps[-1].step, REWRITES))


def _control_rewrites(evidence: Evidence, lab: Lab) -> tuple[Evidence, None]:
    """A variable may only look like a batch size. If the gap closes when it is left alone, it was none."""
    explanations = lab.explanations(evidence)
    if not explanations.open_gaps and "gradient-scale" not in explanations.causes:
        return evidence, None
    gap = (explanations.open_gaps or evidence.gaps)[0]
    untested = replace(evidence, controls=replace(evidence.controls, rewrites_hold=False))
    harmless: set[str] = set()
    for number, (names, changes, counts_ranks) in enumerate(_rewrites_to_try(evidence, gap.step)):
        if harmless.issuperset(names):
            continue
        if number > MAX_NAMES_TRIED:
            return untested, None
        title = f"replaying with {', '.join(names)} left alone"
        # It may become the first reference, so it walks from the first step as that one does.
        run = lab.run(evidence, Trial(title, "reference", changes, from_the_start(evidence)))
        if run.timed_out:
            return untested, None
        control = run.compared_in(evidence)
        is_the_same_model = run.finished and not obstacles.other_parameters(replace(control, reference=run.recording))
        new = control.at_step(gap.step) if is_the_same_model else None
        if new is None:
            continue  # one device cannot take the whole step without this rewrite
        if not gradients.differing(new.expected, gap.expected):
            harmless.update(names)
        may_divide = counts_ranks or scales.is_summed(control, gap.step)
        if _gap_remains(gap, new, may_divide):
            continue
        if may_divide:
            return untested, None  # a divisor of one term only can be right or wrong, and no run tells which
        return _as_first_reference(evidence, control), None
    return evidence, None


class LeftAlone(NamedTuple):
    names: list[str]
    changes: Changes
    counts_ranks: bool  # it was taken for the world size, or for a degree of parallelism


def _rewrites_to_try(evidence: Evidence, step: int) -> Iterator[LeftAlone]:
    """All batch sizes at once, then each variable alone."""

    def guessed(kind: str) -> list[str]:
        return list(dict.fromkeys(guess.subject for guess in evidence.comparison.guesses(step, [kind])))

    sizes = guessed("batch-size")
    if len(sizes) > 1:
        yield LeftAlone(sizes, Changes(leave_alone=sizes), counts_ranks=False)
    for name in sizes:
        yield LeftAlone([name], Changes(leave_alone=[name]), counts_ranks=False)
    for name in guessed("world-size"):
        yield LeftAlone([name], Changes(leave_alone=[name]), counts_ranks=True)
    for name in guessed("degree"):
        no_degrees = [*evidence.comparison.baseline_changes.no_degrees, name]
        yield LeftAlone([name], Changes(no_degrees=no_degrees), counts_ranks=True)


def _gap_remains(gap: Gap, new: Gap, may_divide: bool) -> bool:
    if new.size >= REMAINS * gap.size:
        return True
    # A batch size that turns a sum into a mean is one. Without it, a missing division would look right.
    between_references = replace(new, observed=gap.expected, names=list(new.expected))
    return may_divide and fit.common_factor(between_references) is not None


def _as_first_reference(evidence: Evidence, control: Evidence) -> Evidence:
    if evidence.comparison.baseline is evidence.reference:
        return replace(control, reference=control.comparison.baseline)
    return control


def _has_joins(evidence: Evidence) -> bool:
    return any(evidence.comparison.guesses(gap.step, JOINS) for gap in evidence.gaps)


def _control_joins(evidence: Evidence, lab: Lab) -> tuple[Evidence, None]:
    evidence = _join_in_reverse(evidence, lab)
    if evidence.controls.joins_hold is not False or not _has_unreplayed_randomness(evidence):
        return evidence, None
    # Where dropout masks met the wrong rows, the step can still be compared without them.
    fixed, _ = _fix_randomness(evidence, lab)
    if fixed is not evidence and lab.explanations(fixed).open_gaps:
        return _join_in_reverse(fixed, lab), None
    return fixed, None


def _join_in_reverse(evidence: Evidence, lab: Lab) -> Evidence:
    """Tensors that were joined rightly give the same gradient in either order of the shards."""
    gap = lab.explanations(evidence).open_gaps[0]
    if not _order_can_matter(evidence, gap.step):
        return _with_joins(evidence, hold=None)
    trial = Trial("joining the shards in another order", "reference", Changes(reverse=True), one_step(gap.step))
    run = lab.run(evidence, trial)
    new = run.compared_in(evidence).at_step(gap.step) if run.finished else None
    if new is None:
        return _with_joins(evidence, hold=False)
    moved = gradients.relative(new.expected, gap.expected)
    return _with_joins(
        evidence, hold=moved < SURVIVES * gap.size or not gap.tolerance.exceeded(new.expected, gap.expected)
    )


def _order_can_matter(evidence: Evidence, step: int) -> bool:
    comparison = evidence.comparison
    if comparison.guesses(step, ["input"]):
        return True
    draws = comparison.one.of(Draw, step) if comparison.one else []
    return bool(comparison.guesses(step, ["draw"])) and not all(draw.constant for draw in draws)


def _with_joins(evidence: Evidence, hold: bool | None) -> Evidence:
    return replace(evidence, controls=replace(evidence.controls, joins_hold=hold))


FIX_RANDOMNESS: Experiment[None] = Experiment(
    Stage.RANDOMNESS, _has_unreplayed_randomness, _fix_randomness, needs_open_gap=True
)
CONTROL_REWRITES: Experiment[None] = Experiment(Stage.CONTROL_REWRITES, _has_rewrites, _control_rewrites)
CONTROL_JOINS: Experiment[None] = Experiment(Stage.CONTROL_JOINS, _has_joins, _control_joins, needs_open_gap=True)
