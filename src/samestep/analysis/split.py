"""Which ranks work together on one shard of the data, since each computes only a part of the model's step."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property

from samestep.analysis import samples
from samestep.recording.events import (
    Activation,
    Collective,
    Draw,
    Fetch,
    Input,
    Normalise,
    Piece,
    State,
    Transfer,
    Update,
)
from samestep.recording.reader import Process

Group = tuple[int, ...]


class Split:
    def __init__(self, ranks: Sequence[Process]) -> None:
        self._ranks = ranks

    @cached_property
    def pipelines(self) -> list[Group]:
        """Each one's ranks, in the order of their stages. A rank that is in none stands alone."""
        following: dict[int, list[int]] = defaultdict(list)
        for rank, process in enumerate(self._ranks):
            for sender in dict.fromkeys(entry.sender for entry in process.of(Activation)):
                following[sender].append(rank)
        # Interleaved stages go round in a circle, which begins at the lowest rank.
        starts = sorted(range(len(self._ranks)), key=lambda rank: bool(self._ranks[rank].of(Activation)))
        found: list[Group] = []
        seen: set[int] = set()
        for start in (rank for rank in starts if rank not in seen):
            chain = [start]
            for rank in chain:
                chain += [later for later in following[rank] if later not in chain and later not in seen]
            seen.update(chain)
            found.append(tuple(chain))
        return sorted(found)

    @property
    def has_stages(self) -> bool:
        return len(self.pipelines) < len(self._ranks)

    @property
    def loss_rank(self) -> int:
        """A rank that computes a loss. In a pipeline only the last stage does."""
        return self.pipelines[0][-1]

    def pipeline_of(self, rank: int) -> Group:
        return next(chain for chain in self.pipelines if rank in chain)

    def stage_of(self, rank: int) -> int:
        return self.pipeline_of(rank).index(rank)

    def groups_in_forward(self, rank: int, kind: str = "") -> list[Group]:
        """Those that a rank's model communicates in, the busiest first."""
        calls = (call for call in self._ranks[rank].of(Collective) if call.in_forward and kind in ("", call.kind))
        return [members for members, _ in Counter(call.members for call in calls).most_common() if len(members) > 1]

    @cached_property
    def routes_tokens(self) -> bool:
        return any(self.groups_in_forward(rank, "all_to_all") for rank in range(len(self._ranks)))

    @cached_property
    def slices(self) -> list[dict[str, Piece]]:
        return [update.slices if (update := rank.last(Update)) else {} for rank in self._ranks]

    def work_of(self, rank: int) -> Hashable:
        """The same for ranks that would repeat each other's work on the same samples."""
        if not any(self.slices):
            return self._first_weights(rank) if self._may_have_plain_shards else None
        if self.routes_tokens and not self._reduces_in_forward:
            return None  # only experts are shared out, whatever their shape
        return frozenset((name, place) for name, piece in self.slices[rank].items() if (place := self._place(piece)))

    def _place(self, piece: Piece) -> Hashable:
        """An expert is sent its tokens, so ranks that hold different experts need not read the same ones."""
        start = piece.start[1:] if self.routes_tokens and len(piece.whole) == 3 else piece.start
        if self.routes_tokens and not any(start):
            return None
        return start, piece.stretches

    @cached_property
    def _reduces_in_forward(self) -> bool:
        calls = (call for rank in self._ranks for call in rank.of(Collective))
        return any(call.in_forward and call.is_reduction and call.size > 1 and "float" in call.dtype for call in calls)

    @cached_property
    def has_slices_of_layers(self) -> bool:
        return len({self.work_of(chain[0]) for chain in self.pipelines}) > 1

    @cached_property
    def _may_have_plain_shards(self) -> bool:
        calls = (call for rank in self._ranks for call in rank.of(Collective))
        return any(call.joins_slices and call.kind != "all_to_all" and len(call.members) > 1 for call in calls)

    def _first_weights(self, rank: int) -> Hashable:
        states = [state for state in self._ranks[rank].of(State) if state.moment == "train"]
        latest = {state.model: state for state in states if state.step == states[0].step}.values()
        weights = (value for state in latest for value in state.values.values() if value.kind == "parameter")
        return frozenset(value.blob for value in weights if not value.piece)

    @cached_property
    def _by_inputs(self) -> list[Group]:
        """The ranks of all pipelines that are given the same inputs and do different work."""
        if not self.has_slices_of_layers:
            return self.pipelines
        num_before: Counter[Hashable] = Counter()
        found: dict[Hashable, Group] = defaultdict(tuple)
        for chain in self.pipelines:
            data, work = self.inputs_of(chain[0]), self.work_of(chain[0])
            found[data, num_before[data, work]] += chain
            num_before[data, work] += 1
        return list(found.values())

    @cached_property
    def _last_step(self) -> int:
        return min(max((update.step for update in rank.of(Update)), default=1) for rank in self._ranks)

    def inputs_of(self, rank: int, step: int | None = None) -> Hashable:
        """What a rank's model was given, or else what its loader read, in one step or in all."""
        process = self._ranks[rank]
        given = [entry.blob for entry in process.of(Input, step) if entry.to_model and entry.step <= self._last_step]
        return tuple(given) or self.samples_of(rank, step)

    def samples_of(self, rank: int, step: int | None = None) -> tuple[tuple[str, ...], ...]:
        process = self._ranks[rank]
        training = set(process.training_passes())
        fetches = (fetch for fetch in process.of(Fetch, step) if fetch.step <= self._last_step)
        return tuple(fetch.samples for fetch in fetches if fetch.key in training)

    @cached_property
    def _by_samples(self) -> list[list[Group]]:
        """Those groups, put together where they load the same rows and each take a stretch: context parallelism."""
        found: list[list[Group]] = []
        for group in self._by_inputs:
            shared = (groups for groups in found if self._share_sequences([first for first, *_ in [*groups, group]]))
            if groups := next(shared, None):
                groups.append(group)
            else:
                found.append([group])
        return found

    def _share_sequences(self, ranks: list[int]) -> bool:
        *earlier, last = ranks
        peers = {entry.peer for entry in self._ranks[last].of(Transfer) if entry.in_forward}
        if not peers.union(*self.groups_in_forward(last)).intersection(earlier):
            return False
        if not self.samples_of(last) or self.samples_of(last) != self.samples_of(ranks[0]):
            return False
        if len(set(map(self.inputs_of, ranks))) < len(ranks):
            return False
        first = self._ranks[ranks[0]]
        if samples.first_step_rows(first)[:1] != [len(self.samples_of(last)[0])] and not self.has_stages:
            return False  # they share out the rows
        by_chance = any(not draw.module for draw in first.of(Draw)) or any(f.drawn_from for f in first.of(Fetch))
        processes = [self._ranks[rank] for rank in ranks]
        return not (by_chance or first.of(Normalise)) or samples.keeps_stretches(processes, first.training_passes()[0])

    @property
    def cuts_sequences(self) -> bool:
        return any(len(entry) > 1 for entry in self._by_samples)

    @cached_property
    def groups(self) -> list[Group]:
        """For each shard of the data, the ranks that work on it. The first of them reads it."""
        return [tuple(rank for group in groups for rank in group) for groups in self._by_samples]

    @property
    def shares_work(self) -> bool:
        """Whether a rank computes less than the whole step for its samples."""
        return len(self.groups) < len(self._ranks) or any(self.slices)

    @property
    def needs_placing(self) -> bool:
        """Whether the ranks seem to hold parts of a model under names, or in shapes, that are their own."""
        if self.has_stages or any(self.slices):
            return self.has_stages
        return (self.routes_tokens and self._start_apart) or len(self._by_inputs) < len(self._ranks)

    @property
    def may_need_placing(self) -> bool:
        """With different samples too, only one device's model tells shards from copies that start apart."""
        return self.needs_placing or (not any(self.slices) and self._may_have_plain_shards and self._start_apart)

    @cached_property
    def _start_apart(self) -> bool:
        return len(set(map(self._first_weights, range(len(self._ranks))))) > 1

    @cached_property
    def readers(self) -> list[Process]:
        """One process for each shard of the data. That of a pipeline also has the targets of its last stage."""
        found = []
        for first, *_ in self.groups:
            later_stages = self.pipeline_of(first)[1:]
            targets = [entry for rank in later_stages for entry in self._ranks[rank].of(Input) if not entry.to_model]
            process = self._ranks[first]
            found.append(Process([*process.events, *targets], process.name) if targets else process)
        return found
