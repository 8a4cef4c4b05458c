"""Gives a replay the recorded weights, inputs and draws: its own rank's, or in the reference all ranks' joined."""

from typing import Any

import numpy as np

from samestep.analysis.joining import batch_axis, close, join
from samestep.probes.nudging import nudge
from samestep.probes.tensorflow.alter.batch_size import Widener
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import Chance, Draw, Input, Match, Moment, Normalise
from samestep.recording.names import MODEL, line_of


class Replay:
    def __init__(self, recorder: Recorder, widener: Widener) -> None:
        self._recorder = recorder
        self._session = recorder.session
        self._widener = widener
        self._other_data = False  # the script's own data was not the recorded data

    def _recorded(self, kind: Any, rank: int, key: str, index: int) -> list[Any]:
        return self._session.source_of(rank).on_each_rank(kind, self._session.step, key, index)

    def _arrays(self, kind: Any, rank: int, key: str, index: int) -> list[np.ndarray]:
        return [self._session.store.get(event.blob) for event in self._recorded(kind, rank, key, index)]

    def knows(self, key: str) -> bool:
        return bool(self._recorded(Input, 0, key, 0))

    def weights(self, rank: int, name: str, moment: Moment, shape: Any) -> np.ndarray | None:
        session = self._session
        recorded = session.source_of(rank).snapshot(session.step).weights(MODEL, moment)
        value = recorded[0].get(name) if recorded else None
        if value is None or not shape.is_compatible_with(value.blob.shape):
            return None  # the analysis sees both shapes, and will not call this the same
        array = session.store.get(value.blob)
        if value.kind == "parameter":
            nudge(array, name, session.changes.nudge)
        return array

    def argument(
        self, rank: int, keys: tuple[str, str], index: int, own: np.ndarray, owner: Any
    ) -> tuple[np.ndarray, Match]:
        """For `strategy.run`. The keys are those of an argument that was split, and of one that was not."""
        parts = self._arrays(Input, rank, keys[0], index) or self._arrays(Input, rank, keys[1], index)[:1]
        if not parts or any(part.ndim != own.ndim for part in parts):
            return own, "differs"
        parts = [part for part in parts if len(part)] or parts[:1]
        uneven = any(part.shape[1:] != parts[0].shape[1:] for part in parts)
        joined = np.concatenate(_padded(parts) if uneven else parts)
        self._widener.widen(len(own), len(joined), owner)
        equal = close(joined, own)
        if len(parts) > 1 and not equal:
            self._session.guess("input", self._session.sites.here())
        if uneven:  # what the script pads with is not known, so a difference after padding proves nothing
            return joined, "differs"
        return joined, "equal" if equal else "substituted"

    def source(self, rank: int, key: str, index: int, own: np.ndarray | None, shape: Any) -> np.ndarray | None:
        """For a placeholder or a reader of a graph, whose static shape must hold what it is fed."""
        parts = self._arrays(Input, rank, key, index)
        if not parts or not parts[0].ndim:
            return None
        array = next((entry for entry in _ways_to_feed(parts) if shape.is_compatible_with(entry.shape)), None)
        if array is None:
            self._too_small(shape.as_list(), parts)
        elif own is not None and own.ndim:
            self._widener.widen(len(own), len(array))
        replaced = own is None or array is None or not np.array_equal(own, array)
        if replaced and len(parts) > 1:
            self._session.guess("input", line_of(key) or "a placeholder")
        self._other_data |= replaced
        return array

    def verify(self, rank: int, key: str, index: int, own: np.ndarray) -> Match:
        """Whether what enters one device's tower is what entered the ranks' towers."""
        parts = self._arrays(Input, rank, key, index)
        if not parts or not own.ndim:
            return ""
        if all(close(part, own) for part in parts):
            return "equal"
        if batch_axis([part.shape for part in parts], own.shape) is None:
            self._too_small(list(own.shape), parts)
        joined = join(parts, own)
        return "equal" if joined is not None and close(joined, own) else "differs"

    def may_matter(self, rank: int, key: str, index: int, own: np.ndarray) -> bool:
        """Whether a number that the script fed may come from data that we replaced."""
        return self._other_data and not all(close(part, own) for part in self._arrays(Input, rank, key, index))

    def _too_small(self, shape: list[int | None], parts: list[np.ndarray]) -> None:
        shapes = " and ".join(str(list(part.shape)) for part in parts[:4])
        self._session.refuse(
            f"it takes an input of shape {shape}, where the towers took {shapes}. It needs their whole batch"
        )

    def draw(self, rank: int, key: str, index: int, own: np.ndarray) -> tuple[np.ndarray, Match]:
        parts = [part for part in self._arrays(Draw, rank, key, index) if part.size]
        if parts and (joined := join(parts, np.zeros_like(own))) is not None:
            if len(parts) > 1:
                self._session.guess("draw", line_of(key) or "a random op")
            return joined, "equal"
        if parts and all(np.array_equal(part, parts[0]) for part in parts) and parts[0].shape == own.shape:
            return parts[0], "equal"
        self._recorder.add(rank, Chance(self._session.step))
        return own, "differs"

    def shard_rows(self, key: str, own: int) -> list[int] | int:
        """How the ranks split the rows that a layer normalises, or 1 if they did not."""
        rows = [event.rows for event in self._recorded(Normalise, 0, key, self._recorder.count(Normalise, key))]
        return [count for count in rows if count] if sum(rows) == own else 1


def _padded(parts: list[np.ndarray]) -> list[np.ndarray]:
    """With zeros, to one width on every axis but the first."""
    widths = np.max([part.shape for part in parts], axis=0)
    return [np.pad(part, [(0, 0), *((0, gap) for gap in (widths - part.shape)[1:])]) for part in parts]


def _ways_to_feed(parts: list[np.ndarray]) -> list[np.ndarray]:
    """The ranks' arrays joined, or else the one that they all had."""
    ways = []
    if len({part.shape[1:] for part in parts}) == 1:
        ways.append(np.concatenate(parts))
    if all(np.array_equal(part, parts[0]) for part in parts):
        ways.append(parts[0])
    return ways
