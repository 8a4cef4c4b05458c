"""State that is kept or saved is equal on all ranks, and is not one device's."""

from collections.abc import Iterator

from samestep.analysis import replicas, saved, untrained
from samestep.analysis.evidence import Evidence
from samestep.experiments import reach
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Chance, Saved
from samestep.rules.phrases import percent, some, subjects
from samestep.rules.rule import NO_REFERENCE, NOT_FOLLOWED, Rule

TOPIC = "saved tensors"
SAME_UPDATE = (
    "update it in the same way on any number of devices: "
    "look for a sum that is not divided, or a decay that follows the number of ranks"
)
MESSAGES = {
    "average": "the saved {} is not the one that one device saves",
    "accumulated": "the saved {} is not the one that one device saves",
    "unmoved": "the saved {} still holds the first weights, where one device's follows the training",
    "not-finite": "the saved {} holds a NaN or Inf, and one device's does not",
    "missing": "the checkpoint lacks {}, in whole or in part, which one device saves",
}
ADVICE = {
    "average": SAME_UPDATE,
    "accumulated": SAME_UPDATE,
    "unmoved": "pair the average with the bare model's tensors: wrapping renames them, and sharding replaces them",
    "not-finite": "reduce sums and counts before you divide: a shard may have nothing to count",
    "missing": "take the tensors from the bare model, and gather a sharded one or let each rank save to its own file",
}


def check(evidence: Evidence) -> Iterator[Result]:
    if evidence.one is None or not evidence.compared:
        yield Skipped(TOPIC, NO_REFERENCE)
        return
    yield from _kept(evidence)
    yield _saved(evidence) if evidence.follows_outputs else Skipped(TOPIC, NOT_FOLLOWED)


def _kept(evidence: Evidence) -> Iterator[Finding]:
    unlike = untrained.first_unlike(evidence)
    if unlike is None or unlike.had_other_inputs or untrained.may_follow_a_shard(evidence, unlike.values):
        return
    written = [(value.written_at, f"updates {name}") for name, value in unlike.values.items()]
    yield Finding(
        RULE.cause,
        f"{some(list(unlike.values))} is equal on all ranks, and is not one device's",
        step=unlike.step,
        ranks=evidence.all_ranks,
        subjects=subjects(unlike.values),
        locations=at(*written) or at((evidence.update_site(unlike.step), "")),
        help=SAME_UPDATE,
    )


def _saved(first: Evidence) -> Result:
    evidence = reach.furthest(first)
    ranks, one = evidence.comparison.source, evidence.comparison.one
    if not ranks.everywhere(Saved):
        return Skipped(TOPIC, reach.not_reached(first)) if reach.was_stopped(evidence) else Passed()
    compared = saved.compare(ranks.ranks, one, evidence.agreement.comparable_until) if one else None
    if compared is None or not compared.num_saves:
        return Skipped(TOPIC, "the 1-rank run did not save at the same step")
    doubts = {entry.key: _doubt(evidence, entry) for entry in compared.differences}
    if proved := [entry for entry in compared.differences if not _doubt(evidence, entry)]:
        return _finding(evidence, proved)
    if doubts:
        return Skipped(f"the saved {some(list(doubts))}", f"they differ, but {next(iter(doubts.values()))}")
    if compared.unclear:
        return Skipped(f"the saved {some(list(dict.fromkeys(compared.unclear)))}", "they differ, and may rightly do so")
    return Passed(TOPIC)


def _doubt(evidence: Evidence, entry: saved.Difference) -> str:
    """Why one device may rightly have saved something else."""
    if evidence.compared[0].step > 1:
        return "the steps before --from-step were not replayed"
    after_updates = replicas.drifts(evidence.recording, "updated")
    if any(copies[0].kind == "parameter" for drift in after_updates for copies in drift.values.values()):
        return "the ranks finish their update after the optimizer's step, which the 1-rank run cannot follow"
    if entry.kind in ("unmoved", "missing", "not-finite"):
        return ""
    if evidence.batch_grows or any(gap.ranks[0].settings != gap.reference.settings for gap in evidence.compared):
        return "they may follow the batch or the learning rate, which differ too"
    one = evidence.comparison.one
    own_data = one is None or one.of(Chance) or any(untrained.was_handed_inputs(one, s) for s in range(1, entry.step))
    return "the 1-rank run may have computed them from other data" if entry.kind == "accumulated" and own_data else ""


def _finding(evidence: Evidence, proved: list[saved.Difference]) -> Finding:
    first = proved[0]
    alike = [entry for entry in proved if (entry.step, entry.kind) == (first.step, first.kind)]
    worst = max(alike, key=lambda entry: entry.share)
    keys = [entry.key or "tensor" for entry in alike]
    return Finding(
        RULE.cause,
        MESSAGES[first.kind].format(some(keys)),
        step=first.step - 1,
        ranks=evidence.all_ranks,
        subjects=subjects(keys),
        locations=at(
            (worst.written_at, "updates it on one device" if first.kind == "unmoved" else "updates it"),
            (first.site, "saves it"),
            (evidence.landmark("wrap") if first.kind in ("unmoved", "missing") else None, "wraps the model"),
        ),
        notes=()
        if first.kind in ("missing", "not-finite")
        else (f"{worst.key or 'it'} differs by {percent(worst.share)}",),
        help=ADVICE[first.kind],
        variant=first.kind,
    )


RULE: Rule = Rule(
    "state-differs",
    215,
    TOPIC,
    check,
    experiments=(reach.REACH,),
    symptoms=("unexplained",),
    follows_from_parting=True,
)
