"""Wires the observers to whatever the plan alters."""

import tensorflow as tf

from samestep.probes import patch
from samestep.probes.patch import Patch
from samestep.probes.session import Session


def install(session: Session) -> None:
    def refuse_to_train(reason: str) -> None:
        """Not before: a PyTorch script may import TensorFlow only for TensorBoard."""
        reason = f"{reason}. TensorFlow {tf.__version__} is installed, and 2.22 with Keras 3.16 is tested"
        places = ("GradientTape.gradient", "compat.v1.Session.run")
        patch.apply(Patch("tensorflow", name, lambda *_, **__: session.refuse(reason)) for name in places)

    try:
        patch.apply(_patches(session), refuse_to_train)
    except (ImportError, AttributeError) as error:
        refuse_to_train(f"samestep does not support this version of TensorFlow: {error}")


def _patches(session: Session) -> list[Patch]:
    from samestep.probes.tensorflow import compat
    from samestep.probes.tensorflow.alter.batch_size import Widener
    from samestep.probes.tensorflow.alter.devices import Devices
    from samestep.probes.tensorflow.alter.functions import Functions
    from samestep.probes.tensorflow.alter.replay import Replay
    from samestep.probes.tensorflow.ledger import Ledger
    from samestep.probes.tensorflow.observe.draws import Draws
    from samestep.probes.tensorflow.observe.graphs import Graphs
    from samestep.probes.tensorflow.observe.norms import Norms
    from samestep.probes.tensorflow.observe.ops import Ops
    from samestep.probes.tensorflow.observe.replicas import Replicas
    from samestep.probes.tensorflow.observe.sessions import Sessions
    from samestep.probes.tensorflow.observe.trace import Tracer
    from samestep.probes.tensorflow.observe.variables import Variables
    from samestep.probes.tensorflow.places import Places

    ledger = Ledger(session, lambda: devices.machine())
    devices, places, widener, tracer = Devices(ledger), Places(session.sites), Widener(session), Tracer(ledger)
    if session.plan.crash_control:
        return devices.patches()
    variables = Variables(lambda: places.here().site)
    replay = Replay(ledger, widener) if session.replaying else None
    ops, graphs = Ops(ledger, places, variables, tracer), Graphs(places, variables, session.changes.gradient_factor)
    draws, norms = Draws(ledger, places, variables, ops, replay), Norms(ledger, places, replay)
    replicas = Replicas(ledger, places, variables, ops, tracer, replay)
    sessions = Sessions(ledger, places, variables, graphs, draws, norms, tracer, replay)
    compat.listen(graphs)
    probes = devices, Functions(session), widener, places, variables, graphs, draws, norms, replicas, sessions
    return [entry for probe in probes for entry in probe.patches()]
