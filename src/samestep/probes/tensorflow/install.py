"""Wires the observers to whatever the plan alters."""

import tensorflow as tf

from samestep.engines.lifecycle import attach_engines
from samestep.probes import patch
from samestep.probes.patch import Patch
from samestep.probes.session import Session
from samestep.probes.versions import too_old

IMPORTED_LATER = ()  # which Keras a script will import is not known


def install(session: Session) -> None:
    def refuse_to_train(reason: str) -> None:
        """Not before: a PyTorch script may import TensorFlow only for TensorBoard."""
        places = ("GradientTape.gradient", "compat.v1.Session.run")
        patch.apply(Patch("tensorflow", name, lambda *_, **__: session.refuse(reason)) for name in places)

    def do_without(missing: Patch) -> None:
        if missing.serves:
            session.do_without(missing)
        else:
            refuse_to_train(f"{missing.absence}, without which no step can be recorded")

    if reason := too_old(tf):
        refuse_to_train(reason)
        return
    try:
        patch.apply(_patches(session), do_without)
    except (ImportError, AttributeError) as error:
        refuse_to_train(f"samestep cannot observe TensorFlow {tf.__version__}: {error}")


def _patches(session: Session) -> list[Patch]:
    # Imported here, since they fail to load with a version of TensorFlow that lacks a name in compat.py.
    from samestep.probes.tensorflow import compat
    from samestep.probes.tensorflow.alter.batch_size import Widener
    from samestep.probes.tensorflow.alter.devices import Devices
    from samestep.probes.tensorflow.alter.functions import Functions
    from samestep.probes.tensorflow.alter.replay import Replay
    from samestep.probes.tensorflow.alter.update_order import updates_after_gradients
    from samestep.probes.tensorflow.observe.draws import Draws
    from samestep.probes.tensorflow.observe.graphs import Graphs
    from samestep.probes.tensorflow.observe.norms import Norms
    from samestep.probes.tensorflow.observe.ops import Ops
    from samestep.probes.tensorflow.observe.pipelines import Pipelines
    from samestep.probes.tensorflow.observe.replicas import BACKEND, Replicas
    from samestep.probes.tensorflow.observe.sessions import Sessions
    from samestep.probes.tensorflow.observe.state import States
    from samestep.probes.tensorflow.observe.trace import Tracer
    from samestep.probes.tensorflow.observe.updates import Updates
    from samestep.probes.tensorflow.observe.variables import Variables
    from samestep.probes.tensorflow.places import Places
    from samestep.probes.tensorflow.recorder import Recorder

    devices = Devices(session, on_strategy=lambda: recorder.host(1, BACKEND))
    recorder = Recorder(session, devices.machine)
    if session.plan.crash_control:
        return devices.patches()
    places = Places(session.sites)
    widener = Widener(session)
    tracer = Tracer(recorder)
    replay = Replay(recorder, widener) if session.replaying else None
    states = States(recorder, replay)
    variables = Variables(lambda: places.here().site, on_creation=states.created)
    ops = Ops(recorder, places, variables, tracer)
    graphs = Graphs(session, places, variables)
    draws = Draws(recorder, places, variables, replay)
    norms = Norms(recorder, places, variables, replay)
    replicas = Replicas(recorder, places, variables, states, ops, tracer, replay)
    sessions = Sessions(recorder, places, variables, graphs, draws, norms, tracer, replay)
    updates = Updates(recorder, places, variables, replicas, graphs)
    compat.listen(graphs)
    probes = devices, Functions(session), widener, places, variables, graphs, draws, norms, replicas, sessions
    patches_of_data = Pipelines(recorder).patches()
    patches = [entry for probe in probes for entry in probe.patches()]
    patches += updates_after_gradients(session)
    return patches + patches_of_data + attach_engines("tensorflow", updates, variables.weights_of)
