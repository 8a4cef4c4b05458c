"""The same gradient gives another update."""

from collections.abc import Iterator

from samestep.analysis import replicas, updates
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap, norm
from samestep.analysis.moves import SAME_UPDATE
from samestep.analysis.updates import Judged, Mismatch
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Update, Value
from samestep.rules.phrases import percent, some, subjects
from samestep.rules.rule import NO_REFERENCE, Rule

TOPIC = "updates"
SAME_PARAMETERS = (
    "choose the optimizer's parameters, and those to freeze, in a way that holds on any number of devices: "
    "wrapping a model changes their names, and sharding it replaces them"
)
ADVICE = {
    "unmoved": "make sure that some rank updates every tensor, the remainder of an uneven share too",
    "pieces": "reduce each norm or statistic that the optimizer takes over the ranks: each holds only a piece",
    "edited": "make this line do the same on any number of devices",
    "groups": SAME_PARAMETERS,
    "": "look for settings or state of the optimizer that depend on the number of devices",
}


def check(evidence: Evidence) -> Iterator[Result]:
    if evidence.one is None or not evidence.compared:
        yield Skipped(TOPIC, NO_REFERENCE)
    elif evidence.made_good:
        yield Passed()
    else:
        yield _verdict(evidence, evidence.updates)


def _verdict(evidence: Evidence, judged: Judged) -> Result:
    if proved := judged.proved:
        return _finding(evidence, [entry for entry in proved if entry.step == proved[0].step])
    if judged.scaled:
        return Skipped(TOPIC, "an optimizer that reduces the gradients itself gives them another scale")
    if judged.cut_short:
        return Skipped(TOPIC, judged.cut_short)
    if len(judged.steps) < (updates.MIN_STEPS if judged.rough or judged.mismatches else 1):
        return Skipped(TOPIC, "too few steps were compared")
    if not judged.close - judged.rough:
        return Passed(TOPIC, f"within {percent(updates.ROUGH_LIMIT_OF_ALL)}")
    large = f"; {len(judged.rough)} of the tensors within {percent(updates.ROUGH_LIMIT_OF_ALL)}" if judged.rough else ""
    return Passed(TOPIC, f"within {percent(SAME_UPDATE)}{large}")


def _finding(evidence: Evidence, mismatches: list[Mismatch]) -> Finding:
    worst = max(mismatches, key=lambda entry: entry.share)
    names = list(dict.fromkeys([worst.name, *(entry.name for entry in mismatches)]))
    variant = _variant(evidence, worst)
    message = f"the same gradient moves {some(names)} otherwise than on one device, by {percent(worst.share)}"
    if variant == "unmoved":
        unmoved = [entry.name for entry in mismatches if not entry.on_ranks.any()]
        message = f"the update leaves out {some(unmoved)}, which one device moves"
    update = (evidence.update_site(worst.step), "makes the update")
    optimizer = (evidence.landmark("optimizer", worst.step), "the optimizer is made here")
    places = [optimizer, update] if variant == "groups" else [update, optimizer]
    return Finding(
        RULE.cause,
        message,
        step=worst.step,
        ranks=evidence.all_ranks,
        subjects=subjects(names),
        locations=at((worst.written_at, "changes it after the update"), *places),
        notes=(f"{worst.name} moves by {norm(worst.on_ranks):.3g}, and by {norm(worst.alone):.3g} on one device",),
        help=ADVICE[variant],
        variant=variant,
    )


def _variant(evidence: Evidence, worst: Mismatch) -> str:
    gap = evidence.at_step(worst.step)
    if worst.written_at:
        return "edited"
    if gap and len(gap.reference.group_sizes) > 1 and gap.ranks[0].group_sizes != gap.reference.group_sizes:
        return "groups"
    if not worst.on_ranks.any():
        return "unmoved"
    return "pieces" if evidence.values_at(worst.step, "updated")[worst.name].piece else ""


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    """A weight that only one side's optimizer gets a gradient for, since the other froze it or left it out."""
    one = evidence.comparison.one
    if one is None:
        return None
    on_ranks, alone = evidence.values_at(gap.step, *replicas.MOMENTS), replicas.in_use(one, gap.step)
    left_by_ranks = [name for name in gap.names if _is_left_out(name, gap.ranks, on_ranks)]
    left_by_one = [name for name in gap.names if name in on_ranks and _is_left_out(name, [gap.reference], alone)]
    if left_by_ranks:
        message = f"one device trains {some(left_by_ranks)}, and the ranks do not"
    elif left_by_one:
        message = f"the ranks train {some(left_by_one)}, and one device does not"
    else:
        return None
    names, values = (left_by_ranks, on_ranks) if left_by_ranks else (left_by_one, alone)
    why = "is frozen" if values[names[0]].kind == "frozen" else "gets a gradient, but no optimizer holds it"
    return Finding(
        RULE.cause,
        message,
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects(names),
        locations=at(
            (evidence.landmark("optimizer", gap.step), "is given the parameters"),
            (evidence.landmark("wrap", gap.step), "wraps the model"),
            (gap.ranks[0].site, ""),
        ),
        notes=(f"{'on the ranks' if left_by_ranks else 'on one device'}, {names[0]} {why}",),
        help=SAME_PARAMETERS,
        variant="groups",
    )


def _is_left_out(name: str, found: list[Update], values: dict[str, Value]) -> bool:
    if name not in values or any(name in update.gradients for update in found):
        return False
    return values[name].kind == "frozen" or all(any(name in part for part in update.copies) for update in found)


RULE: Rule = Rule("update-differs", 125, TOPIC, check, explain, follows_from_parting=True)
