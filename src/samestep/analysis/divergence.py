"""Finds the op at which the ranks, joined, stop computing what one device computes."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from samestep.analysis.joining import in_turn
from samestep.recording.events import Backward, Op, Summary
from samestep.recording.reader import Process, Recording

RELATIVE = 1e-4
LIKE_A_MEAN = 0.25  # a shard's own statistic lies this near the whole batch's, and its share of a sum does not
COUNTING = ("arange", "eye", "range")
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
        return f"{self.reference.key}|{self.index}"

    @property
    def per_sample(self) -> bool:
        """Whether the output grows with the batch."""
        return any(shard.output.shape != self.reference.output.shape for shard in self.shards)

    @property
    def pairs_samples(self) -> bool:
        """Whether the output grows faster than the batch, as a table of all pairs does."""
        sizes = [math.prod(shard.output.shape) for shard in self.shards]
        return self.per_sample and sum(sizes) < math.prod(self.reference.output.shape)


def _near(one: float, other: float, scale: float) -> bool:
    return abs(one - other) <= RELATIVE * scale


def _agree(shards: list[Summary], whole: Summary, factor: float) -> bool:
    return (
        _near(sum(shard.squares for shard in shards) / factor**2, whole.squares, whole.squares)
        and _near(sum(shard.magnitudes for shard in shards) / factor, whole.magnitudes, whole.magnitudes)
        and _near(sum(shard.total for shard in shards) / factor, whole.total, whole.magnitudes)
    )


def relate(shards: list[Summary], whole: Summary) -> Relation:
    if not shards:
        return "unknown"
    count, total = len(shards), sum(shard.total for shard in shards)
    factors = (1, count, 1 / count)  # a mean over a shard weighs each sample more, and DDP takes that back
    if any(shard.shape != whole.shape for shard in shards):
        joins = sum(math.prod(shard.shape) for shard in shards) == math.prod(whole.shape)
        return "rows" if joins and any(_agree(shards, whole, factor) for factor in factors) else "broken"
    if any(all(_agree([shard], whole, factor) for shard in shards) for factor in factors):
        return "same"
    scale = sum(math.sqrt(shard.squares) for shard in shards)
    if _near(total, whole.total, scale / 10):
        return "sum"
    return "mean" if _near(total / count, whole.total, scale / count / 10) else "broken"


def pair_up(ranks: Recording, reference: Process, step: int) -> dict[int, Pair]:
    """Each of the reference's ops, by number, with its counterparts."""
    streams: dict[str, dict[tuple[int, int], list[Op]]] = defaultdict(lambda: defaultdict(list))
    for rank, process in enumerate(ranks.ranks):
        for op in process.of(Op, step):
            streams[op.key][rank, op.tower].append(op)
    own: dict[str, list[Op]] = defaultdict(list)
    for op in reference.of(Op, step):
        own[op.key].append(op)
    pairs = {}
    for key, ops in own.items():
        theirs = list(streams[key].values())
        if len(theirs) == len(ranks.ranks) == 1:
            theirs = in_turn(theirs[0], len(ops))
        aligned = len(theirs) >= len(ranks.ranks) and all(len(stream) == len(ops) for stream in theirs)
        for index, op in enumerate(ops):
            shards = [stream[index] for stream in theirs] if aligned else []
            pairs[op.number] = Pair(op, index, shards, relate([shard.output for shard in shards], op.output))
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
class Parting:
    """The first op that differs and matters to the loss."""

    step: int
    pair: Pair
    inputs: list[Pair]
    statistics: list[Pair]  # the reductions over a shard that lead to it, itself included
    feeds_samples: bool  # its result goes back into each sample's own computation
    grafts: dict[str, str]  # the reference's value for each reduction on the way to the loss
    positions: Pair | None = None  # row numbers that a shard counted for itself, if they are all that differs
    added_to_a_sum: Pair | None = None  # where its result, which does not shrink with the shard, meets one that does

    @property
    def is_mean_of_means(self) -> bool:
        """Whether the op averages over a count that differs from shard to shard."""
        pair, name = self.pair, self.pair.reference.name
        if pair.per_sample or self.feeds_samples or pair.reference.backward:
            return False
        if any(entry.per_sample for entry in self.inputs):
            return ("mean" in name or "loss" in name or "entropy" in name) and len({op.count for op in pair.shards}) > 1
        # A sum that carries gradients, divided by a count that does not.
        # Two statistics multiplied entry by entry, as experts' loads and probabilities are, have no count in them.
        divides = name.startswith("div") or (name.startswith("mul") and math.prod(pair.reference.output.shape) == 1)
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
            self.pair.reference.name.startswith(("add", "sub"))
            and "sum" in relations
            and bool(relations & {"mean", "same"})
        )


def find_parting(ranks: Recording, reference: Process, step: int) -> Parting | None:
    pairs = pair_up(ranks, reference, step)
    losses = [event.op for event in reference.of(Backward, step) if event.op in pairs and event.op]

    def upstream(starts: list[int], keep: Callable[[Pair], bool]) -> list[Pair]:
        numbers = ancestors(starts, lambda n: pairs[n].reference.inputs, lambda n: n in pairs and keep(pairs[n]))
        return [pairs[number] for number in numbers]

    def is_statistic(pair: Pair) -> bool:
        operands = (shard.operands for shard in pair.shards)
        reduces = any([s.shape for s in own] != [s.shape for s in pair.reference.operands] for own in operands)
        return reduces and not pair.reference.backward and not pair.per_sample and pair.relation != "same"

    # A difference that a later op repairs, as a mean weighted afterwards is repaired, does not reach the loss.
    path = upstream(losses, lambda pair: pair.relation in ("broken", "unknown"))
    broken = [pair for pair in path if pair.relation == "broken"]
    if not broken:
        # A small term can differ, and move the gradient, without showing in the loss's value.
        path = upstream(losses, lambda _: True)
        late = [pair for pair in pairs.values() if pair.reference.backward]
        broken = [pair for pair in path + late if pair.relation == "broken"]
    if not broken:
        return None
    first, positions = _past_positions(broken, path)
    reached = _descendants(first, path)
    near = upstream([first.reference.number], lambda pair: pair is first or not pair.per_sample)
    return Parting(
        step,
        first,
        [pairs[number] for number in first.reference.inputs if number in pairs],
        [pair for pair in near if is_statistic(pair)],
        any(pairs[number].per_sample for number in reached),
        {
            pair.instance: pair.reference.stored
            for pair in upstream(losses, lambda _: True)
            if is_statistic(pair) and pair.reference.stored
        },
        positions,
        next((pair for pair in path if _adds_to_a_sum(pair, pairs, reached)), None),
    )


def _adds_to_a_sum(pair: Pair, pairs: dict[int, Pair], reached: set[int]) -> bool:
    inputs = [pairs[number] for number in pair.reference.inputs if number in pairs]
    terms = [entry for entry in inputs if entry.reference.number in reached and entry.shards and not entry.per_sample]
    if not pair.reference.name.startswith("add") or not terms or not any(entry.relation == "sum" for entry in inputs):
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
    if first.reference.name not in COUNTING or first.reference.inputs:
        return first, None
    reached = _descendants(first, path)
    if other := next((pair for pair in broken if pair.reference.number not in reached), None):
        return _past_positions([pair for pair in broken if pair.reference.number >= other.reference.number], path)
    return first, first


def non_finite_origin(process: Process, step: int) -> Op | None:
    """The op that made the NaN or Inf which reached the loss, or else the gradient. Masks of -inf are passed over."""
    ops = {op.number: op for op in process.of(Op, step)}
    tainted: set[int] = set()
    for op in ops.values():
        fresh_inf = all(map(math.isfinite, op.constants)) and not any(operand.num_inf for operand in op.operands)
        if op.output.num_nan or (op.output.num_inf and (fresh_inf or tainted.intersection(op.inputs))):
            tainted.add(op.number)
    losses = [event.op for event in process.of(Backward, step) if event.op in tainted and event.op]
    starts = losses[:1] or [number for number in sorted(tainted) if ops[number].backward][-1:]
    found = ancestors(starts, lambda number: ops[number].inputs, tainted.__contains__)
    return ops[found[0]] if found else None
