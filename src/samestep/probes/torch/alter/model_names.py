"""Gives the reference's trained model the name that it has on the ranks.

Models of one class are numbered as they are made, and a one-device run may make one that the workers never do.
"""

import torch
from torch import nn

from samestep.engines.lifecycle import LiveEngines
from samestep.probes.session import Session
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.state import States
from samestep.recording import names
from samestep.recording.events import Update


def match_names(session: Session, models: Models, states: States, engines: LiveEngines, module: nn.Module) -> None:
    if session.step != session.first_observed_step or not torch.is_grad_enabled() or not _is_trained(module, engines):
        return
    if session.source.split.has_stages:
        return  # the placement gives each stage one device's names
    model = models.entry(module).model
    trained = {names.model_of(name) for update in session.source.ranks[0].of(Update) for name in update.gradients}
    same_class = [other for other in trained if names.class_of(other) == names.class_of(model)]
    holds_it = trained.intersection(models.inside(module))
    if len(same_class) == 1 and model not in trained and not holds_it:
        states.forget(models.rename(model, same_class[0]))


def _is_trained(module: nn.Module, engines: LiveEngines) -> bool:
    held = {id(parameter) for engine in engines for parameter in engine.parameters()}
    return any(id(parameter) in held for parameter in module.parameters())
