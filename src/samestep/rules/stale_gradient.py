"""A replica's gradient is not cleared."""

from samestep.analysis import fit
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.findings import Finding, at
from samestep.recording import names
from samestep.rules.phrases import gap_note, proof, rank_list, some, subjects
from samestep.rules.rule import GRADIENTS, Rule


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    stale = _stale_on_ranks_only(gap)
    if not stale:
        return None
    tensors = next(iter(stale.values()))
    notes = [gap_note(gap)]
    fresh = fit.reweigh(gap)
    confirmed = fresh is not None and not fit.is_uneven(fresh.right)
    if fresh and confirmed:
        notes.append(proof("using only this step's gradients", gap.size, gap.size_after(fresh.corrected)))
    owner = rank_list(stale) if evidence.world_size > 1 else "a tower"
    return Finding(
        RULE.cause,
        f"{owner} adds each new gradient of {some(tensors)} to the previous step's",
        step=gap.step,
        ranks=tuple(stale),
        subjects=subjects(tensors),
        locations=at(
            (evidence.backward_site(gap.step), "adds to a gradient that was already used"),
            (next((update.clear_site for update in gap.ranks if update.clear_site), None), "does not clear this copy"),
        ),
        notes=tuple(notes),
        help="clear every replica's gradients before each step; an optimizer clears only the parameters that it holds",
        confirmed=confirmed,
    )


def _stale_on_ranks_only(gap: Gap) -> dict[int, list[str]]:
    on_one_device = {names.in_first_model(name) for name in gap.reference.stale}
    by_rank = [
        [name for name in update.stale if names.in_first_model(name) not in on_one_device] for update in gap.ranks
    ]
    return {rank: stale for rank, stale in enumerate(by_rank) if stale}


RULE: Rule = Rule("stale-gradient", 130, GRADIENTS, explain=explain)
