"""Finds the op at which the ranks, joined, stop computing what one device computes."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from samestep.analysis import op_kinds, split_trace
from samestep.analysis.op_kinds import is_a
from samestep.analysis.shards import Shards
from samestep.analysis.split import Split
from samestep.analysis.split_trace import SAME_OUTPUT, SAME_TOTAL
from samestep.recording.events import Backward, Op, Summary
from samestep.recording.reader import Process, Recording

LAYER_OPS = ("mm", "addmm", "embedding", "convolution")  # those that use a weight which may be split
LIKE_A_MEAN = 0.25  # a shard's own statistic lies this near the whole batch's, and its share of a sum does not
# rows: the shards' outputs side by side are the reference's. same, sum, mean: each is, or their sum or mean is.
Relation = Literal["rows", "same", "sum", "mean", "broken", "unknown"]


@dataclass(frozen=True)
class Pair:
    reference: Op
    index: int  # among the ops with its key
    shards: list[Op]
    relation: Relation

    @property
    def instance(self) -> str:
        return self.reference.instance(self.index)

    @property
    def per_sample(self) -> bool:
        """Whether the output grows with the batch."""
        return any(shard.output.shape != self.reference.output.shape for shard in self.shards)

    @property
    def pairs_samples(self) -> bool:
        """Whether the output grows faster than the batch, as a table of all pairs does."""
        sizes = [math.prod(shard.output.shape) for shard in self.shards]
        return self.per_sample and sum(sizes) < math.prod(self.reference.output.shape)

    @property
    def is_statistic(self) -> bool:
        """Whether the op reduces a shard's rows to a figure that one device does not get."""
        return self.reduces_rows and self.relation != "same"

    @property
    def sums_rows(self) -> bool:
        """Also where all shards have the same sum, which is related as `same`."""
        return self.reduces_rows and _add_up_to([shard.output for shard in self.shards], self.reference.output.total)

    @property
    def reduces_rows(self) -> bool:
        shapes = [operand.shape for operand in self.reference.operands]
        reduces = any([operand.shape for operand in shard.operands] != shapes for shard in self.shards)
        return reduces and not self.reference.backward and not self.per_sample


def _near(one: float, other: float, scale: float) -> bool:
    return abs(one - other) <= SAME_OUTPUT * scale


def _agree(shards: list[Summary], whole: Summary, factor: float) -> bool:
    return (
        _near(sum(shard.squares for shard in shards) / factor**2, whole.squares, whole.squares)
        and _near(sum(shard.magnitudes for shard in shards) / factor, whole.magnitudes, whole.magnitudes)
        and _near(sum(shard.total for shard in shards) / factor, whole.total, whole.magnitudes)
    )


def _add_up_to(shards: list[Summary], total: float) -> bool:
    scale = sum(math.sqrt(shard.squares) for shard in shards)
    return abs(sum(shard.total for shard in shards) - total) <= SAME_TOTAL * scale


def relate(shards: list[Summary], whole: Summary) -> Relation:
    if not shards:
        return "unknown"
    count = len(shards)
    factors = (1, count, 1 / count)  # a mean over a shard weighs each sample more, and DDP takes that back
    if any(shard.shape != whole.shape for shard in shards):
        joins = sum(math.prod(shard.shape) for shard in shards) == math.prod(whole.shape)
        return "rows" if joins and any(_agree(shards, whole, factor) for factor in factors) else "broken"
    if any(all(_agree([shard], whole, factor) for shard in shards) for factor in factors):
        return "same"
    if _add_up_to(shards, whole.total):
        return "sum"
    return "mean" if _add_up_to(shards, count * whole.total) else "broken"


def pair_up(ranks: Recording, reference: Process, step: int) -> dict[int, Pair]:
    """Each of the reference's ops, by number, with its counterparts."""
    if Split(ranks.ranks).shares_work:
        return _pair_up_split(ranks, reference, step)
    shards = Shards(ranks.ranks)
    streams = shards.streams(Op, step)
    by_key: dict[str, list[Op]] = defaultdict(list)
    for op in reference.of(Op, step):
        by_key[op.key].append(op)
    pairs = {}
    for key, ops in by_key.items():
        by_shard = shards.separate(list(streams[step, key].values()), len(ops))
        aligned = len(by_shard) >= len(ranks.ranks) and all(len(stream) == len(ops) for stream in by_shard)
        for index, op in enumerate(ops):
            others = [stream[index] for stream in by_shard] if aligned else []
            pairs[op.number] = Pair(op, index, others, relate([other.output for other in others], op.output))
    return dict(sorted(pairs.items()))


def _pair_up_split(ranks: Recording, reference: Process, step: int) -> dict[int, Pair]:
    streams = Shards(ranks.ranks).streams(Op, step)
    pairs = {}
    for (_, key), own in Shards([reference]).streams(Op, step).items():
        ops, by_rank = own[0, 0], list(streams[step, key].values())
        aligned = all(len(stream) == len(ops) for stream in by_rank)
        for index, op in enumerate(ops):
            others = [other for stream in by_rank for other in (stream[index : index + 1] if aligned else stream)]
            relation: Relation = "unknown"
            if others and not op.backward:
                alone = [op.output] if aligned else [entry.output for entry in ops]
                relation = split_trace.relate([other.output for other in others], alone)
            pairs[op.number] = Pair(op, index, others, relation)
    return _with_agreeing_inputs(pairs)


def _with_agreeing_inputs(pairs: dict[int, Pair]) -> dict[int, Pair]:
    """A rank's own way to a result, such as a masked lookup, is right if what uses the result agrees."""
    for pair in [pair for pair in pairs.values() if pair.relation == "same" and "_like" not in pair.reference.name]:
        for entry in _inputs_of(pair, pairs):
            if entry.relation in ("broken", "unknown"):
                pairs[entry.reference.number] = replace(entry, relation="same")
    return dict(sorted(pairs.items()))


def ancestors(starts: list[int], inputs: Callable[[int], tuple[int, ...]], through: Callable[[int], bool]) -> list[int]:
    """The ops that can be reached backwards from `starts` without leaving `through`, in the order they ran."""
    found: set[int] = set()
    pending = list(starts)
    while pending:
        number = pending.pop()
        if number not in found and through(number):
            found.add(number)
            pending += inputs(number)
    return sorted(found)


@dataclass(frozen=True)
class Divergence:
    """The first op that differs and matters to the loss."""

    step: int
    pair: Pair
    inputs: list[Pair]
    statistics: list[Pair]  # the reductions over a shard that lead to it, itself included
    feeds_samples: bool  # its result goes back into each sample's own computation
    global_statistics: dict[str, str]  # the reference's stored value for each reduction on the way to the loss
    positions: Pair | None = None  # row numbers that a shard counted for itself, if they are all that differs
    added_to_a_sum: Pair | None = None  # where its result, which does not shrink with the shard, meets one that does
    nearest_layers: frozenset[str] = frozenset()  # its own module, and the last layers on each way to it

    @property
    def is_mean_of_means(self) -> bool:
        """Whether the op averages over a count that differs from shard to shard."""
        pair, op = self.pair, self.pair.reference
        if pair.per_sample or self.feeds_samples or pair.reference.backward:
            return False
        if any(entry.per_sample for entry in self.inputs):
            return is_a(op, op_kinds.AVERAGES) and len({shard.count for shard in pair.shards}) > 1
        # A sum that carries gradients, divided by a count that does not.
        # Two statistics multiplied entry by entry, as experts' loads and probabilities are, have no count in them.
        divides = is_a(op, op_kinds.DIVIDES) or (is_a(op, op_kinds.MULTIPLIES) and math.prod(op.output.shape) == 1)
        return divides and sum(entry.reference.differentiable for entry in self.inputs) == 1

    @property
    def takes_other_constants(self) -> bool:
        return any(shard.constants != self.pair.reference.constants for shard in self.pair.shards)

    @property
    def uses_carried_value(self) -> bool:
        """Whether the op takes a number that this step did not compute, and that each shard has its own of."""
        shards, reference = self.pair.shards, self.pair.reference
        if self.statistics or reference.backward or not all(entry.per_sample for entry in self.inputs):
            return False
        whole = [summary.shape for summary in reference.operands]
        carried = {
            (op.constants, tuple(s for s, shape in zip(op.operands, whole) if s.shape == shape)) for op in shards
        }
        return len(carried) > 1

    @property
    def mixes_sum_and_mean(self) -> bool:
        relations = {entry.relation for entry in self.inputs}
        return (
            is_a(self.pair.reference, op_kinds.ADDS | op_kinds.SUBTRACTS)
            and "sum" in relations
            and bool(relations & {"mean", "same"})
        )


def find(ranks: Recording, reference: Process, step: int) -> Divergence | None:
    pairs = pair_up(ranks, reference, step)
    losses = [event.op for event in reference.of(Backward, step) if event.op and event.op in pairs]
    path, broken = _broken_path(pairs, losses)
    if not broken:
        return None
    first, positions = _past_positions(broken, path)
    reached = _descendants(first, path)
    near = _upstream(pairs, [first.reference.number], lambda pair: pair is first or not pair.per_sample)
    reductions = [pair for pair in _upstream(pairs, losses) if pair.reduces_rows]
    return Divergence(
        step,
        first,
        inputs=_inputs_of(first, pairs),
        statistics=[pair for pair in near if pair.is_statistic],
        feeds_samples=any(pairs[number].per_sample for number in reached),
        global_statistics=_stored_statistics(reductions),
        positions=positions,
        added_to_a_sum=next((pair for pair in path if _adds_to_a_sum(pair, pairs, reached)), None),
        nearest_layers=_nearest_layers(first, pairs),
    )


def _nearest_layers(first: Pair, pairs: dict[int, Pair]) -> frozenset[str]:
    between = _upstream(pairs, [first.reference.number], lambda p: p is first or p.reference.name not in LAYER_OPS)
    layers = (entry for pair in between for entry in _inputs_of(pair, pairs))
    return frozenset(pair.reference.module for pair in (*between, *layers))


def _upstream(pairs: dict[int, Pair], starts: list[int], through: Callable[[Pair], bool] = bool) -> list[Pair]:
    numbers = ancestors(starts, lambda n: pairs[n].reference.inputs, lambda n: n in pairs and through(pairs[n]))
    return [pairs[number] for number in numbers]


def _inputs_of(pair: Pair, pairs: dict[int, Pair]) -> list[Pair]:
    return [pairs[number] for number in pair.reference.inputs if number in pairs]


def _broken_path(pairs: dict[int, Pair], losses: list[int]) -> tuple[list[Pair], list[Pair]]:
    """The ops that lead to the loss, and the ops to blame."""
    # A difference that a later op repairs, as a mean weighted afterwards is repaired, does not reach the loss.
    path = _upstream(pairs, losses, lambda pair: pair.relation in ("broken", "unknown"))
    if broken := [pair for pair in path if pair.relation == "broken"]:
        return path, broken
    # A small term can differ, and move the gradient, without showing in the loss's value.
    path = _upstream(pairs, losses)
    backward = [pair for pair in pairs.values() if pair.reference.backward]
    return path, [pair for pair in path + backward if pair.relation == "broken"]


def _stored_statistics(reductions: list[Pair]) -> dict[str, str]:
    """All reductions, since counts that happen to be equal on all shards pass for `same`, and are not one device's."""
    return {pair.instance: pair.reference.stored for pair in reductions if pair.reference.stored}


def _adds_to_a_sum(pair: Pair, pairs: dict[int, Pair], reached: set[int]) -> bool:
    inputs = _inputs_of(pair, pairs)
    terms = [entry for entry in inputs if entry.reference.number in reached and entry.shards and not entry.per_sample]
    if not is_a(pair.reference, op_kinds.ADDS) or not terms or not any(entry.relation == "sum" for entry in inputs):
        return False
    mean = sum(shard.output.total for shard in terms[0].shards) / len(terms[0].shards)
    return math.isclose(mean, terms[0].reference.output.total, rel_tol=LIKE_A_MEAN)


def _descendants(first: Pair, path: list[Pair]) -> set[int]:
    reached = {first.reference.number}
    for pair in path:
        if reached.intersection(pair.reference.inputs):
            reached.add(pair.reference.number)
    return reached


def _past_positions(broken: list[Pair], path: list[Pair]) -> tuple[Pair, Pair | None]:
    """Row numbers such as `arange(len(x))` always differ, so they are to blame only if nothing else does."""
    first = broken[0]
    if not is_a(first.reference, op_kinds.COUNTS_ROWS) or first.reference.inputs:
        return first, None
    reached = _descendants(first, path)
    if other := next((pair for pair in broken if pair.reference.number not in reached), None):
        return _past_positions([pair for pair in broken if pair.reference.number >= other.reference.number], path)
    return first, first
