"""A mean of means over unequal counts."""

from dataclasses import replace

import numpy as np

from samestep.analysis import fit
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.experiments import factors, tracing
from samestep.findings import Candidate, Finding, at
from samestep.recording.events import Op, Setting
from samestep.rules.phrases import factor_text, gap_note, per_shard, proof, proofs, subjects
from samestep.rules.rule import GRADIENTS, Rule

NO_WEIGHT = 1e-12  # keeps a part that one device ignores from being divided by
MAX_REDUCTIONS_SHOWN = 2


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    weighting = fit.reweigh(gap)
    if weighting and weighting.used is not None and weighting.right.min() >= 0:
        return _from_the_fit(evidence, gap, weighting, weighting.used)
    found = evidence.divergence_at(gap.step)
    if found is None or not found.is_mean_of_means:
        return None
    word = evidence.shards.word
    return _finding(
        evidence,
        gap,
        f"each {word} averages over a count of its own, and the {word}s are then weighted equally",
        [found.pair.shards, *(pair.shards for pair in found.statistics)],
        proofs("dividing by the global count", tracing.closed_by_global_statistics(evidence)),
    )


def _from_the_fit(evidence: Evidence, gap: Gap, weighting: fit.Weighting, used: np.ndarray) -> Finding | None:
    word = evidence.shards.word
    shares = used / np.maximum(weighting.right, NO_WEIGHT)  # how much each part counts for, against what it should
    heavy, light = (weighting.parts[int(index)].shard for index in (shares.argmax(), shares.argmin()))
    if not fit.is_uneven(shares, gap.tolerance.epsilon) and not weighting.has_empty_part:
        if not _follows_the_data(evidence, gap):
            return None
        message = (
            f"each {word} divides by a figure of its own shard, "
            f"so a sample counts {factor_text(shares[0], digits=3)} times as much as on one device"
        )
    elif heavy == light and evidence.split.has_stages:
        return _of_micro_batches(evidence, gap, weighting, shares)
    elif heavy == light:
        message = f"the {word}s' losses are averaged equally, though they cover unequal counts"
    else:
        ratio = factor_text(shares.max() / shares.min(), digits=3)
        message = f"a sample on {word} {heavy} counts {ratio} times as much as one on {word} {light}"
    split = ":".join(f"{share:.3g}" for share in weighting.right / weighting.right.sum())
    remedy = proof(f"weighting the parts {split}", gap.size, gap.size_after(weighting.corrected))
    return _finding(evidence, gap, message, _reductions(evidence, gap.step), (remedy,))


def _of_micro_batches(evidence: Evidence, gap: Gap, weighting: fit.Weighting, shares: np.ndarray) -> Finding:
    ratio = factor_text(shares.max() / shares.min(), digits=3)
    remedy = proof("weighting them as one device does", gap.size, gap.size_after(weighting.corrected))
    message = f"a sample in one micro-batch of the step counts {ratio} times as much as one in another"
    finding = _finding(evidence, gap, message, _reductions(evidence, gap.step), (remedy,))
    schedules = (entry for entry in evidence.first.of(Setting) if (entry.name, entry.value) == ("scale_grads", "True"))
    return replace(
        finding,
        locations=(*at(*((entry.site, "scales the gradients") for entry in schedules)), *finding.locations)[:3],
        help="sum the loss of each micro-batch, and divide it once by the count of the whole step",
        variant="micro-batches",
    )


def _follows_the_data(evidence: Evidence, gap: Gap) -> bool:
    """A factor that is no round number, and another at the next step, comes from a count and not from the ranks."""
    found = fit.common_factor(gap)
    if found is None or fit.is_round(found.value) or evidence.comparison.guesses(gap.step, ["input"]):
        return False
    others = [fit.common_factor(other) for other in evidence.gaps[: factors.NUM_STEPS_TRIED] if other.step != gap.step]
    return bool(others) and not any(other and fit.is_factor(other.value, found.value) for other in others)


def _reductions(evidence: Evidence, step: int) -> list[list[Op]]:
    """The ops that make the loss, each with its counterparts. Those over unequal counts come first."""
    found = [pair.shards for pair in evidence.op_pairs(step) if pair.shards]
    found = found or [[op] for op in evidence.first.of(Op, step)]
    return sorted(reversed(found), key=lambda ops: len({op.count for op in ops}) == 1)


def _finding(
    evidence: Evidence, gap: Gap, message: str, reductions: list[list[Op]], proved: tuple[str, ...]
) -> Finding:
    switches = [entry for entry in evidence.first.of(Setting) if entry.role == "local-count"]
    places: list[Candidate] = [(entry.site, "lets each rank divide by its own count") for entry in switches]
    for ops in reductions[:MAX_REDUCTIONS_SHOWN]:
        counts = [op.count or 0 for op in ops]
        label = f"reduces over {per_shard(counts, 'shard')}" if len(set(counts)) > 1 else "is normalised on each shard"
        places.append((ops[0].site, label))
    return Finding(
        RULE.cause,
        message,
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects(gap.names),
        locations=at(
            *places,
            (evidence.backward_site(gap.step), ""),
            (evidence.landmark("wrap"), "gives each rank an equal share"),
        ),
        notes=(gap_note(gap), *proved),
        help="sum the loss, then divide by the count of all ranks and multiply by the world size",
        confirmed=bool(proved),
    )


RULE: Rule = Rule("loss-weighting", 190, GRADIENTS, explain=explain, experiments=(tracing.GLOBAL_STATISTICS,))
