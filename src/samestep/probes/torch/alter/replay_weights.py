"""Gives a replay the recorded weights at every step, so that rounding cannot build up."""

from samestep.analysis.layout import Layout
from samestep.probes.nudging import nudge
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.tensors import overwrite
from samestep.recording.events import State


def force_weights(session: Session, models: Models, state: State) -> None:
    """`state` is what the replay has just recorded of its own."""
    by_rank = session.source.snapshot(session.step).weights(state.model, state.moment)
    if not by_rank:
        return
    layout = Layout(by_rank)
    for name, tensor, kind in models.tensors(state.model):
        recorded = by_rank[0].get(name)
        seed = session.changes.nudge if kind == "parameter" else 0
        if recorded is None or (recorded.blob == state.values[name].blob and not seed):
            continue
        store = session.store
        array = layout.assemble(name, store.get) if session.is_reference else store.get(recorded.blob)
        if array.shape != tuple(compat.local(tensor).shape):
            continue  # the analysis sees both shapes, and will not call this the same
        nudge(array, name, seed)
        overwrite(tensor, array)
