"""Wires the observers to whatever the plan alters. Nothing here reads its Changes, which may arrive later."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from samestep.engines.lifecycle import LiveEngines, attach_engines
from samestep.probes.chance import Generators
from samestep.probes.pacing import Pacer, Pass
from samestep.probes.reports import Reports
from samestep.probes.session import Session
from samestep.probes.torch import c10d, compat
from samestep.probes.torch.alter.batch_size import Widener
from samestep.probes.torch.alter.data_parallel import DataParallel
from samestep.probes.torch.alter.deepspeed import deepspeed
from samestep.probes.torch.alter.devices import Devices, ExistingDevices, generator_class
from samestep.probes.torch.alter.distributed import Distributed
from samestep.probes.torch.alter.dtensor_attention import dtensor_attention
from samestep.probes.torch.alter.dtensor_dropout import without_dropout
from samestep.probes.torch.alter.first_seed import FirstSeed
from samestep.probes.torch.alter.fixed_randomness import FixedRandomness
from samestep.probes.torch.alter.flash_attention import flash_attention
from samestep.probes.torch.alter.float32 import in_float32
from samestep.probes.torch.alter.fsdp1 import fsdp1
from samestep.probes.torch.alter.gathering import differentiable_gather
from samestep.probes.torch.alter.libraries import libraries
from samestep.probes.torch.alter.lightning_epochs import lightning_epochs
from samestep.probes.torch.alter.model_names import match_names
from samestep.probes.torch.alter.precision import precision, show_recurrent_dropout
from samestep.probes.torch.alter.real_gpus import real_gpus
from samestep.probes.torch.alter.replay_batches import RecordedBatches
from samestep.probes.torch.alter.replay_inputs import Replay
from samestep.probes.torch.alter.replay_update import HandOver
from samestep.probes.torch.alter.replay_weights import force_weights
from samestep.probes.torch.alter.restore import Restore
from samestep.probes.torch.alter.score_controls import ScoreControls
from samestep.probes.torch.alter.virtual_gpus import virtual_gpus
from samestep.probes.torch.generator_state import GeneratorStates
from samestep.probes.torch.observe.backward import BackwardPasses
from samestep.probes.torch.observe.calls import Calls
from samestep.probes.torch.observe.collectives import Collectives
from samestep.probes.torch.observe.cuts import Cuts
from samestep.probes.torch.observe.draws import Draws, Feed
from samestep.probes.torch.observe.evaluations import Evaluations, as_number
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.hand_updates import HandUpdates
from samestep.probes.torch.observe.landmarks import landmarks
from samestep.probes.torch.observe.lineage import Lineage
from samestep.probes.torch.observe.loaders import Loaders
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.ops import Ops
from samestep.probes.torch.observe.origins import Origins
from samestep.probes.torch.observe.path import Path
from samestep.probes.torch.observe.races import Races
from samestep.probes.torch.observe.restart import Restart
from samestep.probes.torch.observe.saves import Saves
from samestep.probes.torch.observe.spoilt import Spoilt
from samestep.probes.torch.observe.state import States
from samestep.probes.torch.observe.steps import StepCounter, Steps
from samestep.probes.torch.observe.trace import Tracer
from samestep.probes.torch.observe.transfers import Transfers
from samestep.probes.torch.observe.usage import Usages
from samestep.recording.events import State

IMPORTED_LATER = (compat.COMPILER,)  # by torch, once a script trains. A run that waits for its turn does it meanwhile


def install(session: Session) -> None:
    def machine() -> dict[str, str]:
        return {"framework": f"torch {torch.__version__}", "device": devices.description}

    session.describe_machine = machine
    devices = Devices(session)
    if session.plan.device == "cuda" and devices.virtual:
        session.refuse("--device cuda was given, but torch finds no GPU")
    _adapt(session, devices)
    if session.plan.crash_control:
        session.apply(attach_engines("torch", StepCounter(session), naming=lambda engine: {}))
    elif session.plan.restart:
        models = Models(session)
        restart = Restart(session, models)
        session.apply([*models.patches(), *restart.patches(), *attach_engines("torch", restart, models.weights_of)])
    else:
        _observe(session, devices)


def _adapt(session: Session, devices: Devices) -> None:
    """Lets the script run on this machine."""
    plan = session.plan
    session.apply([*compat.for_what_is_missing(), *c10d.for_what_is_missing()])
    session.apply(Distributed(session, devices).patches())
    session.apply(libraries(session))
    if plan.crash_control == "plain":
        return
    session.apply(devices.patches())
    torch.Generator = generator_class(devices)
    if devices.virtual:
        session.apply([*virtual_gpus(session, devices), *flash_attention(session), *dtensor_attention(session)])
    else:
        session.apply(real_gpus())
        ExistingDevices(session, devices).__enter__()
    session.apply(deepspeed(session, devices))
    session.apply(fsdp1(session, devices))
    session.apply(DataParallel(session, devices).patches())
    session.apply(precision(session, on_gpu=not devices.virtual))
    if plan.precision == "float32" and not plan.crash_control:
        session.apply(in_float32(session))
    if session.replaying:
        session.apply(differentiable_gather(session))


def _observe(session: Session, devices: Devices) -> None:
    session.apply(compat.for_tensor_subclasses())
    generators = Generators()
    replay = Replay(session, generators) if session.replaying else None
    feed_draw: Feed | None = replay.draw if replay else None
    fixed = None
    if session.plan.fixed_randomness:
        fixed = FixedRandomness(session, generators, feed_draw)
        feed_draw = fixed.draw

    engines = LiveEngines()
    pacer = Pacer(session)
    models = Models(session)
    lineage = Lineage(session)
    cuts = Cuts(session)
    path = Path(session)
    tracer = Tracer(session)
    gradients = Gradients(session, models)
    draws = Draws(session, engines, pacer, feed_draw)
    races = Races(session, lambda: devices.in_use)
    collectives = Collectives(session, models, gradients, path, races)
    generator_states = GeneratorStates(session, replay.settle if replay else None)

    transfers = Transfers(session)
    usages = Usages(session, models)

    after_recording: list[Callable[[State], None]] = [gradients.follow, usages.model_entered]
    after_recording.append(lambda state: transfers.forget(_weights(models, state)))
    gradients.on_gathering = usages.follow_weight
    if replay:
        after_recording.append(partial(force_weights, session, models, engines))
        after_recording.append(lambda state: tracer.forget(_weights(models, state)))
    origins = Origins(session)
    states = States(session, models, origins, after_recording)

    reports = Reports(session, as_number)
    evaluations = Evaluations(session, pacer, cuts, reports)
    score_controls = ScoreControls(session, replay)

    before_backward: list[Callable[[], None]] = [
        session.end_tail,
        evaluations.before_backward,
        score_controls.before_backward,
        states.before_backward,
        cuts.before_backward,
        partial(path.add, "backward"),
    ]
    after_creation: list[Callable[[], None]] = []
    after_fetch: list[Callable[[Pass], None]] = [generator_states.step_has_its_data]
    on_entering: list[Callable[[torch.nn.Module], None]] = [generator_states.step_has_its_data]
    on_entering.append(FirstSeed(session).state)
    if not devices.virtual:
        on_entering += [devices.note_model, partial(show_recurrent_dropout, session)]
    if fixed:
        after_fetch.append(fixed.reseed)
    if replay:
        after_fetch.append(replay.settle)
        after_creation.append(replay.settle)
        before_backward.append(replay.before_backward)
    if session.is_reference:
        widener = Widener(session, models)
        session.apply(widener.patches())
        after_fetch.append(widener.at_fetch)
        after_creation.append(widener.at_optimizer)
        on_entering.append(partial(match_names, session, models, states, engines))

    feed_batches = RecordedBatches(session, replay).feed if replay else None
    backward_passes = BackwardPasses(session, gradients, tracer, transfers, before_backward)
    hand_over = HandOver(session) if session.is_reference else None
    steps = Steps(session, engines, models, states, gradients, pacer, after_creation, hand_over)
    by_hand = HandUpdates(session, engines, models, steps)
    loaders = Loaders(session, pacer, generators, feed_batches, by_hand.finish, after_fetch, cuts.fetched)
    feed_input = replay.input if replay else None
    normalise_by_shard = replay.normalise_by_shard if replay else None
    calls = Calls(
        session,
        models=models,
        states=states,
        lineage=lineage,
        cuts=cuts,
        path=path,
        pacer=pacer,
        transfers=transfers,
        on_entering=on_entering,
        feed=feed_input,
        normalise_by_shard=normalise_by_shard,
        before_assigning=by_hand.before_writing,
        evaluations=evaluations,
        after_scoring=score_controls.output,
    )

    for probe in (generators, models, gradients, backward_passes, collectives, races, loaders, calls, draws, by_hand):
        session.apply(probe.patches())
    session.apply([*reports.patches(), *Saves(session, pacer, lineage, states, by_hand.finish).patches()])
    session.apply(attach_engines("torch", steps, models.weights_of))
    session.apply(landmarks(session, states))
    session.apply(lightning_epochs(pacer))
    _restore_any_snapshot(session, engines, loaders, tracer, steps)
    calls.__enter__()
    ops = Ops(
        session,
        states=states,
        gradients=gradients,
        draws=draws,
        collectives=collectives,
        lineage=lineage,
        cuts=cuts,
        tracer=tracer,
        races=races,
        origins=origins,
        hand_updates=by_hand,
        transfers=transfers,
        usages=usages,
        on_distributed_tensors=partial(without_dropout, session),
    )
    compat.enter_for_good(ops)


def _weights(models: Models, state: State) -> Iterator[torch.Tensor]:
    return (tensor for _, tensor, kind in models.tensors(state.model) if kind == "parameter")


def _restore_any_snapshot(
    session: Session, engines: LiveEngines, loaders: Loaders, tracer: Tracer, steps: Steps
) -> None:
    """Its patch comes last, so that the observers see only what it has restored."""
    if not session.plan.snapshot_steps:
        return
    spoilt = Spoilt(session)
    restore = Restore(session, engines, spoilt.add_data)
    loaders.swap = restore.batch
    tracer.on_op = spoilt.op_ended
    steps.before_update.append(lambda: spoilt.note_buffers(restore.current_tensors(), tracer.producer))
    session.apply(restore.patches())
