"""The first NaN or Inf that reaches a loss, gradient or weight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from samestep.analysis import gradients, non_finite, op_kinds, replicas
from samestep.analysis.evidence import Evidence
from samestep.analysis.shards import Shards
from samestep.experiments import tracing
from samestep.findings import Candidate, Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import (
    Backward,
    Op,
    Summary,
    Update,
)
from samestep.recording.reader import Process, Recording
from samestep.rules.phrases import rank_list, subjects
from samestep.rules.rule import NO_STEP, Occasion, Rule

ADVICE = {
    op_kinds.DIVIDES: "the divisor can be zero on a shard: "
    "divide by the count of all ranks, and clamp it to at least 1",
    op_kinds.SOFTMAXES: "a row is masked entirely: leave at least one position unmasked",
    frozenset({"log"}): "keep the argument above zero, or use a fused form such as log_softmax",
    frozenset({"sqrt"}): "add a small epsilon under the root: its gradient at zero is infinite",
    frozenset({"exp"}): "subtract the maximum first, or clamp the exponent",
}
EMPTY_MEAN = (
    "a shard can hold no valid target: sum the loss, and divide by the count of all ranks, clamped to at least 1"
)


@dataclass(frozen=True)
class Spread:
    """How far the first NaN or Inf got within its step."""

    step: int
    makers: list[int]  # the ranks whose own loss or gradient had it, before any reduction
    holders: list[int]
    in_gradient: bool
    on_one_device: bool
    saw_gradients: bool  # `watch` does not look at pieces of them

    @property
    def ranks(self) -> list[int]:
        return self.makers or self.holders


def check(evidence: Evidence) -> Iterator[Result]:
    step = evidence.agreement.non_finite_step
    if step is None:
        yield Passed() if evidence.first.of(Backward) else Skipped(RULE.topic, NO_STEP)
        return
    spread = _spread(evidence, step)
    # A script that skips such a step everywhere, exactly as one device does, has no fault of ours to find.
    is_handled = spread.on_one_device and not spread.in_gradient and len(evidence.first.of(Backward, step)) > 1
    if evidence.watched and not spread.in_gradient:
        is_handled = all(_dropped_it(evidence.ranks[rank], step) for rank in spread.ranks)
    finding = Finding(
        RULE.cause,
        f"the {'gradient' if spread.in_gradient else 'loss'} is not finite on {rank_list(spread.ranks)}",
        severity="warning" if is_handled else "error",
        step=step,
        ranks=tuple(spread.ranks),
        locations=at(_loss_line(evidence.ranks[spread.ranks[0]], step)),
        notes=(_on_one_device(evidence, spread), *_on_other_ranks(spread, is_handled)),
        help="lower the learning rate, or look for a shard with no valid targets",
    )
    if origin := _origin(evidence, step):
        finding = at_its_origin(evidence, finding, *origin)
    if evidence.watched:
        finding = replace(finding, help=f"`samestep check --from-step {step}` finds the op and its inputs")
    yield finding


def _spread(evidence: Evidence, step: int) -> Spread:
    applied = [update for rank in evidence.ranks for update in rank.of(Update, step)]
    return Spread(
        step,
        makers=[index for index, rank in enumerate(evidence.ranks) if _made_it(rank, step)],
        holders=[index for index, rank in enumerate(evidence.ranks) if replicas.first_non_finite_in(rank) == step],
        in_gradient=not all(gradients.is_finite(gradients.own_gradient(update)) for update in applied),
        on_one_device=evidence.one is not None and replicas.first_non_finite_in(evidence.one) == step,
        saw_gradients=any(update.gradients for update in applied),
    )


def _made_it(rank: Process, step: int) -> bool:
    losses = [event.loss for event in rank.of(Backward, step) if event.loss is not None]
    parts = [part for update in rank.of(Update, step) for part in update.parts]
    return not all(map(math.isfinite, losses)) or not all(map(gradients.is_finite, parts))


def _dropped_it(rank: Process, step: int) -> bool:
    """Of a rank whose update is finite: whether the NaN had been in its gradient, or a later pass took its place."""
    parts = [part for update in rank.of(Update, step) for part in update.parts]
    last = rank.last(Backward, step)
    if parts and not any(parts):  # nothing was seen of its gradient before the script could clean it
        return True
    return not all(map(gradients.is_finite, parts)) or (last is not None and math.isfinite(last.loss or 0))


def _loss_line(rank: Process, step: int) -> Candidate:
    backward = rank.last(Backward, step)
    return backward.site if backward else None, "the loss"


def _origin(evidence: Evidence, step: int) -> tuple[Op, int] | None:
    traced = tracing.TRACE_NAN.result(evidence) or Recording()
    found = [(op, index) for index, rank in enumerate(traced.ranks) if (op := non_finite.origin(rank, step))]
    # A rank that was only handed the NaN has it in its first op's inputs already.
    return min(found, key=lambda entry: (any(s.num_nan for s in entry[0].operands), entry[0].number), default=None)


def at_its_origin(evidence: Evidence, finding: Finding, op: Op, rank: int) -> Finding:
    where = f"in {Shards(evidence.ranks).name(rank, op)}'s {op.direction} pass"
    if evidence.watched:  # only the tensors that the backward pass keeps were seen
        layer = f", at or after {op.module}" if op.module else ""
        holder = op.name if " " in op.name else f"the result of {op.name}"  # "the data" is no op
        message = f"the first NaN or Inf is in {holder}{layer}, {where}"
    else:
        layer = f" in {op.module.removesuffix(':')}" if op.module else ""
        message = f"{op.name}{layer} makes the first {'NaN' if op.output.num_nan else 'Inf'}, {where}"
    inputs = ["its inputs: " + "; ".join(map(_describe, op.operands))] if op.operands else []
    return replace(
        finding,
        message=message,
        subjects=subjects([op.name, op.module]),
        locations=at((op.site, "it is born here"), _loss_line(evidence.ranks[rank], op.step)),
        notes=(*inputs, *finding.notes),
        help=_advice(op),
    )


def _describe(summary: Summary) -> str:
    size = math.prod(summary.shape)
    holes = "".join(f", {n} {what}" for n, what in ((summary.num_nan, "NaN"), (summary.num_inf, "Inf")) if n)
    if size == summary.num_nan + summary.num_inf:
        return f"shape {list(summary.shape)}{holes or ', empty'}"
    if size == 1:
        return f"{summary.low:.4g}"
    return f"shape {list(summary.shape)} in [{summary.low:.4g}, {summary.high:.4g}]{holes}"


def _on_one_device(evidence: Evidence, spread: Spread) -> str:
    if evidence.one is None or not evidence.one.of(Update, spread.step):
        return "whether one device produces it too is not known"
    return f"one device, given the same samples, {'produces it too' if spread.on_one_device else 'stays finite'}"


def _on_other_ranks(spread: Spread, is_handled: bool) -> list[str]:
    if is_handled:
        return ["the script dropped it before the update, and went on"]
    if not spread.in_gradient:
        finite = "the gradients stay finite, but the loss, and anything decided from it, does not"
        return [finite] if spread.saw_gradients else []
    infected = [rank for rank in spread.holders if rank not in spread.makers]
    return [f"the gradient reduction carried it to {rank_list(infected)}"] if spread.makers and infected else []


def _advice(op: Op) -> str:
    if any(summary.num_nan for summary in op.operands):
        return "an input already holds NaN: check the data and the weights"
    if op.count == 0:
        return EMPTY_MEAN
    general = f"keep the inputs of {op.name} within the range where it is finite"
    return next((text for kind, text in ADVICE.items() if op_kinds.is_a(op, kind)), general)


RULE: Rule = Rule(
    "non-finite",
    80,
    "NaN and Inf",
    check,
    experiments=(tracing.TRACE_NAN,),
    occasions=Occasion.CHECK | Occasion.WATCHED_STEP,
    symptoms=("loss-weighting",),
    parts_the_ranks=True,
)
