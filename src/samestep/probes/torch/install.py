"""Wires the observers to whatever the plan alters."""

from functools import partial

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samestep.probes import patch
from samestep.probes.chance import Generators
from samestep.probes.pacing import Pacer
from samestep.probes.session import Session
from samestep.probes.torch.alter.batch_size import Widener
from samestep.probes.torch.alter.data_parallel import DataParallel
from samestep.probes.torch.alter.devices import Devices, generator_class
from samestep.probes.torch.alter.distributed import Distributed
from samestep.probes.torch.alter.float32 import in_float32
from samestep.probes.torch.alter.gathering import differentiable_gather
from samestep.probes.torch.alter.libraries import libraries
from samestep.probes.torch.alter.lightning_epochs import lightning_epochs
from samestep.probes.torch.alter.model_names import match_names
from samestep.probes.torch.alter.precision import precision, show_recurrent_dropout
from samestep.probes.torch.alter.replay_batches import RecordedBatches
from samestep.probes.torch.alter.replay_inputs import Replay
from samestep.probes.torch.alter.replay_weights import force_weights
from samestep.probes.torch.alter.taming import Tamer
from samestep.probes.torch.alter.virtual_gpus import virtual_gpus
from samestep.probes.torch.observe.calls import Calls
from samestep.probes.torch.observe.collectives import Collectives
from samestep.probes.torch.observe.cuts import Cuts
from samestep.probes.torch.observe.draws import Draws
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.lineage import Lineage
from samestep.probes.torch.observe.loaders import Loaders
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.ops import Ops
from samestep.probes.torch.observe.path import Path
from samestep.probes.torch.observe.state import States
from samestep.probes.torch.observe.steps import Steps
from samestep.probes.torch.observe.trace import Tracer
from samestep.recording.events import Tally


def install(session: Session) -> None:
    def machine() -> dict[str, str]:
        device = "cpu" if devices.virtual else f"{devices.num_real} x cuda {torch.version.cuda or torch.version.hip}"
        return {"framework": f"torch {torch.__version__}", "device": device}

    session.describe_machine = machine
    devices = Devices(session)
    if session.plan.device == "cuda" and devices.virtual:
        session.refuse("--device cuda was given, but torch finds no GPU")
    _adapt(session, devices)
    if session.plan.crash_control:
        _count_steps(session)
    else:
        _observe(session, devices)


def _adapt(session: Session, devices: Devices) -> None:
    """Lets the script run on this machine."""
    plan = session.plan
    patch.apply(Distributed(session, devices).patches())
    patch.apply(libraries(session))
    if plan.crash_control == "plain":
        return
    patch.apply(devices.patches())
    torch.Generator = generator_class(devices)
    if devices.virtual:
        patch.apply(virtual_gpus(session, devices))
    patch.apply(DataParallel(session, devices).patches())
    patch.apply(precision(session, on_gpu=not devices.virtual))
    if plan.precision == "float32" and not plan.crash_control:
        patch.apply(in_float32(session))
    if plan.changes.gather_gradients:
        patch.apply(differentiable_gather())


def _count_steps(session: Session) -> None:
    """Ends an unobserved run once it is past the step that crashed. Of nested optimizers, the outermost counts."""
    stepping: list[object] = []

    def after(*_: object) -> None:
        stepping.pop()
        if not stepping:
            session.emit(Tally(session.step, 0, 0))
            if session.step >= (session.plan.last_step or 0):
                session.stop()
            session.next_step()

    register_optimizer_step_pre_hook(lambda optimizer, *_: stepping.append(optimizer))
    register_optimizer_step_post_hook(after)


def _observe(session: Session, devices: Devices) -> None:
    plan = session.plan
    generators, pacer, models = Generators(), Pacer(session), Models(session)
    lineage, cuts, path, tracer = Lineage(session), Cuts(session), Path(session), Tracer(session)
    states, gradients = States(session, models), Gradients(session, models)
    steps = Steps(session, models, states, gradients, pacer)
    replay = Replay(session, generators) if session.replaying else None
    tamer = Tamer(session, generators, replay.draw if replay else None) if plan.fixed_randomness else None
    loaders = Loaders(session, pacer, generators, RecordedBatches(session, replay).feed if replay else None)
    calls = Calls(session, models, states, lineage, cuts, path, pacer, replay.input if replay else None)
    draws = Draws(session, lambda: steps.has_optimizer, tamer.draw if tamer else replay.draw if replay else None)

    states.after_snapshot.append(gradients.follow)
    gradients.producer = tracer.producer
    gradients.before_backward += [states.before_backward, cuts.before_backward, partial(path.add, "backward")]
    loaders.with_batch.append(cuts.fetched)
    if not devices.virtual:
        calls.on_entering.append(partial(show_recurrent_dropout, session))
    if tamer:
        loaders.after_fetch.append(tamer.reseed)
    if replay:
        states.after_snapshot.append(partial(force_weights, session, models))
        loaders.after_fetch.append(replay.settle)
        steps.after_creation.append(replay.settle)
        gradients.before_backward.append(replay.before_backward)
    if replay and plan.changes.shard_statistics:
        calls.normalise = replay.normalise_by_shard
    if session.is_reference:
        calls.on_entering.append(partial(match_names, session, models, states, steps.optimises))
        widener = Widener(session, models)
        patch.apply(widener.patches())
        loaders.after_fetch.append(widener.at_fetch)
        steps.after_creation.append(widener.at_optimizer)

    for probe in (generators, models, gradients, steps, loaders, calls, draws):
        patch.apply(probe.patches())
    patch.apply(lightning_epochs(pacer))
    calls.__enter__()
    Ops(
        session, states, gradients, draws, Collectives(session, models, gradients, path), lineage, cuts, tracer
    ).__enter__()
