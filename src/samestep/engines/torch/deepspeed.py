"""DeepSpeed's engine, at any ZeRO stage. One update is one call of `_take_model_step`, which also clips.

Under ZeRO a weight has no `.grad`, and the torch optimizer holds flat partitions. Each rank's own part of a gradient
is read where DeepSpeed keeps it, with no communication.
"""

from collections.abc import Mapping
from typing import Any

import torch

from samestep.engines.lifecycle import Lifecycle
from samestep.engines.protocol import Engine, Slots
from samestep.engines.torch.optimizer import TorchOptimizer
from samestep.probes.patch import Original, Patch
from samestep.probes.torch import compat, placing
from samestep.recording.events import GroupSettings

ENGINE = "deepspeed.runtime.engine"


def attach(lifecycle: Lifecycle) -> list[Patch]:
    def create(original: Original, engine: Any, /, *args: Any, **kwargs: Any) -> None:
        with lifecycle.wrapping():
            original(engine, *args, **kwargs)
        if getattr(engine, "basic_optimizer", None) is not None:
            lifecycle.replaced(engine.basic_optimizer, DeepSpeed(engine, lifecycle.naming))

    def step(original: Original, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        with lifecycle.update(DeepSpeed(engine, lifecycle.naming)):
            return original(engine, *args, **kwargs)

    return [Patch(ENGINE, "DeepSpeedEngine.__init__", create), Patch(ENGINE, "DeepSpeedEngine._take_model_step", step)]


class DeepSpeed(Engine):
    """Its `optimizer` is the DeepSpeedEngine."""

    clips_itself = True

    @property
    def _wrapper(self) -> Any:
        return self.optimizer.optimizer

    @property
    def _basic(self) -> TorchOptimizer:
        return TorchOptimizer(self.optimizer.basic_optimizer, self.naming)

    def _groups(self) -> list[list[torch.Tensor]]:
        wrapper = self._wrapper
        for name in ("bit16_groups", "fp16_groups", "bf16_groups"):
            if hasattr(wrapper, name):
                return getattr(wrapper, name)
        return [group["params"] for group in wrapper.param_groups]

    def parameters(self) -> list[torch.Tensor]:
        return [weight for group in self._groups() for weight in group]

    def group_sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self._groups()))

    def gradients(self) -> dict[str, torch.Tensor]:
        with compat.unobserved():
            found = {name: self._gradient(weight) for name, weight in self.weights().items()}
        return {name: gradient for name, gradient in found.items() if gradient is not None}

    def _gradient(self, weight: Any) -> torch.Tensor | None:
        if compat.zero_partition(weight):
            return self._in_partition(weight, self._wrapper._get_fp32_grad_state_partition(weight, False)[0])
        if not hasattr(weight, "_hp_mapping"):
            return placing.mark_like(weight, weight.grad)
        if (mapping := weight._hp_mapping) is None:
            return self._fragment(weight, weight.new_empty(0), 0)
        start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
        values = mapping.get_lp_grad_fragment(weight._index_in_param_group).reshape(-1)
        return self._fragment(weight, values[start : start + length] if len(values) > length else values, start)

    def _in_partition(self, weight: torch.Tensor, padded: torch.Tensor) -> torch.Tensor:
        like = compat.local(weight)
        return placing.mark(padded[: like.numel()].view(like.shape), placing.piece_of(weight))

    def _fragment(self, weight: torch.Tensor, values: torch.Tensor, start: int) -> torch.Tensor:
        if torch.distributed.get_world_size(weight._dp_group) == 1:
            return placing.mark_like(weight, values.view(weight.shape))
        return placing.mark(values, placing.stretch_of(weight, start))

    def state(self) -> dict[str, Slots]:
        if self._wrapper is self.optimizer.basic_optimizer:
            return self._basic.state()
        with compat.unobserved():
            found = {name: self._slots(weight) for name, weight in self.weights().items()}
        return {name: slots for name, slots in found.items() if slots}

    def _slots(self, weight: Any) -> Slots:
        if compat.zero_partition(weight):
            group, start, length = self._wrapper.grad_position[self._wrapper.get_param_id(weight)]
            held = self.optimizer.basic_optimizer.state.get(self._wrapper.fp32_partitioned_groups_flat[group], {})
            arrays = {key: slot for key, slot in held.items() if torch.is_tensor(slot) and slot.dim()}
            return {key: self._in_partition(weight, slot[start : start + length]) for key, slot in arrays.items()}
        mapping = getattr(weight, "_hp_mapping", None)
        if mapping is None:
            return {}
        start = mapping.lp_fragment_address.start
        return {key: self._fragment(weight, slot, start) for key, slot in (mapping.optim_fragment or {}).items()}

    def settings(self) -> GroupSettings:
        return self._basic.settings()

    def settings_on_host(self) -> GroupSettings:
        return self._basic.settings_on_host()

    def load(self, state: Mapping[str, Slots] | None, settings: GroupSettings) -> bool:
        is_plain = self._wrapper is self.optimizer.basic_optimizer
        return (state is None or is_plain) and self._basic.load(state, settings)

    def weights_replaced(self) -> None:
        wrapper = self._wrapper
        if hasattr(wrapper, "refresh_fp32_params"):
            wrapper.refresh_fp32_params()
        for weight in self.parameters():
            # A small weight of stage 3 stays gathered from one step to the next.
            is_gathered = compat.zero_partition(weight) and weight.ds_status.name == "AVAILABLE"
            if is_gathered and not weight.ds_active_sub_modules:
                weight.partition(has_been_updated=False)

    def own_loss_scale(self) -> float | None:
        return float(self._wrapper.loss_scale) if self.optimizer.fp16_enabled() else None

    def skipped_for_an_overflow(self) -> bool:
        return bool(self.optimizer.fp16_enabled() and self._wrapper.overflow)
