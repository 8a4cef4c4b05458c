"""Compares the tensors in the ranks' checkpoints with those in one device's."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from samestep.analysis import replicas
from samestep.analysis.gradients import norm
from samestep.analysis.layout import Layout
from samestep.recording.events import HALF_EPSILONS, Saved, Site, Value
from samestep.recording.reader import Process

ROUNDING = 4e-6  # both sides average the very same weights
OF_ACCUMULATED = 1e-3  # what is reduced from activations carries the rounding of all layers before them
HULL_MARGIN = 1.1  # sketches only estimate distances
Kind = Literal["average", "unmoved", "accumulated", "missing", "not-finite"]


@dataclass(frozen=True)
class Difference:
    step: int
    site: Site | None
    key: str
    kind: Kind
    share: float
    written_at: Site | None


@dataclass
class Compared:
    num_saves: int = 0
    differences: list[Difference] = field(default_factory=list)
    unclear: list[str] = field(default_factory=list)  # keys that differ, and may rightly do so


@dataclass(frozen=True)
class Path:
    """The values that one weight has had."""

    points: list[np.ndarray]
    start_alone: np.ndarray

    def holds(self, sketch: np.ndarray) -> bool:
        """Whether a tensor could be an average of them."""
        latest = self.points[-1]
        radius = max(norm(point - latest) for point in [*self.points, self.start_alone])
        return norm(sketch - latest) <= HULL_MARGIN * radius + ROUNDING * norm(latest)

    @property
    def starts_apart(self) -> float:
        return norm(self.points[0] - self.start_alone)


def compare(ranks: Sequence[Process], one: Process, until: float) -> Compared:
    by_rank = [_by_place(rank) for rank in ranks]
    compared = Compared()
    for place, alone in _by_place(one).items():
        theirs = [saves[place] for saves in by_rank if place in saves]
        if theirs and alone.step < until:
            compared.num_saves += 1
            in_step = [save for rank in ranks for save in rank.of(Saved, alone.step)]
            _Checkpoint(theirs, in_step, alone, _paths(ranks, one, alone.step), compared).compare()
    return compared


def _by_place(process: Process) -> dict[tuple[int, str, int], Saved]:
    counts: Counter[tuple[int, str]] = Counter()
    found = {}
    for save in process.of(Saved):
        line = save.step, str(save.site)
        found[(*line, counts[line])] = save
        counts[line] += 1
    return found


def _paths(ranks: Sequence[Process], one: Process, step: int) -> dict[tuple[int, ...], list[Path]]:
    """Those of all weights before a step, by their shape."""
    points: dict[str, list[np.ndarray]] = defaultdict(list)
    starts: dict[str, np.ndarray] = {}
    shapes = {}
    for earlier in range(1, step):
        for name, value in replicas.in_use(one, earlier).items():
            starts.setdefault(name, value.sketch)
        for moment in (*replicas.MOMENTS, "updated"):
            by_rank = [replicas.values_at(rank, earlier, moment) for rank in ranks]
            layout = Layout(by_rank)
            for name, sketch in layout.whole().items():
                if (held := layout.any_value(name)) and held.kind in ("parameter", "frozen"):
                    points[name].append(sketch)
                    shapes[name] = held.whole_shape
    found = defaultdict(list)
    for name in points.keys() & starts.keys():
        if len({sketch.shape for sketch in [*points[name], starts[name]]}) == 1:
            found[shapes[name]].append(Path(points[name], starts[name]))
    return found


class _Checkpoint:
    def __init__(
        self,
        theirs: list[Saved],
        in_step: list[Saved],
        alone: Saved,
        paths: dict[tuple[int, ...], list[Path]],
        compared: Compared,
    ) -> None:
        self._files = _distinct_files(theirs)
        self._layout = Layout([save.tensors for save in self._files])
        self._whole = self._layout.whole()
        self._in_step = _distinct_files(in_step)
        self._alone = alone
        self._paths = paths
        self._compared = compared

    def compare(self) -> None:
        for key, alone in self._alone.tensors.items():
            theirs = next((save.tensors[key] for save in self._files if key in save.tensors), None)
            if theirs is None or theirs.whole_shape != alone.whole_shape or not self._layout.covers(key):
                self._without_counterpart(key, alone)
            elif np.isfinite(alone.sketch).all() and not np.isfinite(self._whole[key]).all():
                self._not_finite(key, alone)
            elif norm(self._whole[key] - alone.sketch) > _rounding(alone) * norm(alone.sketch):
                self._with_other_values(key, self._whole[key], alone)

    def _not_finite(self, key: str, alone: Value) -> None:
        if self._path_of(alone, alone.sketch) or self._is_accumulated(key):
            self._add(key, "not-finite")
        else:
            self._compared.unclear.append(key)

    def _is_accumulated(self, key: str) -> bool:
        return all(key in save.accumulated for save in self._files if key in save.tensors)

    def _path_of(self, alone: Value, *sketches: np.ndarray) -> Path | None:
        paths = [path for path in self._paths.get(alone.whole_shape, []) if any(map(path.holds, sketches))]
        return min(paths, key=lambda path: norm(path.points[-1] - alone.sketch), default=None)

    def _without_counterpart(self, key: str, alone: Value) -> None:
        """The ranks may keep it under another key, or in pieces of their own making."""
        everything = [value for save in self._in_step for value in save.tensors.values()]
        if any(value.blob == alone.blob for value in everything):
            return
        num_values = sum(math.prod(value.blob.shape) for value in everything)
        has_fewer = num_values < sum(math.prod(value.whole_shape) for value in self._alone.tensors.values())
        if has_fewer and self._path_of(alone, alone.sketch):
            self._add(key, "missing")
        else:
            self._compared.unclear.append(key)

    def _with_other_values(self, key: str, sketch: np.ndarray, alone: Value) -> None:
        distance = norm(sketch - alone.sketch)
        share = distance / max(norm(sketch), norm(alone.sketch))
        if path := self._path_of(alone, alone.sketch, sketch):
            if distance <= HULL_MARGIN * path.starts_apart:
                self._compared.unclear.append(key)
            else:
                self._add(key, "average" if norm(sketch - path.points[0]) else "unmoved", share)
        elif not self._is_accumulated(key):
            self._compared.unclear += [key] * (math.prod(alone.whole_shape) > 1)  # one number is a loss or a time
        elif share > OF_ACCUMULATED and math.prod(alone.whole_shape) == 1:
            self._compared.unclear.append(key)
        elif share > OF_ACCUMULATED:
            self._add(key, "accumulated", share)

    def _add(self, key: str, kind: Kind, share: float = 1.0) -> None:
        alone = self._alone
        written_at = alone.tensors[key].written_at if kind != "missing" else None
        self._compared.differences.append(Difference(alone.step, alone.site, key, kind, share, written_at))


def _distinct_files(saves: list[Saved]) -> list[Saved]:
    """Of ranks that write to one path, only one's tensors are left."""
    return list({save.path or id(save): save for save in reversed(saves)}.values())[::-1]


def _rounding(value: Value) -> float:
    return ROUNDING + HALF_EPSILONS.get(value.blob.dtype, 0)
