"""The sentences of a report that no rule gives: what ran, what was altered, and what N devices change."""

from samestep.analysis import batch_sizes, samples, schedules
from samestep.analysis.evidence import Evidence
from samestep.recording.events import Input, Skip, Update
from samestep.recording.reader import Process


def summary(evidence: Evidence) -> str:
    if not evidence.ranks:
        return ""
    start, count = evidence.first.start, len(evidence.agreement.steps)
    setting = ", ".join(filter(None, (evidence.first.machine.get("device"), start.backend)))
    who = f"{evidence.world_size} ranks" if evidence.world_size > 1 else "1 process"
    replayed = ", replayed them on 1 rank" if evidence.one and evidence.one.of(Update) else ""
    return f"recorded {count} step{'' if count == 1 else 's'} on {who} ({setting}){replayed}"


def altered(evidence: Evidence) -> list[str]:
    runs = (evidence.recording, evidence.comparison.baseline, evidence.comparison.candidate)
    found = [text for kind in ("altered", "widened") for run in runs for text in run.notes(kind)]
    if evidence.ranks:
        found += _skips(evidence.first)
    if evidence.one_by_one:
        found.append("the reference accumulated the ranks' micro-batches one by one")
    if evidence.one:
        found += _handed_over(evidence.one)
    return list(dict.fromkeys(found))


def _skips(rank: Process) -> list[str]:
    training = set(rank.training_passes())
    in_training = [skip for skip in rank.of(Skip) if skip.key in training]
    found = []
    if in_training:
        count = in_training[0].num_batches
        what = (
            "1 batch in the middle of an epoch was" if count == 1 else f"{count} batches in the middle of an epoch were"
        )
        found.append(f"{what} skipped, to reach its end")
    if len(in_training) < len(rank.of(Skip)):
        found.append("a long evaluation was cut short")
    return found


def _handed_over(one: Process) -> list[str]:
    sites = [entry.site for entry in one.of(Input) if entry.match == "substituted"]
    if not sites:
        return []
    return [f"the reference was handed the ranks' tensors at {sites[0]}, so work before that line was not compared"]


def changes(evidence: Evidence) -> list[str]:
    if evidence.one is None:
        return []
    found = _batch_growth(evidence)
    if schedules.is_scaled(evidence):
        found.append(f"learning rate x{schedules.rate_factor(evidence):.4g}")
    elif found:
        found.append("learning rate unchanged")
    if schedules.first_bend(evidence):
        found.append("the schedule runs at another pace")
    if evidence.first_epoch:
        on_ranks = evidence.first_epoch[0]
        alone = samples.find_pass(evidence.one, on_ranks.epoch.key)
        if alone and alone.order and on_ranks.order and alone.order.num_batches != on_ranks.order.num_batches:
            found.append(f"batches per epoch {alone.order.num_batches} -> {on_ranks.order.num_batches}")
    return found


def _batch_growth(evidence: Evidence) -> list[str]:
    if evidence.batch_sizes is None or not evidence.batch_sizes.differ:
        return []
    if evidence.reference.notes("widened") and not evidence.first_epoch:
        # With no loader the size is rewritten early, so we never see how often one device would accumulate its own.
        rows = [sum(samples.first_step_rows(rank)[:1]) for rank in evidence.readers]
        return [f"samples in each forward pass {rows[0]} -> {sum(rows)} over all ranks"]
    sizes = batch_sizes.of_an_update(evidence.readers, evidence.batch_sizes)
    return [f"global batch {sizes.on_one_device} -> {sizes.on_all_ranks}"]
