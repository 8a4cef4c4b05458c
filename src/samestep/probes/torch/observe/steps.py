"""Records each optimizer step, and moves the session on to the next."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samestep.probes.pacing import Pacer
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.state import States
from samestep.probes.torch.tensors import blob_of, piece_of, sketch_of, tensors_in, to_array
from samestep.recording.events import Landmark, Update, Value
from samestep.recording.store import digest

Call = tuple[tuple[Any, ...], dict[str, Any]]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def closure_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """From the arguments of an optimizer's step, which begin with the optimizer."""
    closure = kwargs.get("closure") or next(iter(args[1:]), None)
    return closure if callable(closure) else None


def with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Callable[[], Any]) -> Call:
    return (args, {**kwargs, "closure": closure}) if "closure" in kwargs else ((args[0], closure, *args[2:]), kwargs)


class Steps:
    def __init__(self, session: Session, models: Models, states: States, gradients: Gradients, pacer: Pacer) -> None:
        self._session = session
        self._models = models
        self._states = states
        self._gradients = gradients
        self._pacer = pacer
        self._optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()
        self._labels: dict[int, str] = {}
        self._nesting = 0
        self._recorded = False
        self._update: Update | None = None  # written down only once the step has finished
        self.after_creation: list[Callable[[], None]] = []
        register_optimizer_step_pre_hook(self._before)
        register_optimizer_step_post_hook(self._after)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def optimises(self, module: torch.nn.Module) -> bool:
        held = {id(parameter) for optimizer in self._optimizers.values() for parameter in parameters_of(optimizer)}
        return any(id(parameter) in held for parameter in module.parameters())

    def patches(self) -> list[Patch]:
        def landmark(kind: Any) -> Callable[..., Any]:
            def around(original: Original, *args: Any, **kwargs: Any) -> Any:
                site = self._session.sites.here()
                if not self._session.muted and not self._session.count(kind, site):
                    self._session.emit(Landmark(self._session.step, kind, site))
                if kind in ("wrap", "optimizer"):
                    self._states.still_setting_up()
                return original(*args, **kwargs)

            return around

        return [
            Patch("torch.optim", "Optimizer.add_param_group", self._add_group),
            Patch("torch.optim", "Optimizer.__init__", landmark("optimizer")),
            Patch("torch.optim.lr_scheduler", "LRScheduler.__init__", landmark("scheduler")),
            Patch("torch.optim.lr_scheduler", "ReduceLROnPlateau.step", landmark("scheduler")),
            Patch("torch.nn.parallel", "DistributedDataParallel.__init__", landmark("wrap")),
            Patch("torch.nn.parallel", "DataParallel.__init__", landmark("wrap")),
            Patch("torch", "manual_seed", landmark("seed")),
            Patch("torch.amp", "GradScaler.step", self._scaled_step),
            Patch("torch.distributed.algorithms.join", "Join._get_num_nonjoined_procs", self._joined),
        ]

    def _add_group(self, original: Original, optimizer: Optimizer, group: dict[str, Any]) -> None:
        original(optimizer, group)
        self._optimizers[id(optimizer)] = optimizer
        self._models.adopt_loose(parameters_of(optimizer))
        for react in self.after_creation:
            react()

    def _joined(self, original: Original, join: Any) -> int:
        """A rank that ran out of data inside `Join` answers the others' collectives without stepping."""
        num_still_training = original(join)
        if num_still_training:
            self._session.note("unchecked", "steps after a rank ran out of data inside Join")
            self._session.stop()
        return num_still_training

    def _scaled_step(self, original: Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        step = self._session.step
        result = original(scaler, optimizer, *args, **kwargs)
        if self._session.step == step:  # an overflow: the optimizer's hooks never fired
            self._record(optimizer, skipped=True)
            self._conclude(optimizer)
        return result

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        self._nesting += 1
        if self._nesting > 1:  # a subclass calling super().step(), or an optimizer that wraps another
            return None
        session = self._session
        if session.in_backward:
            session.refuse("the optimizer steps inside the backward pass, so no whole gradient ever exists")
        session.in_optimizer, self._recorded = True, False
        self._gradients.optimizer_reduces = self._gradients.optimizer_draws = False
        if (closure := closure_of(args, kwargs)) is None:
            self._record(optimizer)
            return None

        def observed_closure() -> Any:
            session.in_optimizer = self._recorded  # a line search's later calls follow rounding, so they are skipped
            try:
                if self._recorded:
                    with session.mute():
                        return closure()
                return closure()
            finally:
                session.in_optimizer = True
                if not self._recorded:
                    self._record(optimizer)

        return with_closure(args, kwargs, observed_closure)

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        self._nesting -= 1
        if not self._nesting:
            self._session.in_optimizer = False
            self._conclude(optimizer)

    def _label(self, optimizer: Optimizer) -> str:
        return self._labels.setdefault(id(optimizer), f"{type(optimizer).__name__}{len(self._labels) + 1}")

    def _record(self, optimizer: Optimizer, skipped: bool = False) -> None:
        self._recorded = True
        session, gradients = self._session, self._gradients
        if not session.observing:
            return
        with compat.unobserved():
            named = {self._models.name(parameter): parameter for parameter in parameters_of(optimizer)}
            optimised = {
                self._models.known_name(entry) for held in self._optimizers.values() for entry in parameters_of(held)
            }
            copies = sorted(gradients.pending() - optimised - set(named))
            scale = getattr(optimizer, "grad_scale", None)  # a fused optimizer unscales by itself
            self._update = Update(
                session.step,
                self._label(optimizer),
                session.sites.here(),
                settings_of(optimizer),
                {name: _gradient(entry.grad, scale) for name, entry in named.items() if entry.grad is not None},
                unclipped={name: gradients.unclipped.pop(name) for name in named if name in gradients.unclipped},
                parts=gradients.take_parts(named),
                copies=gradients.take_parts(copies),
                stale=tuple(name for name in [*named, *copies] if name in gradients.stale),
                optimizer_state={
                    name: digest("".join(digest(to_array(entry)) for entry in tensors_in(state)).encode())
                    for name, parameter in named.items()
                    if compat.first_row(parameter) is None and (state := optimizer.state.get(parameter))
                },
                clip_site=gradients.clip_site,
                edits=tuple(gradients.edits),
                clear_site=gradients.clear_site,
                epsilon=gradients.epsilon,
                skipped=skipped or bool(getattr(optimizer, "found_inf", False)),
                loss_scale=gradients.loss_scale,
                scale_sites=tuple(filter(None, gradients.scale_sites.values())),
            )

    def _conclude(self, optimizer: Optimizer) -> None:
        session = self._session
        if self._update:
            gradients = self._gradients
            session.emit(replace(self._update, reduces=gradients.optimizer_reduces, draws=gradients.optimizer_draws))
            self._update = None
        if session.observing:
            owners = [self._models.name(parameter).partition(":")[0] for parameter in parameters_of(optimizer)]
            for model in dict.fromkeys([*self._states.used_models(), *owners]):
                self._states.snapshot(model, "updated")
        far_enough = self._pacer.updated(self._label(optimizer))
        session.next_step()
        if far_enough:
            session.stop()


def _gradient(gradient: torch.Tensor, scale: torch.Tensor | None) -> Value:
    blob, array = blob_of(gradient)
    with np.errstate(all="ignore"):
        sketch = sketch_of(gradient, array) / np.float32(1 if scale is None else float(scale))
    return Value(blob, sketch, "gradient", piece=piece_of(gradient))


def settings_of(optimizer: Optimizer) -> tuple[dict[str, float], ...]:
    return tuple(_numbers(group) for group in optimizer.param_groups)


def _numbers(group: dict[str, Any]) -> dict[str, float]:
    """A parameter group's numeric settings, with pairs such as betas spread out."""
    found = {}
    for key, value in group.items():
        items = enumerate(value) if isinstance(value, tuple) else [(None, value)]
        for index, item in items if key != "params" else ():
            if isinstance(item, (int, float, np.number)) or (
                isinstance(item, torch.Tensor) and item.is_cpu and item.numel() == 1
            ):
                found[key if index is None else f"{key}[{index}]"] = float(item)
    return found
