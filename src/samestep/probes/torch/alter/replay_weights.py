"""Gives a replay the recorded weights at every step, so that rounding cannot build up."""

from samestep.analysis.layout import Layout
from samestep.engines.lifecycle import LiveEngines
from samestep.probes.nudging import nudge
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.tensors import overwrite
from samestep.recording import names
from samestep.recording.events import State


def force_weights(session: Session, models: Models, engines: LiveEngines, state: State) -> None:
    """`state` is what the replay has just recorded of its own."""
    snapshot = session.source.snapshot(session.step)
    layouts = {model: Layout(snapshot.weights(model, state.moment)) for model in set(map(names.model_of, state.values))}
    for name, tensor, kind in models.tensors(state.model):
        layout = layouts[names.model_of(name)]
        recorded = layout.any_value(name)
        seed = session.changes.nudge if kind == "parameter" else 0
        if recorded is None or (recorded.blob == state.values[name].blob and not seed):
            continue
        store = session.store
        array = layout.assemble(name, store.get) if session.is_reference else store.get(recorded.blob)
        if array.shape != tuple(compat.local(tensor).shape):
            continue  # the analysis sees both shapes, and will not call this the same
        nudge(array, name, seed)
        overwrite(tensor, array)
    with compat.unobserved():
        for engine in engines:
            engine.weights_replaced()
