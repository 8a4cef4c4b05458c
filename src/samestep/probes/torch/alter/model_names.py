"""Gives the reference's trained model the name that it has on the ranks.

Models of one class are numbered as they are made, and a one-device run may make one that the workers never do.
"""

from collections.abc import Callable

import torch
from torch import nn

from samestep.probes.session import Session
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.state import States
from samestep.recording.events import Update


def match_names(
    session: Session, models: Models, states: States, optimises: Callable[[nn.Module], bool], module: nn.Module
) -> None:
    if session.step != session.plan.from_step or not torch.is_grad_enabled() or not optimises(module):
        return
    own = models.entry(module).model
    trained = {name.partition(":")[0] for update in session.source.ranks[0].of(Update) for name in update.gradients}
    same_class = [name for name in trained if name.partition("#")[0] == own.partition("#")[0]]
    if len(same_class) == 1 and own not in trained:
        states.forget(models.rename(own, same_class[0]))
