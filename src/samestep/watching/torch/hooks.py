"""The few hooks that a watched step runs through. None changes a value, and none may raise."""

import atexit
import math
import os
import sys
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from samestep.engines.lifecycle import attach_engines
from samestep.engines.protocol import Engine, Listener
from samestep.probes import patch
from samestep.probes.patch import Original, Patch
from samestep.probes.sites import Sites
from samestep.probes.torch import c10d, compat, placing
from samestep.probes.torch.scaled_loss import ScaledLoss
from samestep.probes.torch.tensors import tensors_in
from samestep.watching.cadence import Cadence
from samestep.watching.guard import Guard
from samestep.watching.measure import Measure, Table
from samestep.watching.messages import SHARDS, Splitting
from samestep.watching.settings import Settings
from samestep.watching.torch import splitting, unseen
from samestep.watching.torch.current_step import CurrentStep
from samestep.watching.torch.link import Link
from samestep.watching.torch.names import Names
from samestep.watching.torch.nan_origin import find_nan_origin
from samestep.watching.torch.optimizers import Optimizers, Standing
from samestep.watching.torch.scan import LEFT_OUT, scan
from samestep.watching.torch.snapshots import Snapshots, Update
from samestep.watching.torch.traffic import Traffic

STATE_EVERY = 8  # the optimizer's state is twice the weights, and any fault in it reaches them anyway
FIRST_STEPS = 2  # their state is always read: a state that was loaded on one rank only shows there
MAX_RECENT = 256  # checked steps whose details rank 0 can still ask for
MAX_LOSSES = 1024  # in one step, which bounds the memory of a job that never steps


class Hooks(Listener):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._sites = Sites(os.getcwd())
        self._names = Names()
        self._optimizers = Optimizers(self._names.weights_of)
        self._cadence = Cadence(settings.every)
        self._guarded = Guard(self._cadence, unseen.Unseen, self._give_up, unseen.is_capturing)
        self._current = CurrentStep(self._guarded.untimed) if settings.snapshot_gb else None
        self._snapshots = Snapshots(settings, self._sites, self._current) if self._current else None
        self._measure = Measure(1, checked=True)
        self._traffic = Traffic(self._sites, lambda: self._measure, self._guarded, self._found_nan)
        self._scaled_loss = ScaledLoss()
        self._link: Link | None = None
        self._num_backwards = 0
        self._num_checks = 0
        self._split: Splitting = ""
        self._calls_before_backward: int | None = None  # the number of collectives, if a pass has begun in this step
        self._began = time.perf_counter()
        self._recent: deque[Measure] = deque(maxlen=MAX_RECENT)

    def install(self) -> None:
        patch.apply(
            [
                *compat.for_what_is_missing(),
                *c10d.for_what_is_missing(),
                Patch("torch.autograd", "backward", self._backward),
                Patch("torch.nn.parallel", "DistributedDataParallel.forward", self._forward),
                *(Patch(*where, self._scale) for where in compat.LOSS_SCALINGS),
                Patch(compat.SCALER, "GradScaler.step", self._scaled_step),
                Patch("torch.distributed", "init_process_group", self._join),
                Patch("torch.distributed", "destroy_process_group", self._leave),
                Patch("multiprocessing.process", "BaseProcess.run", self._child),
                *unseen.patches(),
                *(self._current.patches() if self._current else ()),
            ]
        )
        self._traffic.install()
        patch.apply(attach_engines("torch", self, self._names.weights_of))
        unseen.hide_from_compiler()
        atexit.register(self._finish)
        if dist.is_initialized():
            self._guarded(self._connect)

    def _give_up(self) -> None:
        if self._link:
            self._link.broken = True

    def _connect(self) -> None:
        if self._link is None or self._link.closed:
            self._link = Link(self._settings, self._traffic, self._recent)
            self._cadence.world_size = self._link.world_size

    def _join(self, original: Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._finish()
        self._traffic.reset()
        self._guarded(self._connect)

    def _leave(self, original: Original, group: Any = None) -> None:
        if group is None or group is dist.group.WORLD:
            self._finish()
        original(group)

    def _child(self, original: Original, *args: Any) -> None:
        try:
            original(*args)
        finally:
            self._finish()  # a forked rank skips atexit

    def _finish(self) -> None:
        if self._link:
            self._link.close()

    def _forward(self, original: Original, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not compat.is_compiling() and torch.is_grad_enabled():
            if self._measure.checked and not self._measure.inputs:
                self._guarded(self._scan_inputs, (args, kwargs))
            if self._current:
                self._guarded.untimed(self._current.enter_wrapper, model, args, kwargs)
        return original(model, *args, **kwargs)

    def _scan_inputs(self, arguments: Any) -> None:
        if tensors := tensors_in(arguments):
            self._measure.inputs = scan(tensors, with_figures=False)

    def _backward(self, original: Original, tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._traffic.in_backward:
            return original(tensors, *args, **kwargs)
        hook = self._guarded(self._before_backward, tensors)
        self._traffic.in_backward = True
        self._sites.waiting_frame = sys._getframe()
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self._traffic.in_backward = False
            self._sites.waiting_frame = None
            if hook:
                hook.remove()
            self._guarded(self._after_backward)

    def _before_backward(self, tensors: Any) -> Any:
        self._num_backwards += 1
        self._calls_before_backward = self._traffic.num_calls
        measure = self._measure
        loss = tensors if isinstance(tensors, torch.Tensor) else next(iter(tensors_in(tensors)), None)
        if loss is None or loss.grad_fn is None:
            return None
        if self._current:
            self._current.backward_begins(loss)
        if loss.numel() == 1:
            self._look_at_loss(loss)
        if not measure.checked:
            return None
        measure.facts = replace(measure.facts, backward_site=self._sites.here())
        # Queued as the pass begins, this runs when it ends but before DDP writes the averages back.
        return loss.register_hook(lambda _: compat.at_end_of_backward(lambda: self._guarded(self._scan_own_gradients)))

    def _after_backward(self) -> None:
        self._traffic.settle()
        if self._current:
            self._current.backward_ends()

    def _look_at_loss(self, loss: torch.Tensor) -> None:
        measure, value = self._measure, self._scaled_loss.value_of(loss)
        # Looking at a GPU's loss is free only if the script has just waited for it.
        free = loss.is_cpu or (loss.is_cuda and torch.cuda.current_stream(loss.device).query())
        if free and not measure.nan_origin and not math.isfinite(compat.local(value).item()):
            measure.checked = True
            measure.nan_origin = find_nan_origin(loss, self._name_of)
        if len(measure.losses) < MAX_LOSSES and (measure.checked or not loss.is_cpu):
            measure.losses.append(scan([value.detach().float()]))

    def _name_of(self, parameter: torch.Tensor) -> str:
        named = (entry for engine in self._optimizers for entry in engine.weights().items())
        return next((name for name, weight in named if weight is parameter), "")

    def _scan_own_gradients(self) -> None:
        if self._measure.sent_nan:
            return
        # Optimizers may share a weight. FSDP1 and DeepSpeed have reduced theirs already.
        engines = [engine for engine in self._optimizers if not engine.clips_itself]
        weights = {id(weight): (name, weight) for engine in engines for name, weight in engine.weights().items()}
        named = [(name, weight.grad) for name, weight in weights.values() if weight.grad is not None]
        if named:
            self._measure.tables["local"] = _table(named, with_figures=True)

    def _found_nan(self) -> None:
        """A NaN is about to be sent. The gradients are kept as they are now, which shows where it began."""
        self._measure.checked = True
        self._scan_own_gradients()
        self._measure.sent_nan = True

    def _scale(self, original: Original, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self._note_scale(scaler)
        self._guarded.untimed(self._scaled_loss.note, scaler, outputs, scaled)
        return scaled

    def _scaled_step(self, original: Original, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """A second optimizer's update is a step of its own, with gradients from the same scaled loss."""
        self._note_scale(scaler)
        return original(scaler, *args, **kwargs)

    def _note_scale(self, scaler: Any) -> None:
        if scaler.is_enabled() and not self._measure.loss_scale and compat.loss_scale_tensor(scaler) is not None:
            self._measure.loss_scale = self._guarded(lambda: scan([compat.loss_scale_tensor(scaler)]))

    def created(self, engine: Engine) -> None:
        self._guarded(self._optimizers.created, engine)

    def gradients_ready(self, engine: Engine) -> None:
        if self._guarded.untimed(self._before_update, engine) and self._measure.checked:
            self._guarded(self._record, engine)

    def _before_update(self, engine: Engine) -> bool:
        """Says whether it is an update of the job's."""
        self._connect()
        link, measure = self._link, self._measure
        if link is None:
            return False
        standing = self._optimizers.known(engine) or self._meet(engine, link)
        if scale := engine.own_loss_scale():
            measure.loss_scale = scan([torch.tensor(scale, dtype=torch.float32, device="cpu")])
        if standing.is_the_jobs and self._snapshots and not self._split:
            link.step = measure.step
            loss_scaled = measure.loss_scale is not None
            num_trained = self._optimizers.num_trained
            update = Update(measure.step, engine, standing.place, standing.first_step, num_trained, loss_scaled)
            measure.checked |= self._snapshots.before_update(update, link, measure.sent_nan)
        return standing.is_the_jobs

    def _meet(self, engine: Engine, link: Link) -> Standing:
        before = self._calls_before_backward
        is_reduced = link.world_size == 1 or (before is not None and self._traffic.num_calls > before)
        if not self._optimizers.num_trained:
            self._split = "by hand" if self._traffic.sends_activations else splitting.of_weights(engine.parameters())
        if self._split and self._snapshots:
            LEFT_OUT["snapshots for `samestep replay`, which are not taken of a model that is split in this way"] = None
        all_arrive = partial(link.all_arrive, is_likely=is_reduced)
        return self._optimizers.meet(engine, self._measure.step, is_reduced, all_arrive, bool(self._split))

    def update_ends(self, engine: Engine) -> None:
        self._guarded(self._after_update, engine)

    def _after_update(self, engine: Engine) -> None:
        standing = self._optimizers.known(engine)
        if standing is None or standing.is_the_jobs:
            if self._current:
                is_new = standing and standing.first_step == self._measure.step
                self._current.next_step(self._names.tensors(engine).buffer_places.values() if is_new else ())
            self._conclude()
        elif self._calls_before_backward == self._traffic.num_calls:  # the last pass was on the side too
            self._num_backwards -= 1
            del self._measure.losses[-1:]
            if self._current:
                self._current.forget_last_pass()
        self._calls_before_backward = None

    def update_skipped(self, engine: Engine) -> None:
        self.gradients_ready(engine)
        self.update_ends(engine)

    def _record(self, engine: Engine) -> None:
        measure = self._measure
        self._num_checks += 1
        tensors = self._names.tensors(engine)
        measure.tables["weights"] = _table([*tensors.trained.items(), *tensors.frozen.items()])
        measure.tables["buffers"] = _table(tensors.buffers().items())
        measure.tables["gradients"] = _table(_whole(engine.gradients().items()), with_figures=True)
        for pieces, shards in tensors.shards.items():
            measure.tables[SHARDS + pieces] = _table(shards.items())._replace(place=int(pieces, 16))
        if measure.step <= FIRST_STEPS or self._num_checks % STATE_EVERY == 0:
            slots = [(name, slot) for name, own in engine.state().items() for slot in own.values()]
            measure.tables["state"] = _table(_whole((name, slot) for name, slot in slots if _is_array(slot)))
        measure.facts = replace(measure.facts, settings=engine.settings_on_host(), site=self._sites.here())

    def _conclude(self) -> None:
        measure = self._measure
        now = time.perf_counter()
        self._connect()
        if self._link and (measure.losses or "weights" in measure.tables):
            measure.facts = replace(
                measure.facts,
                world_size=self._link.world_size,
                seconds=now - self._began,
                busy_seconds=min(now, self._traffic.first_wait) - self._began,
                num_backwards=self._num_backwards,
                num_collectives=self._traffic.num_calls,
                split=self._split,
            )
            self._link.send(measure)
        self._traffic.first_wait = math.inf
        checked = self._cadence.next_is_checked(measure.step, measure.checked, now - self._began)
        self._measure = Measure(measure.step + 1, checked)
        self._began = now


def _whole(named: Iterable[tuple[str, torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    """A whole weight's gradient may be a piece under ZeRO, or one term of a sum."""
    return [(name, tensor) for name, tensor in named if placing.piece_of(tensor) is None]


def _is_array(slot: Any) -> bool:
    return torch.is_tensor(slot) and slot.dim() > 0


def _table(named: Iterable[tuple[str, torch.Tensor]], with_figures: bool = False) -> Table:
    pairs = list(named)
    return Table([name for name, _ in pairs], scan([tensor for _, tensor in pairs], with_figures))
