"""Tells the scores among the numbers that a script reports from the times, and from all else."""

import time
from typing import Any

import torch

from samestep.analysis.scores import is_evaluation
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.alter.replay_inputs import Replay
from samestep.probes.torch.tensors import map_tensors
from samestep.recording.events import Scored, State

PAUSE_SECONDS = 1.1  # a time that is given in whole seconds changes too
MAX_PAUSES = 3
SPOILER = 3


class ScoreControls:
    def __init__(self, session: Session, replay: Replay | None) -> None:
        self._session = session
        self._replay = replay
        self._num_pauses = 0
        self._paused_to_train = False

    def output(self, call: Scored, output: Any) -> Any:
        session = self._session
        if self._replay:
            self._replay.after_scoring()
        if not (session.changes.spoil_scores or session.changes.dawdle):
            return output
        trained = {state.model for state in session.source.ranks[0].of(State) if state.moment == "train"}
        if not is_evaluation(call, session.source.training_passes, trained):
            return output
        if session.changes.spoil_scores:
            with compat.unobserved():
                return map_tensors(lambda _, tensor: _spoiled(tensor), output)
        if self._num_pauses < MAX_PAUSES and not session.count(ScoreControls):
            self._num_pauses += 1
            self._paused_to_train = False
            time.sleep(PAUSE_SECONDS)
        return output

    def before_backward(self) -> None:
        """The time that training took is often reported beside a score."""
        if self._session.changes.dawdle and not self._paused_to_train and self._num_pauses < MAX_PAUSES:
            self._paused_to_train = True
            time.sleep(PAUSE_SECONDS)


def _spoiled(tensor: torch.Tensor) -> torch.Tensor:
    """Another class wins, a loss changes by much, and a probability is still one."""
    if tensor.layout != torch.strided or tensor.is_nested or compat.local(tensor) is not tensor:
        return tensor
    if not tensor.is_floating_point():
        return tensor.roll(1, 0) if tensor.dim() else tensor  # each sample gets another's prediction
    axes = list(range(1, tensor.dim())) or list(range(tensor.dim()))
    rolled = tensor.roll([1] * len(axes), axes) if axes else tensor
    if ((tensor >= 0) & (tensor <= 1)).all():
        return rolled / SPOILER
    # An untrained model's outputs are all near zero, and moving those about would hardly change its loss.
    stripes = (torch.arange(tensor.numel(), device=tensor.device) % SPOILER == 0).view(tensor.shape)
    return rolled * SPOILER + stripes * SPOILER
