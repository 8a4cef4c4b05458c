"""Any torch.optim.Optimizer, with its closures and GradScaler. A flat parameter of FSDP1 counts as its weights."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from samestep.engines.lifecycle import Lifecycle
from samestep.engines.protocol import Engine, Naming, Slots, Unscaling
from samestep.instances import instances_of
from samestep.probes.patch import Original, Patch
from samestep.probes.torch import compat, flat_parameters, placing
from samestep.probes.torch.tensors import from_array, overwrite, own_part, tensors_in, to_array
from samestep.recording.events import GroupSettings

Call = tuple[tuple[Any, ...], dict[str, Any]]
Group = dict[str, Any]
NUMBERS = (int, float, np.number)
KNOWN_ATTRIBUTES = {"state", "param_groups", "defaults", "grad_scale", "found_inf"}


def attach(lifecycle: Lifecycle) -> list[Patch]:
    def add_group(original: Original, optimizer: Optimizer, param_group: Group) -> None:
        original(optimizer, param_group)
        lifecycle.created(TorchOptimizer(optimizer, lifecycle.naming))

    def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """`args` begin with the optimizer."""
        given = kwargs.get("closure") or next(iter(args[1:]), None)
        closure = lifecycle.begin(TorchOptimizer(optimizer, lifecycle.naming), given if callable(given) else None)
        if closure is None:
            return None
        if "closure" in kwargs:
            return args, {**kwargs, "closure": closure}
        return (args[0], closure, *args[2:]), kwargs

    def scaled_step(original: Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        with lifecycle.update_or_skip(TorchOptimizer(optimizer, lifecycle.naming)):
            return original(scaler, optimizer, *args, **kwargs)

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(lambda *_: lifecycle.end())
    return [
        Patch("torch.optim", "Optimizer.add_param_group", add_group),
        Patch(compat.SCALER, "GradScaler.step", scaled_step),
        *flat_parameters.patches(),
    ]


def existing(naming: Naming) -> list[Engine]:
    """For a listener that may have been attached after the script made its optimizers."""
    optimizers = instances_of(Optimizer)
    return [TorchOptimizer(optimizer, naming) for optimizer in optimizers if "param_groups" in vars(optimizer)]


class TorchOptimizer(Engine):
    def parameters(self) -> list[torch.Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in _weights_in(group)]

    def gradients(self) -> dict[str, torch.Tensor]:
        found = {name: flat_parameters.gradient_of(weight) for name, weight in self.weights().items()}
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def state(self) -> dict[str, Slots]:
        found = {name: self._slots(weight) for name, weight in self.weights().items()}
        return {name: slots for name, slots in found.items() if slots}

    def _slots(self, weight: torch.Tensor) -> Slots:
        if fragment := flat_parameters.fragment_of(weight):
            held = _flattened(self.optimizer.state.get(fragment.holder, {}))
            return {slot: fragment.part_of(value) for slot, value in held.items()}
        held = _flattened(self.optimizer.state.get(weight, {}))
        return {slot: placing.mark_like(weight, value) for slot, value in held.items()}

    def settings(self) -> GroupSettings:
        return tuple(_numbers(group) for group in self.optimizer.param_groups)

    def settings_on_host(self) -> GroupSettings:
        return tuple(_numbers(_on_host(group)) for group in self.optimizer.param_groups)

    def group_sizes(self) -> tuple[int, ...]:
        return tuple(len(_weights_in(group)) for group in self.optimizer.param_groups)

    def unscaling(self) -> Unscaling:
        """GradScaler sets these two on a fused optimizer, for the length of its step."""
        scale = getattr(self.optimizer, "grad_scale", None)
        return Unscaling(1.0 if scale is None else float(scale), bool(getattr(self.optimizer, "found_inf", False)))

    def load(self, state: Mapping[str, Slots] | None, settings: GroupSettings) -> bool:
        """All or nothing. A slot of a sharded weight may be given whole, or as this rank's rows."""
        groups = self.optimizer.param_groups
        if len(settings) != len(groups):
            return False
        if any(not numbers.keys() <= _numbers(group).keys() for numbers, group in zip(settings, groups)):
            return False
        with compat.unobserved():
            if state is not None and not self._load_state(state):
                return False
            for numbers, group in zip(settings, groups):
                _set_numbers(group, numbers)
        return True

    def _load_state(self, state: Mapping[str, Slots]) -> bool:
        weights = self.weights()
        if not state.keys() <= weights.keys() or self._keeps_state_elsewhere():
            return False
        if any(map(flat_parameters.fragment_of, weights.values())):
            return False
        fitted = {name: self._fit(weight, state.get(name, {})) for name, weight in weights.items()}
        if any(value is None for slots in fitted.values() for value in slots.values()):
            return False
        for name, weight in weights.items():
            self._replace_slots(weight, fitted[name])
        return True

    def _keeps_state_elsewhere(self) -> bool:
        """A wrapper may hold another optimizer, or tensors of its own, such as Lookahead's slow weights."""
        others = [value for name, value in vars(self.optimizer).items() if name not in KNOWN_ATTRIBUTES]
        held = [item for value in others for item in (value if isinstance(value, (list, tuple)) else [value])]
        return bool(tensors_in(others)) or any(isinstance(item, Optimizer) for item in held)

    def _fit(self, weight: torch.Tensor, slots: Slots) -> Slots:
        """The slots as this rank holds them: numbers and arrays, and None for one that does not fit."""
        held = self.optimizer.state.get(weight, {})
        fitted = {}
        for slot, value in slots.items():
            if isinstance(value, torch.Tensor):
                value = to_array(value)
            if isinstance(value, np.ndarray):
                value = _own_rows(value, held.get(slot), weight)
            fitted[slot] = value
        return fitted

    def _replace_slots(self, weight: torch.Tensor, slots: Slots) -> None:
        if not slots:
            self.optimizer.state.pop(weight, None)
            return
        held = self.optimizer.state[weight]
        for slot in held.keys() - slots.keys():
            del held[slot]
        for slot, value in slots.items():
            if not isinstance(value, np.ndarray):
                held[slot] = value
            elif isinstance(held.get(slot), torch.Tensor):
                overwrite(held[slot], value.copy())
            else:
                held[slot] = self._new_slot(weight, slot, value.copy())

    def _new_slot(self, weight: torch.Tensor, slot: str, array: np.ndarray) -> torch.Tensor:
        """Placed as the optimizer's first step would have placed it."""
        rows = compat.local(weight)
        # NumPy has no bfloat16, so such an array holds the bits.
        tensor = from_array(array, rows) if array.dtype == np.uint16 else torch.from_numpy(array)
        if array.shape == rows.shape and slot != "step":
            return compat.laid_out_like(weight, torch.empty_like(rows, dtype=tensor.dtype).copy_(tensor))
        group = next(group for group in self.optimizer.param_groups if any(p is weight for p in group["params"]))
        if array.ndim or group.get("fused") or group.get("capturable"):
            return tensor.to(rows.device)
        return tensor


def _weights_in(group: Group) -> list[torch.Tensor]:
    return [weight for held in group["params"] for weight in flat_parameters.weights_in(held)]


def _flattened(slots: Mapping[Any, Any]) -> Slots:
    """A list, such as LBFGS's history, shows its tensors, and is marked as something that cannot be loaded."""
    found: dict[str, Any] = {}
    for slot, value in slots.items():
        if isinstance(value, (torch.Tensor, *NUMBERS)):
            found[slot] = value
        else:
            found[slot] = None
            found.update({f"{slot}[{index}]": tensor for index, tensor in enumerate(tensors_in(value))})
    return found


def _own_rows(array: np.ndarray, held: Any, weight: torch.Tensor) -> np.ndarray | None:
    """This rank's part of a slot, which is laid out like the one that it replaces, or else like its weight."""
    replaces = isinstance(held, torch.Tensor)
    if replaces and held.layout != torch.strided:
        return None
    like = held if replaces else weight
    rows = compat.local(like)
    if array.shape == rows.shape:
        return array
    if (part := own_part(like, array)).shape == rows.shape:
        return part
    # A counter, or a factor such as Adafactor's. How a factor would be sharded is not known.
    has_own_shape = not replaces and (not array.ndim or rows is weight)
    return array if has_own_shape else None


def _is_number(value: Any) -> bool:
    return isinstance(value, NUMBERS) or (isinstance(value, torch.Tensor) and value.numel() == 1)


def _on_host(group: Group) -> Group:
    own = {key: value for key, value in group.items() if key != "params"}
    return {key: value for key, value in own.items() if all(tensor.is_cpu for tensor in tensors_in(value))}


def _numbers(group: Group) -> dict[str, float]:
    """A parameter group's numeric settings, with pairs such as betas spread out."""
    found = {}
    for key, value in group.items():
        if key == "params":
            continue
        if isinstance(value, tuple):
            found.update({f"{key}[{index}]": float(item) for index, item in enumerate(value) if _is_number(item)})
        elif _is_number(value):
            found[key] = float(value)
    return found


def _set_numbers(group: Group, numbers: Mapping[str, float]) -> None:
    def replaced(old: Any, key: str) -> Any:
        if key not in numbers or float(old) == numbers[key]:
            return old
        if isinstance(old, torch.Tensor):
            return old.fill_(numbers[key])
        if isinstance(old, int) and numbers[key].is_integer():  # a count or a switch
            return type(old)(numbers[key])
        return numbers[key]

    for key, value in group.items():
        if isinstance(value, tuple):
            group[key] = tuple(replaced(item, f"{key}[{index}]") for index, item in enumerate(value))
        else:
            group[key] = replaced(value, key)
