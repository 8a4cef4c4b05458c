"""Follows each weight's output features through the first forward pass, as far as the op that cuts them up.

One rank's fused weight may hold its share of each section, as [q0 k0 v0], or whole heads. Only its use tells which.
"""

import math
from typing import Any, NamedTuple

import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.models import Models
from samestep.recording.events import State, Usage

# By op: which of its arguments are the input and the weight.
PRODUCTS = {"mm": (0, 1), "addmm": (1, 2), "bmm": (0, 1), "convolution": (0, 1)}
VIEWS = {"view", "_unsafe_view"}
REORDERS = {"index", "index_select", "gather", "roll", "flip", "stack", "cat", "repeat", "sort", "cumsum"}
PICKS = {"index", "index_select", "gather"}


class Features(NamedTuple):
    """The output features of a weight, in one storage."""

    weight: str
    axis: int  # of the weight
    length: int
    stride: int
    offset: int
    storage: Any  # keeps the address from being used again

    def axis_in(self, tensor: torch.Tensor) -> int | None:
        fits = (size > 1 and stride == self.stride for size, stride in zip(tensor.shape, tensor.stride()))
        return next((axis for axis, is_it in enumerate(fits) if is_it and tensor.shape[axis] <= self.length), None)

    def start_in(self, tensor: torch.Tensor) -> int:
        return (tensor.storage_offset() - self.offset) // self.stride % self.length


class Usages:
    def __init__(self, session: Session, models: Models) -> None:
        self._session = session
        self._models = models
        self._weights: dict[tuple[int, int], tuple[str, tuple[int, ...]]] = {}  # by address and offset, until used
        self._seen_at_work: set[str] = set()
        self._features: dict[int, Features] = {}
        self._inputs: dict[int, tuple[Any, tuple[int, ...]]] = {}  # by address: lengths joined, or none if picked
        self._stated: set[Usage] = set()

    @property
    def following(self) -> bool:
        session = self._session
        return (
            session.step == session.first_observed_step
            and not session.num_backwards
            and bool(self._weights or self._seen_at_work)
        )

    def model_entered(self, state: State) -> None:
        session = self._session
        if state.moment != "train" or state.step != session.first_observed_step:
            return
        for name, tensor, _ in self._models.tensors(state.model):
            self.follow_weight(name, tensor)

    def follow_weight(self, name: str, weight: torch.Tensor) -> None:
        session, values = self._session, compat.local(weight)
        if session.step == session.first_observed_step and name not in self._seen_at_work and _is_plain(values):
            self._weights[compat.address(values), values.storage_offset()] = name, values.stride()

    def gathered(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            features = self._features.get(compat.address(tensor))
            if features and (axis := features.axis_in(tensor)) is not None and tensor.shape[axis] == features.length:
                self._state(features, "gathered")

    def follow(self, name: str, args: tuple[Any, ...], operands: list[torch.Tensor], outputs: list[Any]) -> None:
        if not all(map(_is_plain, [*operands, *outputs])):
            return
        for operand in operands:
            features = self._features.get(compat.address(operand))
            if features and (axis := features.axis_in(operand)) is not None:
                self._used(name, features, operand, axis, outputs)
        if name in PRODUCTS:
            values, weight = (args[index] for index in PRODUCTS[name])
            self._product(name, values, weight, outputs[0])
        elif operands:
            self._note_input(name, operands, outputs[0])

    def _product(self, name: str, values: torch.Tensor, weight: torch.Tensor, output: torch.Tensor) -> None:
        found = self._weights.pop((compat.address(weight), weight.storage_offset()), None)
        if found is None or (name != "convolution" and len(found[1]) != 2):
            return
        own_name, strides = found
        self._seen_at_work.add(own_name)
        is_transposed = name == "convolution" or weight.stride(-1) != strides[-1]
        along = 1 if name == "convolution" else -1
        features = self._begin(own_name, 0 if is_transposed else 1, output, along)
        self._state(features, "made", length=output.numel() // max(1, features.length))
        _, lengths = self._inputs.get(compat.address(values), (None, None))
        if lengths is not None and sum(lengths) in (0, values.shape[-1]):
            self._state(features, "joined" if lengths else "picked", shape=lengths)
        elif values.dim() > 1 and values.shape[-1] > 1 and 1 not in values.stride():
            self._state(features, "picked")

    def _begin(self, weight: str, axis: int, output: torch.Tensor, along: int) -> Features:
        place = output.shape[along], output.stride(along), output.storage_offset()
        features = self._features[compat.address(output)] = Features(weight, axis, *place, compat.storage_key(output))
        return features

    def _used(self, name: str, features: Features, operand: torch.Tensor, axis: int, outputs: list[Any]) -> None:
        output, length = outputs[0], operand.shape[axis]
        if name in VIEWS or compat.address(output) == compat.address(operand):
            self._viewed(name, features, operand, axis, outputs)
        elif length < features.length:
            return
        elif name in PRODUCTS:
            self._state(features, "whole")
        elif name in REORDERS:
            self._state(features, "reordered")
        elif output.shape == operand.shape:
            self._begin(features.weight, features.axis, output, axis)

    def _viewed(self, name: str, features: Features, operand: torch.Tensor, axis: int, outputs: list[Any]) -> None:
        length, start = operand.shape[axis], features.start_in(operand)
        if name not in VIEWS:
            for output in outputs:
                own = features.axis_in(output)
                if own is not None and output.dim() == operand.dim() and output.shape[own] < length:
                    self._state(features, "stretch", features.start_in(output), output.shape[own])
            return
        shape, inner = list(outputs[0].shape), math.prod(operand.shape[axis + 1 :])
        while inner > 1 and shape:
            inner //= shape.pop()
        if shape and shape[-1] != length:
            self._state(features, "view", start, length, tuple(shape))
            if length == features.length:
                del self._features[compat.address(operand)]
        elif shape and len(shape) > operand.dim() and shape[-2] == 1:  # a rank with one head
            self._state(features, "view", start, length, tuple(shape))

    def _note_input(self, name: str, operands: list[torch.Tensor], output: torch.Tensor) -> None:
        """What a layer may be given next, if its last axis was put together or picked."""
        first = operands[0]
        if not first.dim() or output.dim() != first.dim() or output.shape[:-1] != first.shape[:-1]:
            return
        key = compat.storage_key(output)
        if name == "cat" and len(operands) > 1:
            self._inputs[compat.address(output)] = key, tuple(filter(None, (entry.shape[-1] for entry in operands)))
        elif (name in PICKS and output.shape != first.shape) or (name == "clone" and 1 not in first.stride()):
            self._inputs[compat.address(output)] = key, ()
        elif output.shape == first.shape and (source := self._inputs.get(compat.address(first))):
            self._inputs[compat.address(output)] = key, source[1]

    def _state(self, features: Features, how: Any, start: int = 0, length: int = 0, shape: Any = ()) -> None:
        usage = Usage(self._session.step, features.weight, features.axis, how, start, length, shape)
        if usage not in self._stated:
            self._stated.add(usage)
            self._session.emit(usage)


def _is_plain(tensor: torch.Tensor) -> bool:
    return not compat.is_wrapper(tensor) and compat.holds_its_values(tensor)
