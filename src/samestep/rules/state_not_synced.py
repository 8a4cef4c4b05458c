"""A buffer, moving average or codebook follows the local shard."""

from collections.abc import Iterator
from dataclasses import dataclass

from samestep.analysis import gradients, replicas, untrained
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Value
from samestep.rules.phrases import gap_note, some, subjects
from samestep.rules.rule import NO_REFERENCE, Occasion, Rule

TOPIC = "buffers"


@dataclass(frozen=True)
class Parted:
    step: int
    values: dict[str, Value]
    how: str
    ranks: tuple[int, ...] = ()


def check(evidence: Evidence) -> Iterator[Result]:
    drift = evidence.agreement.drift
    unlike = untrained.first_unlike(evidence)
    parted = None
    if unlike and not unlike.had_other_inputs and untrained.may_follow_a_shard(evidence, unlike.values):
        how = "follows a shard, where on one device it follows the whole batch"
        parted = Parted(unlike.step, unlike.values, how, evidence.all_ranks)
    if parted := parted or _between_ranks(evidence) or _between_towers(evidence):
        yield _finding(evidence, parted)
    elif unlike and unlike.had_other_inputs:
        yield Skipped(TOPIC, "they differ, but so did the 1-rank run's inputs")
    elif untrained.were_out_of_sight(evidence):
        yield Skipped(TOPIC, "the 1-rank run updated some from data of its own")
    elif not evidence.compared:
        yield Skipped(TOPIC, NO_REFERENCE)
    else:
        yield Passed("" if drift or unlike else TOPIC)
    if drift and (finding := _in_the_optimizer(evidence, drift)):
        yield finding


def _finding(evidence: Evidence, parted: Parted) -> Finding:
    tensors = list(parted.values)
    written = [(value.written_at, f"updates {name}") for name, value in parted.values.items()]
    if evidence.world_size == 1:
        variant, advice = "towers", "update it once, outside the replicas, from their gathered outputs"
    else:
        is_wrapped_buffer = evidence.landmark("wrap") and parted.values[tensors[0]].kind == "buffer"
        variant = "wrapped-buffer" if is_wrapped_buffer else ""
        advice = "all_reduce the sums and counts that go into it, then update it the same way on every rank"
    return Finding(
        RULE.cause,
        f"{some(tensors)} {parted.how}",
        step=parted.step,
        ranks=parted.ranks,
        subjects=subjects(tensors),
        locations=at(*written) or at((evidence.update_site(parted.step), "")),
        help=advice,
        variant=variant,
    )


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    """A running value in a plain variable, which no model holds and so no probe compares."""
    found = evidence.divergence_at(gap.step)
    if found is None or gap.step == evidence.compared[0].step or not found.uses_carried_value:
        return None
    op = found.pair.reference
    return Finding(
        RULE.cause,
        "a value carried over from earlier steps is different on each shard",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects([op.module, op.name]),
        locations=at((op.site, "uses it")),
        notes=(gap_note(gap),),
        help="all_reduce what goes into it, then update it the same way on every rank",
    )


def _between_ranks(evidence: Evidence) -> Parted | None:
    after_updates = list(replicas.drifts(evidence.recording, "updated"))
    drift = evidence.agreement.drift
    if drift and (parted := _as_a_step_begins(evidence, drift, after_updates)):
        return parted
    for after_update in after_updates:
        if kept := _kept_apart(evidence, after_update, recurs=len(after_updates) > 1):
            return Parted(after_update.step, kept, "follows each rank's own shard", after_update.odd_ranks)
    return None


def _as_a_step_begins(evidence: Evidence, drift: replicas.Drift, after_updates: list[replicas.Drift]) -> Parted | None:
    """Copies that were equal at first, and that no optimizer moved apart."""
    if replicas.apart_from_the_start(evidence.recording, drift):
        return None
    by_update = {name for earlier in after_updates if earlier.step < drift.step for name in earlier.names}
    by_optimizer = by_update & untrained.trained_names(evidence)
    values = {name: copies[drift.odd_ranks[-1]] for name, copies in drift.values.items() if name not in by_optimizer}
    step = drift.step if evidence.watched else max(1, drift.step - 1)  # a watched run may not have seen the one before
    return Parted(step, values, "is no longer the same on every rank", drift.odd_ranks) if values else None


def _kept_apart(evidence: Evidence, drift: replicas.Drift, recurs: bool) -> dict[str, Value]:
    """Untrained tensors that differ after an update, and that the script does not average before the next step."""
    trained, later = untrained.trained_names(evidence), replicas.in_use(evidence.first, drift.step + 1)
    kept = {}
    for name, (value, *_) in drift.values.items():
        stays = later[name].blob == value.blob if name in later else recurs
        if stays and name not in trained:
            kept[name] = value
    if evidence.one is None:
        return kept
    # The reference has answered for all but what it computed from data of its own.
    handed_inputs = untrained.was_handed_inputs(evidence.one, drift.step)
    return {name: value for name, value in kept.items() if handed_inputs and value.written_outside}


def _between_towers(evidence: Evidence) -> Parted | None:
    for step in evidence.agreement.steps[1:]:
        if apart := replicas.copies_apart(evidence.first, evidence.one, step):
            values = replicas.in_use(evidence.first, step)
            how = "is not brought up to date with the first tower's"
            return Parted(step - 1, {name: values[name] for name in apart}, how)
    return None


def _in_the_optimizer(evidence: Evidence, drift: replicas.Drift) -> Finding | None:
    def gradients_differ(step: int) -> bool:
        found = gradients.updates(evidence.recording, step)
        return bool(found and replicas.unsynced(found))

    for step in (step for step in evidence.agreement.steps if step < drift.step):
        found = gradients.updates(evidence.recording, step)
        apart = [name for name in drift.names if len({update.optimizer_state.get(name) for update in found}) > 1]
        if apart and not gradients_differ(step - 1) and not gradients_differ(step):
            return Finding(
                RULE.cause,
                f"the optimizer's state for {some(apart)} is not the same on every rank",
                step=step,
                ranks=evidence.all_ranks,
                subjects=subjects(apart),
                locations=at((found[0].site, "moves each replica its own way"), (evidence.landmark("optimizer"), "")),
                help="load or reset the optimizer's state on every rank, not on one",
            )
    return None


RULE: Rule = Rule(
    "state-not-synced",
    210,
    TOPIC,
    check,
    explain,
    occasions=Occasion.CHECK | Occasion.WATCHED_STEP,
    symptoms=("batch-statistics", "cross-sample-loss", "unexplained"),
    follows_from_parting=True,
)
