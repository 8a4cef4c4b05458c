"""Finds out which of the numbers that differ after an evaluation are scores, and whether we made them differ."""

import math
from dataclasses import dataclass

from samestep.analysis import scores
from samestep.analysis.evidence import Evidence
from samestep.analysis.scores import Difference, Numbers
from samestep.experiments import reach
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, from_the_start
from samestep.recording.events import Backward
from samestep.recording.plan import Changes
from samestep.recording.reader import Process

MOVED = 0.005  # a figure such as the memory in use wavers by less
SAME_LOSS = 1e-4
MAX_EVALUATIONS = 3
NO_SCORE = "some numbers differ, and none that was reported could be shown to be a score"


@dataclass(frozen=True)
class Scores:
    wrong: list[Difference]
    is_certain: bool = True  # one device's own loader gave the same samples, and a score that differs too
    failure: str = ""  # why nothing is known


def comparable_steps(evidence: Evidence) -> dict[int, str]:
    """The first few steps at which the ranks evaluate, each with the reason if it cannot be compared."""
    ranks, one = evidence.comparison.source.ranks, evidence.comparison.one
    steps = sorted({step for rank in ranks for step in scores.evaluations(rank)})
    sound = [step for step in steps if step < evidence.agreement.sound_until][:MAX_EVALUATIONS]
    return {step: scores.why_not_comparable(ranks, one, step) for step in sound} if one else {}


def differences(evidence: Evidence) -> tuple[list[Difference], int]:
    steps = [step for step, obstacle in comparable_steps(evidence).items() if not obstacle]
    one = evidence.comparison.one
    return scores.differences(evidence.comparison.source.ranks, one, steps) if one and steps else ([], 0)


def _applies(evidence: Evidence) -> bool:
    return bool(evidence.compared) and bool(differences(reach.furthest(evidence))[0])


def _perform(first: Evidence, lab: Lab) -> tuple[Evidence, Scores | None]:
    if lab.has_errors(first):
        return first, Scores([], failure="they are looked into once no other error is left")
    evidence = reach.furthest(first)
    suspects, num_compared = differences(evidence)
    any_agree = num_compared > len(suspects)
    steps = from_the_start(evidence, min(evidence.compared[-1].step, max(entry.place.step for entry in suspects)))
    spoiling = Trial("telling scores from other numbers", "reference", Changes(spoil_scores=True), steps)
    dawdling = Trial("telling scores from times", "reference", Changes(dawdle=True), steps)
    all_shown = True
    for trial, stays in ((spoiling, _follows_the_model), (dawdling, _is_steady)):
        one = next(iter(lab.run(evidence, trial).recording.ranks), None)
        if one is None or not _trains_alike(evidence, one) or not scores.reported(one):
            return first, Scores([], failure="a run that tells scores from other numbers failed")
        numbers = scores.reported(one)
        all_shown &= all(entry.place in numbers for entry in suspects)
        suspects = [entry for entry in suspects if stays(entry, numbers)]
        if not suspects:
            return first, Scores([], failure="" if any_agree and all_shown else NO_SCORE)
    return first, _on_its_own_loader(evidence, lab, suspects, steps)


def _follows_the_model(entry: Difference, spoiled: Numbers) -> bool:
    return entry.place in spoiled and not math.isclose(spoiled[entry.place].value, entry.alone.value, rel_tol=MOVED)


def _is_steady(entry: Difference, slower: Numbers) -> bool:
    return entry.place in slower and slower[entry.place].text == entry.alone.text


def _trains_alike(evidence: Evidence, control: Process) -> bool:
    """If not, what was taken for an evaluation is part of the step."""
    one = evidence.comparison.one
    pairs = zip(one.of(Backward) if one else [], control.of(Backward))
    return all(math.isclose(a.loss or 0, b.loss or 0, rel_tol=SAME_LOSS) for a, b in pairs)


def _on_its_own_loader(evidence: Evidence, lab: Lab, suspects: list[Difference], steps: range) -> Scores:
    """The reference read the ranks' batches joined, which a script that counts its batches does not expect."""
    ranks = evidence.comparison.source.ranks
    if any(scores.was_cut_short(ranks, entry.place.step) for entry in suspects):
        return Scores(suspects, is_certain=False)
    trial = Trial("evaluating on one device's own loader", "reference", Changes(own_evaluation=True), steps)
    one = next(iter(lab.run(evidence, trial).recording.ranks), None)
    if one is None:
        return Scores(suspects, is_certain=False)
    own = scores.reported(one)
    left = [entry for entry in suspects if entry.place not in own or not own[entry.place].equals(entry.on_ranks)]
    certain = [
        Difference(entry.place, entry.by_rank, own[entry.place])
        for entry in left
        if entry.place in own and not scores.why_not_comparable(ranks, one, entry.place.step)
    ]
    return Scores(certain) if certain else Scores(left, is_certain=False)


TELL_SCORES = Experiment(Stage.SCORES, _applies, _perform)
