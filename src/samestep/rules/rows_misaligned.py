"""Rows meet the wrong partners."""

from collections.abc import Iterator

from samestep.analysis import samples
from samestep.analysis.divergence import Divergence
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.analysis.gradients import Gap
from samestep.experiments import tracing, what_ifs
from samestep.experiments.experiment import Experiment, Lab, Stage
from samestep.experiments.row_order import ONE_DEVICES_ORDER
from samestep.findings import Finding, at, unlabelled
from samestep.outcomes import Result
from samestep.recording.events import Collective, Fetch, Input, Op
from samestep.recording.plan import Changes
from samestep.recording.reader import Recording
from samestep.rules.phrases import effect, gap_note, proofs, subjects
from samestep.rules.rule import GRADIENTS, Rule

NUM_SAMPLES_SHOWN = 4


def _has_misaligned_inputs(evidence: Evidence) -> bool:
    one = evidence.comparison.one
    return one is not None and any(entry.match == "misaligned" for entry in one.of(Input))


def _counts_its_own_rows(evidence: Evidence) -> bool:
    positions = evidence.divergence.positions if evidence.divergence else None
    if positions is None or evidence.world_size == 1 or evidence.split.shares_work:
        return False
    return bool(positions.reference.stored) and len(positions.reference.output.shape) == 1


def _add_offsets(evidence: Evidence, lab: Lab) -> tuple[Evidence, Recording | None]:
    positions = evidence.divergence.positions if evidence.divergence else None
    outputs = {positions.instance: positions.reference.stored or ""} if positions else {}
    changes = Changes(replaced_outputs=outputs, replace_by_rank=True)
    return evidence, tracing.with_other_outputs(evidence, lab, "trying each rank's offset", changes)


HAND_OVER = what_ifs.removing(
    "pairing rows as the ranks did", "reference", Changes(hand_over=True), _has_misaligned_inputs
)
OFFSETS = Experiment(Stage.REPLACE_OUTPUTS, _counts_its_own_rows, _add_offsets)


def check(evidence: Evidence) -> Iterator[Result]:
    if what_if := HAND_OVER.result(evidence):
        yield _cut_differently(evidence, what_if)
    order = ONE_DEVICES_ORDER.result(evidence)
    if isinstance(order, WhatIf):
        yield _groups_dealt_apart(evidence, order)
    elif order:
        yield order


def explain(evidence: Evidence, gap: Gap) -> Finding | None:
    found = evidence.divergence_at(gap.step)
    if found is None:
        return None
    return _wrong_offsets(evidence, gap, found) or _wrong_axis(evidence, gap, found)


def _cut_differently(evidence: Evidence, what_if: WhatIf) -> Finding:
    inputs = [
        (shards[0], alone) for shards, alone in evidence.side_by_side(Input) if alone and alone.step == what_if.step
    ]
    odd = [entry for entry, alone in inputs if alone.match == "misaligned"][:1]
    first = [entry for entry, _ in inputs if entry.to_model][:1]
    confirmed = evidence.confirms(what_if)
    return Finding(
        RULE.cause,
        "two tensors of one batch are dealt to the ranks in different ways, so their rows no longer belong together",
        "error" if confirmed else "warning",
        step=what_if.step,
        ranks=evidence.all_ranks,
        subjects=subjects(what_if.names),
        locations=at(
            *((entry.cut_at, "takes other rows") for entry in odd),
            *((entry.cut_at, "takes the model's input") for entry in first),
            *((entry.site, "they meet here") for entry in odd),
        ),
        notes=(effect("pairing the rows as the ranks did in the 1-rank run too", what_if, confirmed),),
        help="cut every tensor of the batch with the same indices",
        confirmed=confirmed,
    )


def _groups_dealt_apart(evidence: Evidence, what_if: WhatIf) -> Finding:
    first = evidence.first_epoch[0]
    label = ""
    if first.order:
        label = f"gives rank 0 the samples {', '.join(map(str, first.order.indices[:NUM_SAMPLES_SHOWN]))}, ..."
    return Finding(
        RULE.cause,
        "the loss depends on which rows are neighbours, and the ranks hold them in another order than one device",
        step=what_if.step,
        ranks=evidence.all_ranks,
        subjects=subjects(what_if.names),
        locations=at(
            *((site, label) for site in first.epoch.sites[:1]),
            *((op.site, "makes the loss") for op in evidence.first.of(Op, what_if.step)[:1]),
            *unlabelled(first.epoch.sites),
        ),
        notes=proofs("giving the 1-rank run the ranks' order", what_if),
        help="deal whole groups to each rank: make a group one sample of the dataset, or shard the groups' numbers",
        confirmed=True,
    )


def _wrong_offsets(evidence: Evidence, gap: Gap, found: Divergence) -> Finding | None:
    what_if = tracing.effect_of(OFFSETS, evidence)
    if found.positions is None or what_if is None or not what_if.closed:
        return None
    gathers = [c for c in evidence.first.of(Collective, gap.step) if c.kind == "all_gather" and "float" in c.dtype]
    rows = found.positions.shards[0].output.shape[0]
    return Finding(
        RULE.cause,
        "every rank numbers its rows from 0, though they stand for later rows of the whole",
        step=gap.step,
        ranks=evidence.all_ranks[1:],
        subjects=subjects([found.positions.reference.name, *gap.names]),
        locations=at(
            (found.positions.reference.site, "is the same on every rank"),
            *((call.site, "puts each rank's rows after those of the ranks before it") for call in gathers[:1]),
        ),
        notes=(gap_note(gap), *proofs("adding each rank's offset", what_if)),
        help=f"add the number of rows that earlier ranks hold, here rank * {rows}",
        confirmed=True,
    )


def _wrong_axis(evidence: Evidence, gap: Gap, found: Divergence) -> Finding | None:
    """Shards that each hold every sample of the loader's batch, and a part of another axis."""
    fetch = evidence.first.last(Fetch, gap.step)
    if fetch is None or any(call.kind == "all_gather" for call in evidence.first.of(Collective, gap.step)):
        return None
    hold_every_sample = len(evidence.readers) == 1 or samples.is_sliced(evidence.readers, fetch.key)
    inputs = _first_matched_input(evidence, gap.step)
    if not hold_every_sample or inputs is None:
        return None
    shard, alone = inputs
    num_samples, whole = len(fetch.samples), alone.blob.shape
    axes = _split_and_sample_axis(shard.blob.shape, whole, num_samples)
    if axes is None:
        return None
    return Finding(
        RULE.cause,
        f"the batch is split along axis {axes[0]} of {list(whole)}, "
        f"but its {num_samples} samples lie along axis {axes[1]}",
        step=gap.step,
        ranks=evidence.all_ranks,
        subjects=subjects([found.pair.reference.module, *gap.names]),
        locations=at(
            (shard.cut_at or shard.site, f"gives each device shape {list(shard.blob.shape)}"),
            (found.pair.reference.site, "needs the whole of that axis"),
            (evidence.landmark("wrap"), ""),
        ),
        notes=(gap_note(gap),),
        help="split along the samples' axis: pass the batch with the samples first, and transpose inside the model",
    )


def _first_matched_input(evidence: Evidence, step: int) -> tuple[Input, Input] | None:
    for shards, alone in evidence.side_by_side(Input):
        if alone and alone.step == step and alone.to_model and alone.match == "equal":
            return shards[0], alone
    return None


def _split_and_sample_axis(shard: tuple[int, ...], whole: tuple[int, ...], num_samples: int) -> tuple[int, int] | None:
    """If those are two axes."""
    split = [axis for axis, sizes in enumerate(zip(shard, whole)) if sizes[0] != sizes[1]]
    of_samples = [axis for axis, sizes in enumerate(zip(shard, whole)) if sizes == (num_samples, num_samples)]
    if len(split) != 1 or not of_samples or whole[split[0]] == num_samples:
        return None
    return split[0], of_samples[0]


RULE: Rule = Rule(
    "rows-misaligned",
    120,
    GRADIENTS,
    check,
    explain,
    experiments=(HAND_OVER, OFFSETS, ONE_DEVICES_ORDER),
    symptoms=("state-not-synced", "unexplained"),
)
