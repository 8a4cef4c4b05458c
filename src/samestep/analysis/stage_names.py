"""Finds one device's name for each tensor of a pipeline's stage, or of a rank's own experts.

Each rank numbers its layers or its experts from zero, and a stage's class is often not the whole model's.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from samestep.analysis.split import Group, Split
from samestep.recording import names
from samestep.recording.events import Value

Path = tuple[str, ...]
Holder = tuple[int, str]  # a rank, and one of its models


@dataclass(frozen=True)
class Renaming:
    by_rank: list[dict[str, str]]  # one device's name, by the rank's own
    is_assumed: bool = False  # it goes by the order of the tensors alone


def find(split: Split, held: list[dict[str, Value]], alone: dict[str, Value], tied: dict[str, str]) -> Renaming | None:
    """None unless some rank holds each of one device's parameters."""
    wanted = {name for name, value in alone.items() if value.kind == "parameter"}
    for attempt in (_Numbering(split, held, [*alone, *tied]).renaming, lambda: _in_order(split, held, alone, tied)):
        found = attempt()
        by_rank = [{own: tied.get(name, name) for own, name in renamed.items()} for renamed in found.by_rank]
        _add_ties(split, by_rank, held)
        if wanted <= {name for renamed in by_rank for name in renamed.values()}:
            return Renaming(by_rank, found.is_assumed and not _have_equal_values(by_rank, held, alone))
    return None


def _add_ties(split: Split, by_rank: list[dict[str, str]], held: list[dict[str, Value]]) -> None:
    """One device may hand its embedding to the output layer at each call, where the last stage keeps a copy."""
    for chain in split.pipelines:
        named = [(held[rank][own].blob, name) for rank in chain for own, name in by_rank[rank].items()]
        for rank in chain:
            for own in held[rank].keys() - by_rank[rank].keys():
                alike = {name for blob, name in named if blob == held[rank][own].blob and len(blob.shape) > 1}
                if len(alike) == 1:
                    by_rank[rank][own] = alike.pop()


def _have_equal_values(by_rank: list[dict[str, str]], held: list[dict[str, Value]], alone: dict[str, Value]) -> bool:
    pairs = [(values[own], alone[name]) for renamed, values in zip(by_rank, held) for own, name in renamed.items()]
    return all(theirs.blob == own.blob for theirs, own in pairs if own.kind == "parameter")


def _path(name: str) -> Path:
    return tuple(names.path_of(name).split("."))


def _numbers_below(paths: Iterable[Path], depth: int) -> dict[Path, list[int]]:
    found: dict[Path, set[int]] = defaultdict(set)
    for path in paths:
        if len(path) > depth and path[depth].isdecimal():
            found[path[:depth]].add(int(path[depth]))
    return {parent: sorted(numbers) for parent, numbers in found.items()}


class _Numbering:
    """Where a list is shorter than one device's, its entries follow those of the earlier ranks."""

    def __init__(self, split: Split, held: list[dict[str, Value]], alone: list[str]) -> None:
        self._split = split
        self._num_ranks = len(held)
        self._alone: dict[Path, list[str]] = defaultdict(list)
        for name in alone:
            self._alone[_path(name)].append(name)
        self._paths: dict[Holder, dict[str, Path]] = defaultdict(dict)
        for rank, values in enumerate(held):
            for name in values:
                self._paths[rank, names.model_of(name)][name] = _path(name)
        self._is_assumed = False

    def renaming(self) -> Renaming:
        for depth in range(max(map(len, self._alone), default=0)):
            self._renumber(depth)
        by_rank: list[dict[str, str]] = [{} for _ in range(self._num_ranks)]
        for (rank, model), paths in self._paths.items():
            for own, path in paths.items():
                found = self._alone.get(path, [])
                found = found if len(found) == 1 else [name for name in found if names.model_of(name) == model]
                if found:
                    by_rank[rank][own] = found[0]
        return Renaming(by_rank, self._is_assumed)

    def _renumber(self, depth: int) -> None:
        wanted = _numbers_below(self._alone, depth)
        lists = {holder: _numbers_below(paths.values(), depth) for holder, paths in self._paths.items()}
        for holder, paths in self._paths.items():
            new = {parent: self._numbers(holder, parent, lists, wanted.get(parent, [])) for parent in lists[holder]}
            for own, path in paths.items():
                if len(path) > depth and path[depth].isdecimal():
                    paths[own] = (*path[:depth], str(new[path[:depth]][int(path[depth])]), *path[depth + 1 :])

    def _numbers(
        self, holder: Holder, parent: Path, lists: dict[Holder, dict[Path, list[int]]], wanted: list[int]
    ) -> dict[int, int]:
        own = lists[holder][parent]
        if own == wanted:
            return dict(zip(own, own))
        for group in [self._split.pipeline_of(holder[0]), *self._split.groups_in_forward(holder[0])]:
            holders = [entry for entry in _in_turn(group, list(lists)) if parent in lists[entry]]
            numbers = [number for entry in holders for number in lists[entry][parent]]
            if sorted(numbers) == wanted:
                break
            if len(numbers) == len(wanted):
                self._is_assumed |= len(holders) > len(group)
                start = sum(len(lists[entry][parent]) for entry in holders[: holders.index(holder)])
                return dict(zip(own, wanted[start:]))
        return dict(zip(own, own))


def _in_turn(group: Group, holders: Sequence[Holder]) -> list[Holder]:
    """Where ranks have several stages each, the first of every rank comes before any second one."""
    by_rank = [[holder for holder in holders if holder[0] == rank] for rank in group]
    return [own[turn] for turn in range(max(map(len, by_rank))) for own in by_rank if turn < len(own)]


def _in_order(split: Split, held: list[dict[str, Value]], alone: dict[str, Value], tied: dict[str, str]) -> Renaming:
    """For stages whose modules have other names: their parameters end to end are one device's."""
    by_rank: list[dict[str, str]] = [{} for _ in held]
    if not split.has_stages:
        return Renaming(by_rank, is_assumed=True)
    holders = [(rank, model) for rank, own in enumerate(held) for model in dict.fromkeys(map(names.model_of, own))]
    wanted = [*_weights(alone), *tied]
    for chain in split.pipelines:
        theirs = [
            (rank, name)
            for rank, model in _in_turn(chain, holders)
            for name in _weights(held[rank])
            if names.model_of(name) == model
        ]
        pairs = list(zip(theirs, wanted))
        if len(pairs) == len(theirs) and all(_path(own)[-1] == _path(name)[-1] for (_, own), name in pairs):
            for (rank, own), name in pairs:
                by_rank[rank].update(_with_its_buffers(own, name, held[rank], alone))
    return Renaming(by_rank, is_assumed=True)


def _weights(values: dict[str, Value]) -> list[str]:
    return [name for name, value in values.items() if value.kind in ("parameter", "frozen")]


def _with_its_buffers(own: str, name: str, held: dict[str, Value], alone: dict[str, Value]) -> dict[str, str]:
    found = {own: name}
    for other in held.keys() - _weights(held):
        beside = names.join(names.model_of(name), *_path(name)[:-1], _path(other)[-1])
        if names.module_of(other) == names.module_of(own) and beside in alone:
            found[other] = beside
    return found
