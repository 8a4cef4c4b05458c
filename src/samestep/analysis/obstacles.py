"""What stands between a pair of recordings and an earned `same`."""

from samestep.analysis import gradients, replicas
from samestep.analysis.evidence import Evidence
from samestep.analysis.layout import Layout
from samestep.analysis.split import Split
from samestep.recording import names
from samestep.recording.events import Backward, Input, Update
from samestep.recording.reader import Process, Recording

MIN_SHARE_REPLAYED = 0.5  # a script that counts samples ends sooner on one rank. The rest is listed as not checked
NUM_STEPS_MATCHED = 2  # two optimizers may take turns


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
        return f"{_who_idled(ranks)} never stepped an optimizer, nor updated a module's weights. Check its arguments"
    updates = [update for rank in ranks.ranks for update in rank.of(Update)]
    if all(update.skipped for update in updates):
        return "the loss scaler skipped every step. Raise --steps"
    if not any(value.sketch.any() for update in updates for value in update.gradients.values()):
        return "every gradient was zero or missing, so the steps test nothing. Use data that gives a real loss"
    return ""


def _who_idled(ranks: Recording) -> str:
    idle = [rank.start.rank for rank in ranks.ranks if not rank.of(Update)]
    return "the script" if len(idle) == len(ranks.ranks) else f"rank {min(idle, default=0)}"


def other_parameters(evidence: Evidence) -> str:
    """Why the two runs do not train the same model, if they do not."""
    for step in evidence.agreement.steps[:NUM_STEPS_MATCHED]:
        expected = evidence.one.last(Update, step) if evidence.one else None
        if expected is None:
            continue
        by_rank = [replicas.values_at(rank, step, "train", "updated") for rank in evidence.ranks]
        alone = replicas.values_at(evidence.one, step, "updated") if evidence.one and expected.by_hand else {}
        layout = Layout(by_rank)
        for name, value in expected.gradients.items():
            theirs = layout.any_value(name)
            if theirs is None or not (theirs.piece or name in by_rank[0]):
                return f"the 1-rank run trains {names.dotted(name)}, which rank 0 does not have"
            shape = theirs.whole_shape
            if shape != alone.get(name, value).whole_shape:
                return (
                    f"{names.dotted(name)} has shape {list(shape)} on {evidence.world_size} ranks and "
                    f"{list(value.whole_shape)} on one, and the shards do not add up to that. If it is padded to "
                    "a multiple of the ranks, choose a size that needs the same padding on one"
                )
            if not layout.covers(name):
                return f"the ranks' pieces of {names.dotted(name)} do not add up to the whole of it"
    return ""


def unplaced(has_single: bool) -> str:
    return (
        "the ranks seem to hold different parts of one model, and those could not be matched with the model of "
        f"a 1-rank run{try_single(has_single)}"
    )


def in_comparison(evidence: Evidence, has_single: bool) -> str:
    """Why agreement with the reference would prove nothing, if it would not."""
    if evidence.world_size == 1 and not _has_towers(evidence):
        towers = "" if has_single else "; for towers in one process, give the one-device command with --single"
        return (
            "the script ran as one process on one device, so there is nothing to compare. Start it with its launcher, "
            f"or as `samestep check -n 2 train.py`{towers}"
        )
    if not evidence.compared or evidence.one is None:
        return "no step of the 1-rank run could be compared with the ranks'"
    agreement = evidence.agreement
    end = agreement.comparable_until
    if end <= agreement.steps[-1]:
        return f"the ranks part or turn non-finite at step {end:.0f}, so an allowed cause may hide another fault"
    if obstacle := _in_reference(evidence.one, len(agreement.steps), has_single) or evidence.controls.open_doubt:
        return obstacle
    if not any(gradients.whole_norm(gap.expected) for gap in evidence.compared):
        return "every gradient of the 1-rank run was zero, so the steps test nothing"
    return ""


def _in_reference(one: Process, num_steps: int, has_single: bool) -> str:
    updates = one.of(Update)
    if not all(update.skipped or gradients.is_finite(gradients.own_gradient(update)) for update in updates):
        return "the 1-rank run's gradient is not finite where the ranks' is, so those steps could not be compared"
    if len(updates) < MIN_SHARE_REPLAYED * num_steps:
        return f"the 1-rank run ended after {len(updates)} of {num_steps} steps{try_single(has_single)}"
    return ""


def _has_towers(evidence: Evidence) -> bool:
    step = evidence.agreement.steps[0]
    if evidence.one and len(evidence.first.of(Backward, step)) > len(evidence.one.of(Backward, step)):
        return True
    return "DataParallel" in evidence.recording.notes("library") or any(evidence.side_by_side(Input))


def accumulates_for_missing_ranks(ranks: Recording, reference: Recording) -> bool:
    """Whether one rank makes up for the missing ones by accumulating more micro-batches."""
    if len(Split(ranks.ranks).groups) < 2 or not reference.ranks:
        return False
    step = min(replicas.steps(ranks))
    return len(reference.ranks[0].of(Backward, step)) > max(len(rank.of(Backward, step)) for rank in ranks.ranks)
