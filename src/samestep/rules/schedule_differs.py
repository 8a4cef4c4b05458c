"""The schedule changes with the world size though the global batch does not."""

from collections.abc import Iterator
from dataclasses import replace

from samestep.analysis import schedules
from samestep.analysis.evidence import Evidence
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Update
from samestep.recording.plan import Changes
from samestep.rules.rule import NO_REFERENCE, Rule

AGAINST_ONE_DEVICE = "the learning rate against one device's"
MARGIN = 1.01  # a scaled rate may have been rounded


def _bends_with_a_larger_batch(evidence: Evidence) -> bool:
    return evidence.batch_grows and schedules.first_bend(evidence) is not None


def _use_own_length(evidence: Evidence, lab: Lab) -> tuple[Evidence, bool]:
    """Whether the reference's schedule was built from len(loader), which is the ranks' own there."""
    steps = range(1, (schedules.first_bend(evidence) or 1) + 1)
    run = lab.run(evidence, Trial("measuring the schedule", "reference", Changes(own_length=True), steps))
    if evidence.one is None or not run.recording.ranks:
        return evidence, False
    pairs = zip(evidence.one.of(Update), run.recording.ranks[0].of(Update))
    return evidence, any(first.settings != natural.settings for first, natural in pairs)


FOLLOWS_LOADER_LENGTH = Experiment(Stage.SCHEDULE, _bends_with_a_larger_batch, _use_own_length)


def check(evidence: Evidence) -> Iterator[Result]:
    difference = schedules.first_difference(evidence)
    if evidence.compared and evidence.compared[0].reference.by_hand:
        yield Passed()  # the rate shows in the update alone
    elif not schedules.can_be_compared(evidence):
        why = "the 1-rank run has other groups of parameters" if evidence.compared else NO_REFERENCE
        yield Skipped(AGAINST_ONE_DEVICE, why)
    elif difference is None or evidence.made_good:
        yield Passed()
    elif evidence.batch_sizes is None and evidence.world_size > 1:
        yield Skipped(AGAINST_ONE_DEVICE, "it differs, but the global batch is not known")
    else:
        yield _judge(evidence, difference) or Passed()


def _judge(evidence: Evidence, difference: schedules.Difference) -> Finding | None:
    step, key, on_ranks, on_one_device = difference
    values = f"{key} is {on_ranks:.6g} at step {step}, where one device has {on_one_device:.6g}"
    finding = _finding(evidence, difference, f"{values} with the same global batch")
    sizes = evidence.batch_sizes
    if sizes is None or not sizes.differ:
        return finding
    finding = replace(finding, notes=(values,))
    growth, factor = sizes.on_all_ranks / sizes.on_one_device, schedules.rate_factor(evidence)
    if factor > MARGIN * growth:
        message = f"the learning rate grows {factor:.3g} times, but the global batch only {growth:.3g} times"
        return replace(finding, message=message)
    if _counts_ranks_twice(evidence):
        message = "the schedule counts the ranks twice: len(loader) is already one rank's share"
        return replace(finding, message=message, step=schedules.first_bend(evidence))
    if MARGIN * factor < 1 and growth > 1:
        message = f"the learning rate falls to {factor:.3g} times its value while the global batch grows"
        return replace(finding, message=message, severity="warning")
    return None


def _counts_ranks_twice(evidence: Evidence) -> bool:
    """The rates bend apart even though the reference's schedule was built from the ranks' own len(loader)."""
    if not FOLLOWS_LOADER_LENGTH.result(evidence):
        return False
    return not (schedules.is_scaled(evidence) and schedules.is_scaled_above_a_floor(evidence))


def _finding(evidence: Evidence, difference: schedules.Difference, message: str) -> Finding:
    optimizer = (evidence.landmark("optimizer"), "is given the rate")
    scheduler = (evidence.landmark("scheduler"), "is given the schedule's length")
    update = (evidence.update_site(difference.step), "")
    if schedules.is_scaled(evidence):
        places = [optimizer, (scheduler[0], ""), update]
        advice = "scale the rate by the global batch, once; the world size enters only if the batch size is per rank"
    else:
        places = [scheduler, update, (optimizer[0], "")]
        advice = "count optimizer steps as epochs * len(loader), and step the scheduler once for each"
    return Finding(
        RULE.cause,
        message,
        step=difference.step,
        ranks=evidence.all_ranks,
        subjects=(difference.key,),
        locations=at(*places),
        help=advice,
    )


RULE: Rule = Rule(
    "schedule-differs", 220, "learning rate", check, experiments=(FOLLOWS_LOADER_LENGTH,), follows_from_parting=True
)
