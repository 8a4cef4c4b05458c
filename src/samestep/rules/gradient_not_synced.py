"""A gradient is never reduced."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from samestep.analysis import collectives, fit, gradients, piece_factors, replicas, samples
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.analysis.layout import Layout
from samestep.findings import Candidate, Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import SPLIT, Backward, Collective, Update, WrapperCall
from samestep.rules.phrases import gap_note, proof, some, subjects
from samestep.rules.rule import NO_STEP, Occasion, Rule

TOPIC = "replicas"
NO_WEIGHT = 1e-4  # of the largest weight: what a fit gives a gradient that was never added
# By variant.
ADVICE = {
    "in-forward": "no wrapper reduces a backward pass that runs inside the model's own forward pass. "
    "all_reduce the gradient of {names}, and divide it by the world size, before this step",
    "outside-wrapper": "put {names} inside the wrapped module, or all_reduce the gradient before the step",
    "deferred": "reduce on the last micro-batch before the step",
    "watched": "reduce each gradient before the step; `samestep check` shows why that does not happen",
    "bypassed": "call the model through the wrapper that reduces its gradients",
    "unreduced-pass": "all_reduce each gradient after the last backward pass, "
    "since the wrapper does not reduce that one",
    "split": "each rank uses {names} on its own slice of the work, so all_reduce the gradient before the step, "
    "over the ranks that split the model. The backward pass must also sum the gradient of a sliced layer's input",
    "tied": "{names} is tied to a weight on another stage. all_reduce the two gradients between those stages",
    "unwrapped": "all_reduce each gradient before the step",
}


def check(evidence: Evidence) -> Iterator[Result]:
    """Gradients that differ, and weights that part because of it. No reference is needed."""
    drift, steps = evidence.agreement.drift, evidence.agreement.steps
    if not steps:
        yield Skipped(TOPIC, NO_STEP)
    elif finding := (drift and _behind(evidence, drift)) or _unshared(evidence, steps[0]):
        yield finding
    else:
        yield Passed(TOPIC if evidence.world_size > 1 and not drift else "")


def _behind(evidence: Evidence, drift: replicas.Drift) -> Finding | None:
    # Partners do not reduce what they compute alike, so their gradients part as soon as their weights have.
    last_step = drift.step - 1 if evidence.setting(SPLIT) else drift.step
    for step in (step for step in evidence.agreement.steps if step <= last_step):
        found = gradients.updates(evidence.recording, step)
        unsynced = replicas.unsynced(found)
        if unsynced and evidence.gaps and piece_factors.find(found):
            return None  # a local clip parted them
        if set(unsynced) & set(drift.names):
            return _local_gradient(evidence, found, unsynced, next((g for g in evidence.gaps if g.step == step), None))
    return None


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    if piece_factors.find(gap.ranks):
        return None
    if not gap.ranks[0].reduces and (unsynced := replicas.unsynced(gap.ranks)):
        return _local_gradient(evidence, gap.ranks, unsynced, gap)
    weighting = fit.reweigh(gap)
    if weighting is None or weighting.used is None:
        return None
    weights = np.abs(weighting.used)
    if weights.min() > NO_WEIGHT * weights.max():
        return None
    shard = weighting.parts[int(weights.argmin())].shard
    return Finding(
        RULE.cause,
        f"the gradient of {evidence.shards.word} {shard} never reaches {some(gap.names)}",
        step=gap.step,
        ranks=(shard,) if evidence.world_size > 1 else (),
        subjects=subjects(gap.names),
        locations=at((evidence.backward_site(gap.step), "computes it"), (gap.ranks[0].site, "steps without it")),
        notes=(gap_note(gap), proof("including it", gap.size, gap.size_after(weighting.corrected))),
        help="average the gradients of all shards before the optimizer steps",
        confirmed=True,
    )


def _local_gradient(evidence: Evidence, found: list[Update], unsynced: list[str], gap: Gap | None) -> Finding:
    if found[0].clip_site:  # clipping spreads one local gradient's norm over all the others
        before = gradients.differing(found[-1].unclipped, found[0].unclipped)
        unsynced = [name for name in unsynced if name in before] or unsynced
    variant = _variant(evidence, found[0], unsynced)
    notes = [gap_note(gap)] if gap else []
    averaged = fit.reweigh(gap) if gap else None
    if gap and averaged:
        notes.append(proof("reducing them over the ranks", gap.size, gap.size_after(averaged.corrected)))
    copies = Layout.of_gradients(found).copies(unsynced[0])
    blobs = (
        {rank: (value := found[rank].gradients.get(unsynced[0])) and value.blob for rank in ranks} for ranks in copies
    )
    return Finding(
        RULE.cause,
        f"each rank updates {some(unsynced)} with its own gradient",
        step=found[0].step,
        ranks=tuple(sorted(rank for by_rank in blobs for rank in collectives.odd_ones(by_rank))),
        subjects=subjects(unsynced),
        locations=at(*_places(evidence, found[0], variant)),
        notes=tuple(notes),
        help=ADVICE[variant].format(names=some(unsynced)),
        confirmed=averaged is not None,
        variant=variant,
    )


def _variant(evidence: Evidence, update: Update, unsynced: list[str]) -> str:
    """Why the gradient stayed local."""
    calls = evidence.first.of(WrapperCall, update.step)
    if any(event.in_forward for event in evidence.first.of(Backward, update.step)):
        return "in-forward"
    if any(len(group) > 1 for group in evidence.split.groups) and _differ_between_partners(evidence, update, unsynced):
        holders = Layout.of_gradients(gradients.updates(evidence.recording, update.step)).copies(unsynced[0])[0]
        return "tied" if len(set(map(evidence.split.stage_of, holders))) > 1 else "split"
    if len(unsynced) < len(update.gradients):
        return "outside-wrapper"
    if calls and not calls[-1].syncs:
        return "deferred"
    if evidence.watched:
        return "watched"
    if not evidence.landmark("wrap"):
        return "unwrapped"
    return "unreduced-pass" if calls else "bypassed"


def _differ_between_partners(evidence: Evidence, update: Update, unsynced: list[str]) -> bool:
    found = gradients.updates(evidence.recording, update.step)
    return any(unsynced[0] in replicas.unsynced([found[rank] for rank in group]) for group in evidence.split.groups)


def _places(evidence: Evidence, update: Update, variant: str) -> list[Candidate]:
    step, wrap = update.step, evidence.landmark("wrap")
    backward = evidence.backward_site(step)
    if variant == "in-forward":
        return [(update.site, "steps with the local gradient"), (backward, "runs inside the forward pass")]
    entered = [(entry.site, "runs the model") for entry in samples.model_inputs(evidence.first, step)[:1]]
    training: list[Candidate] = [(backward, "leaves the gradient local"), *entered]
    if wrap:
        wrapping = (wrap, "reduces only what it wraps")
        return [wrapping, *training] if variant == "outside-wrapper" else [*training, wrapping]
    reductions = [call for call in evidence.first.of(Collective, step) if call.kind == "all_reduce" and call.size > 1]
    if variant == "outside-wrapper" and reductions:
        return [(reductions[-1].site, "leaves these out"), *training]
    return training


def _unshared(evidence: Evidence, step: int) -> Finding | None:
    """Towers that each train a variable of their own, where one device has a single one."""
    extra = _trained_on_several_only(evidence, step)
    if not extra:
        return None
    value = replicas.values_at(evidence.first, step, "train", "updated").get(extra[0])
    return Finding(
        RULE.cause,
        f"{some(extra)} exists only with several towers, and is trained on one tower's shard",
        step=step,
        subjects=subjects(extra),
        locations=at(
            (value.written_at if value else None, "makes a new one for each tower"), (evidence.update_site(step), "")
        ),
        help="create the variable once, and let every tower use that one",
    )


def _trained_on_several_only(evidence: Evidence, step: int) -> list[str]:
    alone = evidence.one.last(Update, step) if evidence.one else None
    if evidence.one is None or alone is None:
        return []
    found = gradients.updates(evidence.recording, step)
    shapes = {value.blob.shape for value in alone.gradients.values()}
    known = replicas.values_at(evidence.one, step, "updated")
    num_trainers = Counter(name for update in found for name in set().union(*update.parts))
    extra = [name for name, value in found[0].gradients.items() if name not in known and value.blob.shape in shapes]
    return [name for name in extra if num_trainers[name] <= 1]


RULE: Rule = Rule(
    "gradient-not-synced",
    140,
    TOPIC,
    check,
    explain,
    occasions=Occasion.CHECK | Occasion.WATCHED_STEP,
    parts_the_ranks=True,
)
