"""A gradient is never reduced."""

from collections.abc import Iterator

import numpy as np

from samestep.analysis import collectives, fit, gradients, replicas, samples
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording.events import Backward, Collective, Update, WrapperCall
from samestep.rules.phrases import gap_note, proof, some, subjects


def check(evidence: Evidence) -> Iterator[Finding]:
    """Gradients that differ, and weights that part because of it. No reference is needed."""
    drift, known = evidence.drift, replicas.steps(evidence.ranks)
    for step in (step for step in known if drift and step <= drift.step):
        found = gradients.updates(evidence.ranks, step)
        if drift and set(names := replicas.unsynced(found)) & set(drift.names):
            yield _finding(evidence, found, names, next((gap for gap in evidence.gaps if gap.step == step), None))
            return
    yield from _unshared(evidence)


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    if not gap.ranks[0].reduces and (names := replicas.unsynced(gap.ranks)):
        return _finding(evidence, gap.ranks, names, gap)
    weighting = fit.reweigh(gap)
    if (
        weighting is None
        or weighting.used is None
        or np.abs(weighting.used).min() > 1e-4 * np.abs(weighting.used).max()
    ):
        return None
    shard = weighting.parts[int(np.abs(weighting.used).argmin())].shard
    return Finding(
        "gradient-not-synced",
        f"the gradient of {'rank' if evidence.world_size > 1 else 'tower'} {shard} never reaches {some(gap.names)}",
        step=gap.step,
        ranks=(shard,) if evidence.world_size > 1 else (),
        subjects=subjects(gap.names),
        locations=at((evidence.backward_site(gap.step), "computes it"), (gap.ranks[0].site, "steps without it")),
        notes=(gap_note(gap), proof("including it", gap.size, gap.size_after(weighting.corrected))),
        help="average the gradients of all shards before the optimizer steps",
        confirmed=True,
    )


def _finding(evidence: Evidence, found: list[Update], names: list[str], gap: Gap | None) -> Finding:
    step = found[0].step
    # Clipping spreads one local gradient's norm over all the others.
    before = gradients.differing(found[-1].unclipped, found[0].unclipped) if found[0].clip_site else []
    names = [name for name in names if name in before] or names
    backward, wrap = evidence.backward_site(step), evidence.landmark("wrap")
    entered = next((entry.site for entry in samples.model_inputs(evidence.first, step)), None)
    reductions = [call for call in evidence.first.of(Collective, step) if call.kind == "all_reduce" and call.size > 1]
    partial = len(names) < len(found[0].gradients)
    places = [
        (backward, "leaves the gradient local"),
        (entered, "runs the model"),
        (wrap, "reduces only what it wraps"),
    ]
    calls = evidence.first.of(WrapperCall, step)
    if any(event.in_forward for event in evidence.first.of(Backward, step)):
        places = [(found[0].site, "steps with the local gradient"), (backward, "runs inside the forward pass")]
        advice = (
            "no wrapper reduces a backward pass that runs inside the model's own forward pass. "
            f"all_reduce the gradient of {some(names)}, and divide it by the world size, before this step"
        )
    elif partial:
        places.insert(0, places.pop() if wrap else (reductions[-1].site if reductions else None, "leaves these out"))
        advice = f"put {some(names)} inside the wrapped module, or all_reduce the gradient before the step"
    elif calls and not calls[-1].syncs:
        advice = "reduce on the last micro-batch before the step: only the earlier ones belong under no_sync()"
    elif evidence.watched:
        advice = "reduce each gradient before the step; `samestep check` shows why that does not happen"
    elif wrap and not calls:
        advice = (
            f"call the wrapper, {evidence.code.assigned_name(wrap, 'model')}(...); "
            "its .module and other methods bypass the reduction"
        )
    elif wrap:
        advice = "all_reduce each gradient after the last backward pass, since the wrapper does not reduce that one"
    else:
        advice = "wrap the model in DistributedDataParallel, or all_reduce each gradient before the step"
    averaged = fit.reweigh(gap) if gap else None
    notes = [gap_note(gap)] if gap else []
    if gap and averaged:
        notes.append(proof("reducing them over the ranks", gap.size, gap.size_after(averaged.corrected)))
    return Finding(
        "gradient-not-synced",
        f"each rank updates {some(names)} with its own gradient",
        step=step,
        ranks=tuple(
            collectives.odd_ones(
                {rank: u.gradients[names[0]].blob if names[0] in u.gradients else None for rank, u in enumerate(found)}
            )
        ),
        subjects=subjects(names),
        locations=at(*places),
        notes=tuple(notes),
        help=advice,
        confirmed=averaged is not None,
    )


def _unshared(evidence: Evidence) -> Iterator[Finding]:
    """Towers that each train a variable of their own, where one device has a single one."""
    step = min(replicas.steps(evidence.ranks), default=0)
    update, own = evidence.first.last(Update, step), evidence.one and evidence.one.last(Update, step)
    if not update or not own or not evidence.one:
        return
    shapes = {value.blob.shape for value in own.gradients.values()}
    known = replicas.values_at(evidence.one, step, "updated")
    by_rank = [{name for part in u.parts for name in part} for u in gradients.updates(evidence.ranks, step)]
    extra = [n for n, value in update.gradients.items() if n not in known and value.blob.shape in shapes]
    if names := [name for name in extra if sum(name in own_names for own_names in by_rank) <= 1]:
        value = replicas.values_at(evidence.first, step, "train", "updated").get(names[0])
        yield Finding(
            "gradient-not-synced",
            f"{some(names)} exists only with several towers, and is trained on one tower's shard",
            step=step,
            subjects=subjects(names),
            locations=at((value.written_at if value else None, "makes a new one for each tower"), (update.site, "")),
            help="create the variable once, and let every tower use that one",
        )
