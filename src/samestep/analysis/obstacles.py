"""What stands between a pair of recordings and an earned `same`."""

from samestep.analysis import gradients, replicas, samples
from samestep.analysis.evidence import Evidence
from samestep.recording.events import Backward, Input, Update
from samestep.recording.reader import Recording


def try_single(has_single: bool) -> str:
    return "" if has_single else ". If the script has a one-device form, give it with --single"


def in_recording(ranks: Recording) -> str:
    """Why there is nothing to replay, if there is not."""
    if not ranks.ranks:
        return (
            "no process trained under our probes. The command must run PyTorch or TensorFlow, in a Python environment "
            "where samestep is installed too"
        )
    if len(ranks.ranks) < ranks.world_size:
        return f"only {len(ranks.ranks)} of {ranks.world_size} ranks reported"
    if not replicas.steps(ranks):
        idle = [rank.start.rank for rank in ranks.ranks if not rank.of(Update)]
        who = "the script" if len(idle) == len(ranks.ranks) else f"rank {idle[0] if idle else 0}"
        return f"{who} never stepped an optimizer. Check its arguments; updates written by hand are not seen"
    updates = [update for rank in ranks.ranks for update in rank.of(Update)]
    if all(update.skipped for update in updates):
        return "the loss scaler skipped every step. Raise --steps"
    if not any(value.sketch.any() for update in updates for value in update.gradients.values()):
        return "every gradient was zero or missing, so the steps test nothing. Use data that gives a real loss"
    return ""


def other_parameters(evidence: Evidence) -> str:
    """Why the two runs do not train the same model, if they do not."""
    for step in replicas.steps(evidence.ranks)[:2] if evidence.one else ():
        own = evidence.one.last(Update, step) if evidence.one else None
        found = gradients.updates(evidence.ranks, step)
        theirs = replicas.values_at(evidence.first, step, "train", "updated")
        for name, value in own.gradients.items() if own else ():
            if name not in theirs:
                return f"the 1-rank run trains {name.replace(':', '.')}, which rank 0 does not have"
            shape = theirs[name].blob.shape
            if shape != value.blob.shape and not (theirs[name].sharded and shape[1:] == value.blob.shape[1:]):
                return (
                    f"{name.replace(':', '.')} has shape {list(shape)} on "
                    f"{len(found)} ranks and {list(value.blob.shape)} "
                    "on one. samestep checks data parallelism only"
                )
    return ""


def in_comparison(evidence: Evidence, has_single: bool) -> str:
    """Why agreement with the reference would prove nothing, if it would not."""
    if evidence.world_size == 1 and not _has_towers(evidence):
        towers = "" if has_single else "; for towers in one process, give the one-device command with --single"
        return (
            "the script ran as one process on one device, so there is nothing to compare. Start it with its launcher, "
            f"or as `samestep check -n 2 train.py`{towers}"
        )
    if not evidence.comparisons:
        return "no step of the 1-rank run could be compared with the ranks'"
    known = replicas.steps(evidence.ranks)
    if (end := min(evidence.sound_until, evidence.finite_until)) <= known[-1]:
        return f"the ranks part or turn non-finite at step {end:.0f}, so an allowed cause may hide another fault"
    if evidence.one and not all(
        gradients.is_finite(gradients.own_gradient(u)) or u.skipped for u in evidence.one.of(Update)
    ):
        return "the 1-rank run's gradient is not finite where the ranks' is, so those steps could not be compared"
    if evidence.one and 2 * len(evidence.one.of(Update)) < len(known):
        return (
            f"the 1-rank run ended after {len(evidence.one.of(Update))} of {len(known)} steps{try_single(has_single)}"
        )
    if evidence.open_doubt:
        return evidence.open_doubt
    if not any(gradients.whole_norm(gap.expected) for gap in evidence.comparisons):
        return "every gradient of the 1-rank run was zero, so the steps test nothing"
    return ""


def _has_towers(evidence: Evidence) -> bool:
    step = min(replicas.steps(evidence.ranks))
    more_passes = evidence.one is not None and len(evidence.first.of(Backward, step)) > len(
        evidence.one.of(Backward, step)
    )
    return (
        more_passes
        or "DataParallel" in evidence.libraries
        or any(samples.side_by_side(evidence.ranks.ranks, evidence.one, Input))
    )


def needs_dealing(ranks: Recording, reference: Recording) -> bool:
    """Whether one rank makes up for the missing ones by accumulating more micro-batches."""
    step = min(replicas.steps(ranks))
    own = len(reference.ranks[0].of(Backward, step)) if reference.ranks else 0
    return len(ranks.ranks) > 1 and own > max(len(rank.of(Backward, step)) for rank in ranks.ranks)
