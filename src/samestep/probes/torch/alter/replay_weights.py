"""Gives a replay the recorded weights at every step, so that rounding cannot build up."""

import numpy as np

from samestep.probes.nudging import nudge
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.tensors import overwrite


def force_weights(session: Session, models: Models, model: str, moment: str) -> None:
    recorded = session.source.values(session.step, moment, model)
    if not recorded:
        return
    for name, tensor, kind in models.tensors(model):
        value = recorded[0].get(name)
        if value is None:
            continue
        array = session.store.get(value.blob)
        if value.sharded and session.is_reference:
            array = np.concatenate([array, *(session.store.get(other[name].blob) for other in recorded[1:])])
        if array.shape != tuple(compat.local(tensor).shape):
            continue  # the analysis sees both shapes, and will not call this the same
        if kind == "parameter":
            nudge(array, name, session.changes.nudge)
        overwrite(tensor, array)
