"""Holds the ranks' first step against one device's, to learn where their plain tensors lie in its model."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from samestep.analysis import replicas, shard_order, stage_names
from samestep.analysis.shard_order import Order
from samestep.analysis.split import Group, Split
from samestep.analysis.start import RANDOM
from samestep.recording import names, pieces
from samestep.recording.events import Collective, Piece, State, Update, Usage, Value
from samestep.recording.placement import Place, Places
from samestep.recording.reader import Process
from samestep.recording.store import Store


def placement(ranks: list[Process], one: Process, store: Store) -> list[Places]:
    """Empty if the ranks hold one device's model as it is, or if their tensors do not make it up."""
    split, step = Split(ranks), min(update.step for update in ranks[0].of(Update))
    if not split.has_stages and not split.groups_in_forward(0) and _have_equal_shapes(ranks[0], one, step):
        return []
    held, alone = [_of_trained_models(rank, step) for rank in ranks], _of_trained_models(one, step)
    if not alone:
        return []
    tied = {alias: name for state in one.of(State, step) for alias, name in state.tied.items() if name in alone}
    # A traced pipeline keeps all its stages on every rank.
    for tensors in (held, list(map(_without_untrained, ranks, held))):
        renaming = stage_names.find(split, tensors, alone, tied)
        if renaming and all(map(_names_all_trained, ranks, tensors, renaming.by_rank)):
            return _Survey(ranks, split, one, store, tensors, alone, renaming).places()
    return []


def _without_untrained(rank: Process, held: dict[str, Value]) -> dict[str, Value]:
    trained = _trained(rank)
    return {name: value for name, value in held.items() if name in trained or value.kind != "parameter"}


def _names_all_trained(rank: Process, held: dict[str, Value], renamed: dict[str, str]) -> bool:
    return _trained(rank) & held.keys() <= renamed.keys()


def _have_equal_shapes(rank: Process, one: Process, step: int) -> bool:
    theirs, alone = replicas.in_use(rank, step), replicas.in_use(one, step)
    return all(theirs[name].whole_shape == alone[name].whole_shape for name in theirs.keys() & alone.keys())


def _trained(process: Process) -> set[str]:
    computed = {name for update in process.of(Update) for part in update.parts for name in part}
    given = (entry for update in process.of(Update) for entry in update.gradients.items())
    return computed | {name for name, value in given if value.sketch.any()}


def _of_trained_models(process: Process, step: int) -> dict[str, Value]:
    values = replicas.values_at(process, step, "train", "updated")
    models = set(map(names.model_of, _trained(process) or values))
    return {name: value for name, value in values.items() if names.model_of(name) in models}


class _Survey:
    def __init__(
        self,
        ranks: list[Process],
        split: Split,
        one: Process,
        store: Store,
        held: list[dict[str, Value]],
        alone: dict[str, Value],
        renaming: stage_names.Renaming,
    ) -> None:
        self._ranks, self._split, self._one, self._store = ranks, split, one, store
        self._held, self._alone, self._renaming = held, alone, renaming
        self._own_names: dict[str, dict[int, str]] = defaultdict(dict)  # by one device's name, and by rank
        self._spare: list[set[str]] = [set() for _ in ranks]
        self._orders: dict[tuple[str, Group], tuple[int, Order] | None] = {}
        for rank, renamed in enumerate(renaming.by_rank):
            for own, name in renamed.items():
                self._own_names[name].setdefault(rank, own)
        if split.has_stages or split.routes_tokens:
            self._drop_spare_copies()

    def _drop_spare_copies(self) -> None:
        """A rank may keep the whole model beside its own part, and never use the rest."""
        trained = list(map(_trained, self._ranks))
        for spare, process, held in zip(self._spare, self._ranks, self._held):
            everything = replicas.values_at(process, process.of(Update)[0].step, "updated")
            spare.update(everything.keys() & self._alone.keys() - held.keys())
        for name, by_rank in self._own_names.items():
            users = {rank for rank, own in by_rank.items() if own in trained[rank]}
            if users and self._alone[name].kind == "parameter":
                for rank in by_rank.keys() - users:
                    self._spare[rank].add(by_rank.pop(rank))

    def places(self) -> list[Places]:
        found: list[Places] = [dict.fromkeys(sorted(spare), Place("")) for spare in self._spare]
        for name, by_rank in self._own_names.items():
            for rank, own in by_rank.items():
                place = self._place(name, rank)
                if place is None and self._alone[name].kind == "parameter":
                    return []
                if place and place != Place(own):
                    found[rank][own] = place
        return found if any(found) and self._each_stage_has_its_own() else []

    def _each_stage_has_its_own(self) -> bool:
        """If not, the model grows with the number of stages, and one device runs another one."""
        for chain in (chain for chain in self._split.pipelines if len(chain) > 1):
            weights = [by_rank for name, by_rank in self._own_names.items() if self._alone[name].kind == "parameter"]
            if not any(len(by_rank.keys() & set(chain)) == 1 for by_rank in weights):
                return False
        return True

    def _value(self, name: str, rank: int) -> Value:
        return self._held[rank][self._own_names[name][rank]]

    def _place(self, name: str, rank: int) -> Place | None:
        value, whole = self._value(name, rank), self._alone[name].whole_shape
        if value.whole_shape != whole:
            piece = None if value.piece else self._shard(name, rank)
            if piece is None:
                return None
            return Place(name, replace(piece, assumed=piece.assumed or self._renaming.is_assumed))
        if len(self._own_names[name]) == len(self._ranks):
            return Place(name)
        return Place(name, replace(pieces.all_of(whole), assumed=self._renaming.is_assumed))

    def _shard(self, name: str, rank: int) -> Piece | None:
        whole = self._alone[name].whole_shape
        for group in self._groups(name, rank):
            if found := self._order(name, group):
                axis, order = found
                by_axis = [np.arange(length) for length in whole]
                by_axis[axis] = order.positions[group.index(rank)]
                return replace(pieces.at_positions(whole, by_axis), assumed=order.is_assumed)
        return None

    def _groups(self, name: str, rank: int) -> list[Group]:
        """Those that may share a tensor out: the model communicates in them, or their ranks hold different values."""
        holders = self._own_names[name].keys()
        others = dict.fromkeys(call.members for call in self._ranks[rank].of(Collective))
        unequal = [g for g in others if holders >= set(g) and len({self._value(name, r).blob for r in g}) > 1]
        in_forward = [group for group in self._split.groups_in_forward(rank) if holders >= set(group)]
        return [*sorted(in_forward, key=lambda group: group not in unequal), *sorted(unequal, key=len)]

    def _order(self, name: str, group: Group) -> tuple[int, Order] | None:
        if (name, group) not in self._orders:
            self._orders[name, group] = self._find_order(name, group)
        return self._orders[name, group]

    def _find_order(self, name: str, group: Group) -> tuple[int, Order] | None:
        whole = self._alone[name].whole_shape
        shapes = [self._value(name, rank).blob.shape for rank in group]
        axis = shard_order.split_axis(shapes, whole)
        if axis is None:
            return None
        lengths = [shape[axis] for shape in shapes]
        if len(whole) == 1 and (order := self._order_of_its_layer(name, group, lengths)):
            return axis, order
        theirs = [_usages(self._ranks[rank], self._own_names[name][rank]) for rank in group]
        by_usage = shard_order.by_usage(lengths, whole[axis], axis, theirs, _usages(self._one, name))
        by_values = self._by_values(name, group, axis)
        # Random rows that were cut otherwise than they are used are only another random start.
        if by_usage and by_usage.num_sections > 1 and self._starts_at_random(name):
            return axis, by_usage
        order = by_values or by_usage
        return (axis, order) if order else None

    def _order_of_its_layer(self, bias: str, group: Group, lengths: list[int]) -> Order | None:
        layer = [name for name in self._own_names if names.module_of(name) == names.module_of(bias)]
        for name in (name for name in layer if len(self._alone[name].whole_shape) > 1):
            found = self._order(name, group) if self._own_names[name].keys() >= set(group) else None
            if found and list(map(len, found[1].positions)) == lengths:
                return found[1] if self._alone[name].whole_shape[found[0]] == self._alone[bias].whole_shape[0] else None
        return None

    def _by_values(self, name: str, group: Group, axis: int) -> Order | None:
        blobs = [self._alone[name].blob, *(self._value(name, rank).blob for rank in group)]
        if not all(self._store.has(blob) for blob in blobs):
            return None
        whole, *shards = map(self._store.get, blobs)
        return shard_order.by_values(shards, whole, axis)

    def _starts_at_random(self, name: str) -> bool:
        return any(state.origins.get(name) in RANDOM for state in self._one.of(State))


def _usages(process: Process, name: str) -> list[Usage]:
    return [usage for usage in process.of(Usage) if usage.weight == name]
