"""The result depends on how wide each shard was padded."""

from collections.abc import Iterator

from samestep.analysis import samples
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.recording.events import Collated, Input, Op
from samestep.rules.phrases import outcome, subjects


def check(evidence: Evidence) -> Iterator[Finding]:
    what_if = evidence.what_ifs.get("pad_globally")
    if what_if is None:
        return
    found = samples.side_by_side(evidence.ranks.ranks, evidence.one, Input)
    padded = ((shards, own.blob.shape) for shards, own in found if own and own.padded and own.step == what_if.step)
    shards, shape = next(padded, ([], ()))
    collated = evidence.one.of(Collated) if evidence.one else []
    # The script may have cut or reshaped it on the way to the model.
    made = max(collated, key=lambda entry: (entry.shape == shape, entry.step == what_if.step), default=None)
    epoch = next((entry.epoch for entry in samples.first_epoch(evidence.ranks.ranks)), None)
    sites = [entry.site for entry in shards[:1]] + list(epoch.sites if epoch else ())
    loss = next(iter(evidence.first.of(Op, what_if.step)), None)
    yield Finding(
        "padding-dependent",
        "the gradient depends on how wide each rank's batch is padded",
        step=what_if.step,
        ranks=tuple(range(evidence.world_size)),
        subjects=subjects(what_if.names),
        locations=at(
            (made.site if made else None, "makes each shard as wide as its own largest sample"),
            (evidence.code.find(r"padding_side\s*=|padding\s*=\s*(True|.longest)", sites), "chooses the padding"),
            (
                sites[0] if shards else None,
                "gets shapes " + ", ".join(str(list(entry.blob.shape)) for entry in shards[:4]),
            ),
            (loss.site if loss else None, "makes the loss"),
        ),
        notes=(outcome("padding every rank as wide as the global batch", what_if, evidence.is_settled),),
        help=(
            "mask the padding in attention, pooling and the loss, "
            "and derive positions from the mask; or pad to a fixed width"
        ),
        confirmed=what_if.closed or evidence.is_settled,
    )
