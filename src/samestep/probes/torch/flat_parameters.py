"""Shows each weight inside FSDP1's flat parameters as a tensor of its own. It is all that knows of their layout."""

import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from samestep.probes.patch import Original, Patch
from samestep.probes.torch import compat, placing
from samestep.recording.events import Piece

FLAT_NAME = "_flat_param"


class Fragment:
    """This rank's stretch of one weight. It may be empty."""

    def __init__(self, flat: torch.Tensor, index: int) -> None:
        self._flat = weakref.ref(flat)
        self._index = index
        self.whole = tuple(flat._shapes[index])
        with compat.unobserved():
            self._stand_in = torch.empty(0, dtype=flat.dtype, device=flat.device)
        _by_stand_in[self._stand_in] = weakref.ref(self)

    @property
    def flat(self) -> Any:
        return self._flat()

    @property
    def num_shards(self) -> int:
        return -(-self.flat._unpadded_unsharded_size.numel() // self.flat._sharded_size.numel())

    @property
    def holder(self) -> torch.Tensor:
        """What the optimizer holds: the flat parameter, or with `use_orig_params` the script's own."""
        return self.flat if self.flat._params is None else self.flat._params[self._index]

    @property
    def weight(self) -> torch.Tensor:
        """Always the same tensor, on the memory that the shard has now."""
        with compat.unobserved():
            self._stand_in.data = self._placed(self._own_stretch(getattr(self.flat, "_local_shard", self.flat.data)))
            self._stand_in.requires_grad_(self.holder.requires_grad)
        return placing.mark(self._stand_in, self._piece())

    def part_of(self, held: Any) -> Any:
        """This weight's part of the holder's gradient, or of one of its slots in the optimizer."""
        if not isinstance(held, torch.Tensor) or not held.dim():
            return held
        with compat.unobserved():
            if self.holder is self.flat and held.numel() == math.prod(self.flat._sharded_size):
                return self._placed(self._own_stretch(held))
            if self.holder is not self.flat and held.numel() == (self._shard_info().numel_in_shard or 0):
                return self._placed(held.detach())
        return None  # it is still whole, as under no_sync

    def _shard_info(self) -> Any:
        return self.flat._shard_param_infos[self._index]

    def _own_stretch(self, shard: torch.Tensor) -> torch.Tensor:
        start = self._shard_info().offset_in_shard or 0
        return shard.detach()[start : start + (self._shard_info().numel_in_shard or 0)]

    def _piece(self) -> Piece | None:
        if self.flat._sharded_size == self.flat._unpadded_unsharded_size:
            return None
        return Piece(self.whole, (self._shard_info().intra_param_start_idx or 0,), flat=True)

    def _placed(self, values: torch.Tensor) -> torch.Tensor:
        piece = self._piece()
        return placing.mark(values, piece) if piece else placing.mark_like(self._stand_in, values.view(self.whole))


_by_holder: WeakIdKeyDictionary = WeakIdKeyDictionary()  # the fragments of what an optimizer may hold
_by_stand_in: WeakIdKeyDictionary = WeakIdKeyDictionary()
_by_module: weakref.WeakKeyDictionary[nn.Module, dict[str, Fragment]] = weakref.WeakKeyDictionary()


def patches() -> list[Patch]:
    def created(original: Original, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        if (flat := wrapper._flat_param) is not None:
            _register(flat)

    return [Patch("torch.distributed.fsdp", "FullyShardedDataParallel.__init__", created)]


def _register(flat: torch.Tensor) -> None:
    fragments = _by_holder[flat] = [Fragment(flat, index) for index in range(len(flat._param_infos))]
    for fragment, info in zip(fragments, flat._param_infos):
        _by_module.setdefault(info.module, {})[info.param_name] = fragment
        if fragment.holder is not flat:
            _by_holder[fragment.holder] = [fragment]
    for info in flat._shared_param_infos:
        _by_module.setdefault(info.module, {})[info.param_name] = _by_module[info.prim_module][info.prim_param_name]


def in_use() -> bool:
    return bool(_by_module)


def weights_of(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, as they would be with no FSDP1 around it."""
    own = compat.own_parameters(module)
    if not _by_module:
        return own
    flattened = {key: fragment.weight for key, fragment in _by_module.get(module, {}).items()}
    return {**{key: value for key, value in own.items() if key != FLAT_NAME}, **flattened}


def weights_in(held: torch.Tensor) -> list[torch.Tensor]:
    """Those that one of an optimizer's parameters stands for."""
    fragments = _by_holder.get(held) if _by_module else None
    return [held] if fragments is None else [fragment.weight for fragment in fragments]


def fragment_of(weight: torch.Tensor) -> Fragment | None:
    reference = _by_stand_in.get(weight) if _by_module else None
    return reference and reference()


def gradient_of(weight: torch.Tensor) -> torch.Tensor | None:
    if fragment := fragment_of(weight):
        return fragment.part_of(fragment.holder.grad)
    return placing.mark_like(weight, weight.grad)


def whole_gradients(flat: torch.Tensor, gradient: torch.Tensor) -> Iterator[tuple[Fragment, torch.Tensor]]:
    """Each weight's part of the gradient that a backward pass gives a flat parameter, before that is sharded."""
    fragments, start = iter(_by_holder[flat]), 0
    for size, is_padding in zip(flat._numels_with_padding, flat._is_padding_mask):
        if not is_padding:
            fragment = next(fragments)
            with compat.unobserved():
                part = gradient[start : start + size].view(fragment.whole)
            yield fragment, part
        start += size
