"""The result depends on how wide each shard was padded."""

from collections.abc import Iterator

from samestep.analysis import doubts
from samestep.analysis.evidence import Evidence, WhatIf
from samestep.experiments import what_ifs
from samestep.experiments.experiment import Experiment, Lab, Stage, Trial, compared_steps
from samestep.findings import Candidate, Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Collated, Input, Op
from samestep.recording.plan import Changes
from samestep.rules.phrases import effect, subjects
from samestep.rules.rule import GRADIENTS, NO_REFERENCE, Rule

MAX_SHAPES_SHOWN = 4


def _pads_apart(evidence: Evidence) -> bool:
    return evidence.one is not None and any(entry.padded for entry in evidence.one.of(Input))


def _pad_globally(evidence: Evidence, lab: Lab) -> tuple[Evidence, WhatIf | None]:
    if doubts.joins_failed(evidence, lab.explanations(evidence).open_gaps[0]):
        return evidence, None
    run = lab.run(
        evidence, Trial("trying equal padding", "ranks", Changes(pad_globally=True), compared_steps(evidence))
    )
    if run.finished:
        evidence = run.keeping_changes(evidence)  # a trace needs equal shapes, whether or not padding matters
    return what_ifs.adopt(evidence, run)


PAD_GLOBALLY = Experiment(Stage.PADDING, _pads_apart, _pad_globally, needs_open_gap=True)


def check(evidence: Evidence) -> Iterator[Result]:
    what_if = PAD_GLOBALLY.result(evidence)
    if what_if is None:
        yield Passed() if evidence.compared else Skipped(GRADIENTS, NO_REFERENCE)
        return
    confirmed = evidence.confirms(what_if)
    yield Finding(
        RULE.cause,
        "the gradient depends on how wide each rank's batch is padded",
        step=what_if.step,
        ranks=evidence.all_ranks,
        subjects=subjects(what_if.names),
        locations=at(
            *_padding_lines(evidence, what_if.step),
            *((op.site, "makes the loss") for op in evidence.first.of(Op, what_if.step)[:1]),
            *unlabelled(site for entry in evidence.first_epoch[:1] for site in entry.epoch.sites[-2:-1]),
        ),
        notes=(effect("padding every rank as wide as the global batch", what_if, confirmed),),
        help=(
            "mask the padding in attention, pooling and the loss, "
            "and derive positions from the mask; or pad to a fixed width"
        ),
        confirmed=confirmed,
    )


def _padding_lines(evidence: Evidence, step: int) -> Iterator[Candidate]:
    """Where the shards get their width, and where they enter the model with it."""
    inputs = evidence.side_by_side(Input)
    padded = ((shards, alone.blob.shape) for shards, alone in inputs if alone and alone.padded and alone.step == step)
    shards, shape = next(padded, ([], ()))
    if evidence.one and (collated := evidence.one.of(Collated)):
        # The script may have cut or reshaped it on the way to the model.
        made = max(collated, key=lambda entry: (entry.shape == shape, entry.step == step))
        yield made.site, "makes each shard as wide as its own largest sample"
    if shards:
        yield (
            shards[0].site,
            "gets shapes " + ", ".join(str(list(entry.blob.shape)) for entry in shards[:MAX_SHAPES_SHOWN]),
        )


RULE: Rule = Rule("padding-dependent", 180, GRADIENTS, check, experiments=(PAD_GLOBALLY,))
