"""Gives a replay the recorded draws, and checks that its inputs are the recorded ones joined.

An input is replaced only where the replay could not have made it: the data did not come from a loader, or chance
went into it. Any other difference is the script's doing, and is left for the analysis to find. Each join is
stated as a guess.
"""

from typing import Any

import numpy as np
import torch

from samestep.analysis.joining import batch_axis, close, join
from samestep.probes.chance import Generators
from samestep.probes.session import Session
from samestep.probes.torch.alter.row_order import RowOrder
from samestep.probes.torch.observe.samples import random_state
from samestep.probes.torch.tensors import from_array, overwrite, to_array
from samestep.recording.events import Chance, Draw, Input, Match, Normalise, ScoredByChance
from samestep.recording.store import rows_of_input


class Replay:
    def __init__(self, session: Session, generators: Generators) -> None:
        self._session = session
        self._generators = generators
        self._whole_batches = False  # the loader gave us exactly what the ranks' loaders gave them
        self.collates_at_random = False
        self.rows = RowOrder()
        self._baseline = generators.fingerprint()
        self._new_step()
        session.at_step_end.append(self._new_step)

    def _new_step(self) -> None:
        self._chance = self._other_data = False
        self._grown_rows: int | None = None
        self.rows.next_step()
        self.settle()

    def settle(self, *_: Any) -> None:
        """Earlier random draws only fed inputs that the replay replaces."""
        self._baseline = self._generators.fingerprint()

    def fingerprint(self) -> tuple[int, bytes]:
        return self._generators.fingerprint(), random_state()[1]

    def fed(self, whole: bool, fingerprint_before: tuple[int, bytes]) -> None:
        self._whole_batches = whole and not self._session.plan.snapshot_steps
        self.collates_at_random = self.fingerprint() != fingerprint_before

    def after_scoring(self) -> None:
        if self._generators.fingerprint() != self._baseline and not self._session.count(ScoredByChance):
            self._session.emit(ScoredByChance(self._session.step))

    def before_backward(self) -> None:
        self.note_chance()
        self.rows.next_batch()

    def note_chance(self) -> None:
        if not self._chance and self._generators.fingerprint() != self._baseline:
            self._saw_chance()

    def _saw_chance(self) -> None:
        if not self._chance:
            self._chance = True
            self._session.emit(Chance(self._session.step))

    def _recorded(self, kind: Any, key: str, own: tuple[int, ...]) -> list[np.ndarray]:
        session = self._session
        index = session.count(kind, key, session.tower)
        found = session.source.parts(kind, session.step, key, index, session.tower, own, lambda e: e.blob.shape)
        return [session.store.get(event.blob) for event in found]

    def draw(self, key: str, kind: str, draw: torch.Tensor, possible: range | None) -> Match:
        own = to_array(draw)
        parts = self._recorded(Draw, key, own.shape)
        if possible and any(((part < possible.start) | (part >= possible.stop)).any() for part in parts):
            parts = []  # its bounds follow the batch, as a crop's offset does, and the script relies on them
        # Padding gets a fixed value, so that every replay fills it alike.
        joined = self.rows.join(parts, np.zeros_like(own)) if parts else None
        if joined is not None and (kind != "order" or len(parts) == 1):
            if len(parts) > 1:
                self._session.guess("draw", self._session.sites.here())
            overwrite(draw, joined)
            return "equal"
        if parts and parts[0].shape == own.shape:
            overwrite(draw, parts[0])
            if all(np.array_equal(part, parts[0]) for part in parts):
                return "equal"
        self._saw_chance()
        return "differs"

    def input(self, key: str, tensor: torch.Tensor, to_model: bool) -> tuple[torch.Tensor, Match, bool]:
        own = to_array(tensor)
        parts = self._recorded(Input, key, own.shape)
        if self._is_the_splits_own(own):
            return tensor, "equal", False
        if not parts or any(part.dtype != own.dtype for part in parts):
            return tensor, "differs" if to_model else "", False
        if not own.ndim:
            return self._count(tensor, [part.item() for part in parts]), "", False
        padded = _is_padded(parts, own)
        is_common = self._is_common(parts, own)
        if is_common and close(parts[0], own):
            return tensor, "equal", False
        match = self._match(parts, own, to_model, padded)
        if match == "equal" or not self._must_replace(match, to_model):
            return tensor, match, padded
        replacement = parts[0] if is_common else self._joined(parts, own)
        if replacement is None:
            return tensor, "differs", padded
        if len(parts) > 1:
            self._session.guess("input", self._session.sites.here())
        return from_array(replacement, tensor).requires_grad_(tensor.requires_grad), "substituted", padded

    def _is_the_splits_own(self, own: np.ndarray) -> bool:
        """Micro-batches and stretches of sequences are not joined: the script made this from the same samples."""
        session = self._session
        split = session.source.split
        if not (split.has_stages or split.cuts_sequences):
            return False
        self.note_chance()
        if self._whole_batches and not (self._chance or self.collates_at_random):
            return True
        rows = rows_of_input(own) if len(split.groups) == 1 else None
        return rows is not None and session.source.rows_given(session.step).issuperset(rows.tolist())

    def _is_common(self, parts: list[np.ndarray], own: np.ndarray) -> bool:
        """Whether all shards have one tensor that does not follow the batch, such as class weights."""
        alike = all(np.array_equal(part, parts[0]) for part in parts)
        return alike and parts[0].shape == own.shape and len(own) != self._grown_rows

    def _must_replace(self, match: Match, to_model: bool) -> bool:
        self.note_chance()
        if match == "differs" and to_model and (not self._whole_batches or self.collates_at_random):
            self._other_data = True
        handed_over = match == "misaligned" and self._session.changes.hand_over
        return self._other_data or self._chance or handed_over

    def _joined(self, parts: list[np.ndarray], own: np.ndarray) -> np.ndarray | None:
        joined = self.rows.join(parts, own)
        if joined is None and len({part.shape[1:] for part in parts}) == 1:
            self._grown_rows = len(own)
            return np.concatenate(parts)
        return joined

    def _match(self, parts: list[np.ndarray], own: np.ndarray, to_model: bool, padded: bool) -> Match:
        rows = self.rows
        # Once a tensor has been replaced, the order of those that were not says nothing.
        match = "differs" if self._other_data else rows.learn(parts, own, to_model)
        if match == "misaligned":
            return match
        alignments = [rows.right_aligned, not rows.right_aligned] if padded else [rows.right_aligned]
        for right_aligned in alignments:
            if (joined := join(parts, own, right_aligned)) is not None and close(joined, own):
                rows.right_aligned = right_aligned
                return "equal"
        if match == "differs" and (joined := rows.join(parts, own)) is not None and close(joined, own):
            return "reordered"
        return match

    def _count(self, tensor: torch.Tensor, values: list[float]) -> torch.Tensor:
        """A count of tokens that the script took from its own data, before we replaced that data."""
        own = to_array(tensor).item() * (len(values) if self._grown_rows else 1)
        if not self._other_data or min(own, *values) <= 1 or any(value * len(values) % 1 for value in values):
            return tensor
        # Equal values were reduced, to a total or to a mean, or else are equal by chance.
        options = [sum(values), values[0]] if len(set(values)) == 1 else [sum(values)]
        totals = self._session.source.reduced_totals(self._session.step)
        best = min(options, key=lambda option: (option not in totals, abs(np.log(option / own))))
        self._session.guess("input", self._session.sites.here())
        return from_array(np.array(best), tensor)

    def normalise_by_shard(self, key: str, original: Any, values: torch.Tensor, *args: Any) -> torch.Tensor:
        """BatchNorm as the ranks ran it: each shard by itself, and only the first keeps its running figures."""
        session = self._session
        index = session.count(Normalise, key)
        shards = session.source.parts(Normalise, session.step, key, index, 0, (len(values),), lambda e: (e.rows,))
        if sum(shard.rows for shard in shards) != len(values):
            return original(values, *args)
        weight, bias, *running = args[:4]
        copies = [[None if entry is None else entry.clone() for entry in running] for _ in shards[1:]]
        pieces = values.split([shard.rows for shard in shards])
        return torch.cat(
            [original(piece, weight, bias, *kept, *args[4:]) for piece, kept in zip(pieces, [running, *copies])]
        )


def _is_padded(parts: list[np.ndarray], own: np.ndarray) -> bool:
    axis = batch_axis([part.shape for part in parts], own.shape)
    if axis is None:
        return False
    return any(np.delete(part.shape, axis).tolist() != np.delete(own.shape, axis).tolist() for part in parts)
