"""Gives a replay the recorded weights at every step, so that rounding cannot build up."""

from samestep.analysis.layout import Layout
from samestep.probes.nudging import nudge
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.tensors import overwrite
from samestep.recording.events import Moment


def force_weights(session: Session, models: Models, model: str, moment: Moment) -> None:
    by_rank = session.source.snapshot(session.step).weights(model, moment)
    if not by_rank:
        return
    layout = Layout(by_rank)
    for name, tensor, kind in models.tensors(model):
        if name not in by_rank[0]:
            continue
        store = session.store
        array = layout.assemble(name, store.get) if session.is_reference else store.get(by_rank[0][name].blob)
        if array.shape != tuple(compat.local(tensor).shape):
            continue  # the analysis sees both shapes, and will not call this the same
        if kind == "parameter":
            nudge(array, name, session.changes.nudge)
        overwrite(tensor, array)
