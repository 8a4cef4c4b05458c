"""A mean of means over unequal counts."""

import ast
import math

import numpy as np

from samestep.analysis import divergence, fit
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, Fix, at
from samestep.recording.events import Op, Site
from samestep.rules.phrases import gap_note, per_shard, proof, subjects


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    weighting, parting = fit.reweigh(gap), evidence.parting
    word = "rank" if evidence.world_size > 1 else "tower"
    if weighting and weighting.used is not None and weighting.right.min() >= 0:
        # How much each part counts for, against what it should.
        shares = weighting.used / np.maximum(weighting.right, 1e-12)
        if not fit.is_uneven(shares) and not weighting.has_empty_part and not _follows_the_data(evidence, gap):
            return None
        heavy, light = (weighting.parts[int(index)].shard for index in (shares.argmax(), shares.argmin()))
        message = (
            f"a sample on {word} {heavy} counts {shares.max() / shares.min():.3g} "
            f"times as much as one on {word} {light}"
        )
        if heavy == light:
            message = f"the {word}s' losses are averaged equally, though they cover unequal counts"
        if not fit.is_uneven(shares) and not weighting.has_empty_part:
            message = (
                f"each {word} divides by a figure of its own shard, "
                f"so a sample counts {shares[0]:.3g} times as much as on one device"
            )
        split = ":".join(f"{share:.3g}" for share in weighting.right / weighting.right.sum())
        remedy = proof(f"weighting the parts {split}", gap.size, gap.size_after(weighting.corrected))
        return _finding(evidence, gap, message, _reductions(evidence, gap.step), remedy)
    if parting and parting.step == gap.step and parting.is_mean_of_means:
        what_if = evidence.what_ifs.get("graft")
        remedy = (
            proof("dividing by the global count", what_if.before, what_if.after) if what_if and what_if.closed else ""
        )
        message = f"each {word} averages over a count of its own, and the {word}s are then weighted equally"
        return _finding(
            evidence, gap, message, [parting.pair.shards, *(pair.shards for pair in parting.statistics)], remedy
        )
    return None


def _follows_the_data(evidence: Evidence, gap: Gap) -> bool:
    """A factor that is no round number, and another at the next step, comes from a count and not from the ranks."""
    found = fit.common_factor(gap)
    if found is None or fit.is_round(found[0]) or evidence.guesses(gap.step, "input"):
        return False
    others = [fit.common_factor(other) for other in evidence.gaps[:3] if other is not gap]
    return bool(others) and not any(other and math.isclose(other[0], found[0], rel_tol=fit.ROUND) for other in others)


def _reductions(evidence: Evidence, step: int) -> list[list[Op]]:
    """The ops that make the loss, each with its counterparts. Those over unequal counts come first."""
    ranks, reference = evidence.pair
    pairs = divergence.pair_up(ranks, reference, step).values() if reference else []
    found = [pair.shards for pair in pairs if pair.shards] or [[op] for op in evidence.first.of(Op, step)]
    return sorted(reversed(found), key=lambda ops: len({op.count for op in ops}) == 1)


def _finding(evidence: Evidence, gap: Gap, message: str, reductions: list[list[Op]], remedy: str) -> Finding:
    code, backward = evidence.code, evidence.backward_site(gap.step)
    places = []
    for ops in reductions[:2]:
        counts = [op.count or 0 for op in ops]
        label = f"reduces over {per_shard(counts, 'shard')}" if len(set(counts)) > 1 else "is normalised on each shard"
        places.append((ops[0].site, label))
    switch = None
    if evidence.setting("average_tokens_across_devices") == "False":
        switch = code.find(r"average_tokens_across_devices\s*=\s*False", [backward])
    if switch:
        places.insert(0, (switch, "lets each rank divide by its own count"))
    return Finding(
        "loss-weighting",
        message,
        step=gap.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(gap.names),
        locations=at(*places, (backward, ""), (evidence.landmark("wrap"), "gives each rank an equal share")),
        notes=tuple(filter(None, (gap_note(gap), remedy))),
        help="sum the loss, then divide by the count of all ranks and multiply by the world size",
        fix=code.replace(switch, code.line(switch).strip().replace("False", "True"))
        if switch
        else _global_count(evidence, places),
        confirmed=bool(remedy),
    )


def _global_count(evidence: Evidence, places: list[tuple[Site | None, str]]) -> Fix | None:
    """Only for `loss = F.cross_entropy(logits, labels)`, perhaps with an ignore_index."""
    site = places[0][0] if places and evidence.world_size > 1 and not evidence.libraries else None
    statement = evidence.code.statement(site) if site and not site.library else None
    call = statement.value if isinstance(statement, ast.Assign) else None
    if not isinstance(statement, ast.Assign) or not isinstance(call, ast.Call) or len(call.args) != 2:
        return None
    options = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    if not ast.unparse(call.func).endswith(".cross_entropy") or set(options) - {"ignore_index", "label_smoothing"}:
        return None
    loss = ast.unparse(statement.targets[0])
    return evidence.code.replace(
        site,
        f"num_valid = ({ast.unparse(call.args[1])} != {options.get('ignore_index', '-100')}).sum()",
        "torch.distributed.all_reduce(num_valid)",
        f'{ast.unparse(statement)[:-1]}, reduction="sum")',
        f"{loss} = {loss} * torch.distributed.get_world_size() / num_valid.clamp(min=1)",
    )
