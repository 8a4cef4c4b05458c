"""Turns the script's first step into the step that a snapshot holds, for `samestep replay`."""

import ctypes
import json
import sys
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from samestep.engines.lifecycle import LiveEngines
from samestep.engines.protocol import Engine
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat, step_state
from samestep.probes.torch.batches import batch_tensors, map_batch
from samestep.recording.events import Setting
from samestep.recording.replay_facts import CHANGED, DEVICE, HELD_BEFORE, MISSING, SAMPLES


class Restore:
    """A reference is given the ranks' weights and inputs as in any check, so it needs little of this."""

    def __init__(self, session: Session, engines: LiveEngines, on_data: Callable[[list[torch.Tensor]], None]) -> None:
        self._on_data = on_data
        self._session = session
        self._engines = engines
        self._num_fetched: Counter[str] = Counter()
        self._fed: list[tuple[list[torch.Tensor], Any]] = []  # each batch's tensors, and its indices
        self._num_entries = 0
        self._modules: dict[str, nn.Module] = {}
        self._entered_before: int | None = None  # the number of backward passes when the latest pass began
        self._tensors: dict[str, torch.Tensor] = {}  # the script's, once they hold the snapshot's values
        session.at_step_end.append(self._stop_after_the_step)

    def patches(self) -> list[Patch]:
        return [Patch("torch.nn", "Module.__call__", self._call)]

    def current_tensors(self) -> dict[str, torch.Tensor]:
        """The script may have replaced a buffer since."""
        return step_state.all_tensors(self._modules, [])

    def _stop_after_the_step(self) -> None:
        session = self._session
        if session.step == session.plan.from_step + 1:
            if not self._tensors:
                self._missing("the weights, since no module was called")
            elif self._num_entries != len(self._own["entries"]) and not session.is_reference:
                self._missing("the step's number of forward passes")
        if session.step >= session.plan.from_step + session.plan.steps:
            session.stop()

    def _load(self, path: str) -> dict[str, Any]:
        with self._session.mute(), compat.unobserved():
            return torch.load(path, map_location="cpu", weights_only=False)

    @cached_property
    def _steps(self) -> list[dict[str, Any]]:
        paths = self._session.plan.snapshot_steps
        return [self._load(path) for path in (paths if self._session.is_reference else [paths[self._session.rank]])]

    @property
    def _own(self) -> dict[str, Any]:
        return self._steps[0]

    def _missing(self, what: str) -> None:
        self._session.state(MISSING, what)

    def batch(self, dataset: Any, own: Any) -> Any:
        """What the script gets in place of a batch that it has fetched."""
        key = step_state.dataset_key(dataset)
        position = self._num_fetched[key]
        self._num_fetched[key] += 1
        kept = [step["batches"].get(key, [])[position : position + 1] for step in self._steps]
        if not all(entries and entries[0] for entries in kept):
            return own
        with compat.unobserved():
            batch = _joined([entries[0][0] for entries in kept])
        self._fed.append((batch_tensors(batch), kept[0][0][1]))
        return own if batch is None else batch

    def _call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        in_the_step = session.observing and session.step == session.plan.from_step
        if in_the_step and len(self._engines) and not (session.modules or session.in_backward):
            with compat.unobserved():
                if not self._tensors:
                    self._restore_state()
            if self._entered_before != session.num_backwards and self._begins_a_pass(module):
                self._entered_before = session.num_backwards
                with compat.unobserved():
                    args, kwargs = self._enter(module, (args, kwargs))
                self._num_entries += 1
        return original(module, *args, **kwargs)

    def _begins_a_pass(self, module: nn.Module) -> bool:
        entries = self._own["entries"][self._num_entries :]
        is_expected = not entries or entries[0]["model"] == step_state.model_class(module)
        return is_expected and step_state.is_trained_call(module)

    def _engine(self) -> Engine:
        engines = list(self._engines)
        return step_state.by_position(engines[min(self._session.plan.snapshot_optimizer, len(engines) - 1)])

    def _restore_state(self) -> None:
        session, engine = self._session, self._engine()
        state = self._load(session.plan.snapshot_states[0 if session.is_reference else session.rank])
        modules = self._modules = step_state.all_modules(engine.parameters())
        self._tensors = step_state.all_tensors(modules, engine.parameters())
        for name, module in modules.items():
            for key, own in list(vars(module).items()):
                full_name = step_state.member_name(name, key)
                if self._takes(full_name, own, state["attributes"]):
                    vars(module)[key] = state["attributes"][full_name]
        if not session.is_reference:
            session.state(DEVICE, step_state.device_of(engine.parameters()[0]))
            self._restore_tensors(state["tensors"], engine)
            if not engine.load(state["optimizer"], state["settings"]):
                session.note("unchecked", "the update itself (the optimizer's state could not be loaded)")

    def _restore_tensors(self, saved: dict[str, torch.Tensor], engine: Engine) -> None:
        trained = set(map(id, engine.parameters()))
        for name, tensor in self._tensors.items():
            values, target = saved.get(name), compat.local(tensor)
            if values is None or (values.shape != target.shape and isinstance(tensor, nn.Parameter)):
                if id(tensor) in trained:
                    self._session.refuse(
                        f"the snapshot has no {name} of shape {list(target.shape)}: it is another model's"
                    )
                self._missing(name)
                continue
            if values.shape == target.shape and values.dtype == target.dtype:
                target.data.copy_(values)
            else:
                target.data = values.to(target.device, target.dtype if values.shape == target.shape else None)
            if values.is_floating_point() and not (values < torch.inf).all():
                self._session.state(HELD_BEFORE, name)

    def _takes(self, name: str, own: Any, saved: dict[str, Any]) -> bool:
        """Whether a number is to be replaced. One device keeps those that never changed, such as the world size."""
        if not isinstance(saved.get(name), (int, float)) or not isinstance(own, (int, float)) or saved[name] == own:
            return False
        session = self._session
        if session.is_reference:
            return any(entry.value == name for entry in session.source.ranks[0].of(Setting) if entry.name == CHANGED)
        if session.rank in session.plan.snapshot_stand_ins and "rank" in name.lower():
            return False
        session.state(CHANGED, name)
        return True

    def _enter(self, module: nn.Module, arguments: Any) -> Any:
        session = self._session
        entries = self._own["entries"][self._num_entries :]
        self._restore_variables(is_last_pass=len(entries) <= 1)
        if not entries or session.is_reference:
            return arguments
        saved = dict(entries[0]["tensors"])
        if not saved and not self._fed:
            self._missing("the model's input, which holds no tensor")

        def replaced(path: str, own: torch.Tensor) -> torch.Tensor:
            values = saved.pop(path, None)
            return values.to(own.device) if values is not None and step_state.is_data(own) else own

        arguments = map_batch(replaced, arguments)
        if saved:
            self._missing("part of the model's input")
        self._state_samples(batch_tensors(arguments))
        self._on_data([*batch_tensors(arguments), *(tensor for tensors, _ in self._fed for tensor in tensors)])
        step_state.set_generators(entries[0]["generators"], on_gpu=not next(module.parameters()).is_cpu)
        return arguments

    def _restore_variables(self, is_last_pass: bool) -> None:
        """They were read at the update, so counters and data are those of the step's last pass."""
        saved = self._own["variables"]
        for scope, frame, variables in step_state.scopes(self._session.sites):
            for key, own in list(variables.items()):
                name = f"{scope}:{key}"
                if (is_last_pass or isinstance(saved.get(name), float)) and self._takes(name, own, saved):
                    variables[key] = saved[name]
                elif is_last_pass and not self._session.is_reference:
                    _overwrite(step_state.variable_tensors(name, own), saved)
            if frame and sys.version_info < (3, 13):
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))

    def _state_samples(self, given: list[torch.Tensor]) -> None:
        """A loader may have been read ahead, so the batch is known by what the model is given."""

        def is_given(tensor: torch.Tensor) -> bool:
            alike = (other for other in given if (other.shape, other.dtype) == (tensor.shape, tensor.dtype))
            return any(torch.equal(other.cpu().nan_to_num(), tensor.cpu().nan_to_num()) for other in alike)

        matches = [indices for tensors, indices in self._fed if any(map(is_given, tensors[:1]))]
        indices = matches[-1] if matches else self._fed[0][1] if len(self._fed) == 1 else None
        size = next((len(tensor) for tensor in given if tensor.dim()), 0)
        known = [str(index) for index in indices] if indices is not None and hasattr(indices, "__len__") else []
        self._session.state(SAMPLES, json.dumps({"size": len(known) or size, "indices": known}))


def _overwrite(own: dict[str, torch.Tensor], saved: dict[str, Any]) -> None:
    """Whatever holds the tensor sees the new values, and what it was cut from keeps its own."""
    for path, tensor in own.items():
        if isinstance(values := saved.get(path), torch.Tensor):
            tensor.data = values.to(tensor.device)


def _joined(batches: list[Any]) -> Any:
    """The ranks' batches as one, padded to the widest. None if they do not fit together."""
    if len(batches) == 1:
        return batches[0]
    by_rank = [step_state.argument_tensors(batch) for batch in batches]

    def join(path: str, first: torch.Tensor) -> torch.Tensor:
        if not first.dim() or path not in by_rank[0]:
            return first
        parts = [tensors[path] for tensors in by_rank]
        widest = [max(sizes) for sizes in zip(*(part.shape[1:] for part in parts), strict=True)]
        paddings = ([n for own, wide in zip(p.shape[:0:-1], widest[::-1]) for n in (0, wide - own)] for p in parts)
        return torch.cat([F.pad(part, padding) for part, padding in zip(parts, paddings)])

    try:
        return map_batch(join, batches[0])
    except (KeyError, ValueError):
        return None
