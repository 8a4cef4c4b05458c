"""Watches module calls, and records the tensors that enter a model or meet its output."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from samestep.probes.pacing import Pacer
from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.batches import map_batch
from samestep.probes.torch.module_tree import GATHERERS, WRAPPERS, has_class, unwrapped
from samestep.probes.torch.observe.cuts import Cuts
from samestep.probes.torch.observe.evaluations import Evaluations
from samestep.probes.torch.observe.lineage import Lineage
from samestep.probes.torch.observe.models import Entry, Models
from samestep.probes.torch.observe.path import Path
from samestep.probes.torch.observe.state import States
from samestep.probes.torch.observe.transfers import Transfers
from samestep.probes.torch.tensors import blob_of, map_tensors, tensors_in
from samestep.recording.events import Evaluate, Input, Match, Normalise, Scored, WrapperCall
from samestep.recording.names import LOOSE
from samestep.recording.store import rows_of_input

# Lightning calls `training_step` through the module on several devices, and directly on one.
TRANSPARENT = WRAPPERS | {"LightningModule"}
WRITERS = {
    "backward",
    "all_gather",
    "all_gather_into_tensor",
    "all_gather_single",
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
}
MAX_READ_SIZE = 32  # a larger tensor that the script reads is data, and no metric
# Given an input's key, the tensor and whether it enters a model: what to use, the match, and whether it was padded.
Feed = Callable[[str, torch.Tensor, bool], tuple[torch.Tensor, Match, bool]]
# Runs batch_norm in a replay, given the layer's key, the original function and its arguments.
Normaliser = Callable[..., torch.Tensor]


class Calls(TorchFunctionMode):
    def __init__(
        self,
        session: Session,
        *,
        models: Models,
        states: States,
        lineage: Lineage,
        cuts: Cuts,
        path: Path,
        pacer: Pacer,
        transfers: Transfers,
        on_entering: Sequence[Callable[[nn.Module], None]],
        feed: Feed | None,
        normalise_by_shard: Normaliser | None,
        before_assigning: Callable[[torch.Tensor], None],
        evaluations: Evaluations,
        after_scoring: Callable[[Scored, Any], Any],
    ) -> None:
        super().__init__()
        self._session = session
        self._models = models
        self._states = states
        self._lineage = lineage
        self._cuts = cuts
        self._path = path
        self._pacer = pacer
        self._transfers = transfers
        self._feed = feed
        self._entries: list[Entry] = []
        self._on_entering = on_entering
        self._normalise_by_shard = normalise_by_shard
        self._before_assigning = before_assigning
        self._evaluations = evaluations
        self._after_scoring = after_scoring

    def patches(self) -> list[Patch]:
        return [Patch("torch.nn", "Module.__call__", self._call), Patch("torch", "batch_norm", self._batch_norm)]

    def _call(self, original: Original, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        session = self._session
        if session.muted:
            return original(module, *args, **kwargs)
        if has_class(module, TRANSPARENT):
            self._enter_wrapper(module)
            return original(module, *args, **kwargs)
        entry = self._models.entry(module)
        if entry.stateful:
            self._path.add(entry.name)
        if not self._entries and not entry.stateful:  # a loss or a transform: its ops are watched like the script's
            return original(module, *args, **kwargs)
        if self._entries or session.in_backward:
            return self._inside(entry, original, module, args, kwargs)
        args, kwargs = self._enter_model(module, entry, (args, kwargs))
        if torch.is_grad_enabled() or not session.observing:
            return self._inside(entry, original, module, args, kwargs)
        call = self._evaluations.entered(entry.model, (args, kwargs))
        return self._after_scoring(call, self._inside(entry, original, module, args, kwargs))

    def _inside(self, entry: Entry, original: Original, module: nn.Module, args: Any, kwargs: Any) -> Any:
        session = self._session
        self._entries.append(entry)
        session.modules.append(self._models.on_one_device(entry))
        try:
            return original(module, *args, **kwargs)
        finally:
            self._entries.pop()
            session.modules.pop()

    def _enter_wrapper(self, wrapper: nn.Module) -> None:
        session = self._session
        if isinstance(wrapper, nn.parallel.DistributedDataParallel) and torch.is_grad_enabled():
            self._note_wrapper(wrapper)
        elif session.observing and not (self._entries or session.in_backward) and has_class(wrapper, GATHERERS):
            # A replay must have replaced the weights before they are gathered.
            model = self._models.entry(unwrapped(wrapper)).model
            self._states.record(model, "train" if torch.is_grad_enabled() else "eval")

    def _note_wrapper(self, wrapper: nn.parallel.DistributedDataParallel) -> None:
        session = self._session
        buffers = {}
        if session.observing and not session.replaying and not session.count(WrapperCall, id(wrapper)):
            named = ((self._models.known_name(buffer), buffer) for buffer in wrapper.buffers())
            buffers = {name: blob_of(buffer)[0].digest for name, buffer in named if name}
        session.emit(WrapperCall(session.step, session.sites.here(), wrapper.require_backward_grad_sync, buffers))

    def _enter_model(self, module: nn.Module, entry: Entry, arguments: Any) -> Any:
        session = self._session
        training = torch.is_grad_enabled()
        self._note_purpose(module, arguments)
        if not session.observing:
            return arguments
        for react in self._on_entering:
            react(module)
        for model in (entry.model, *self._models.inside(module), LOOSE):
            self._states.record(model, "train" if training else "eval")
        if not training:
            return arguments
        return map_batch(lambda path, tensor: self._input(f"{entry.key}|{path}", tensor, True), arguments)

    def _note_purpose(self, module: nn.Module, arguments: Any) -> None:
        """Tells the pass that a batch came from whether it trains or evaluates."""
        latest = self._pacer.latest
        if latest is None:
            return
        source = self._cuts.source_of(arguments) or latest
        # A frozen teacher runs without gradients too, but on a batch that is also trained on.
        source.trained_on |= torch.is_grad_enabled()
        source.evaluating = not source.trained_on and (source.evaluating or not module.training)
        if source.trained_on and latest.evaluating:  # the script fetched this batch ahead, and has evaluated since
            self._session.emit(Evaluate(self._session.step, latest.key))
            self._pacer.latest = source

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        session = self._session
        name = getattr(function, "__name__", "")
        if name == "__set__" and function.__self__ is compat.DATA_ATTRIBUTE:
            self._before_assigning(args[0])
        if session.modules or name in ("__get__", "__set__") or session.in_optimizer or not session.observing:
            return function(*args, **kwargs)
        return self._outside_a_model(function, name, args, kwargs)

    def _outside_a_model(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self._session
        if name in ("tolist", "numpy") and 0 < args[0].numel() <= MAX_READ_SIZE:
            with compat.unobserved():
                self._lineage.read(args[0], *compat.local(args[0]).reshape(-1).tolist())
        elif len(args) + len(kwargs) > 1 and torch.is_grad_enabled() and not session.in_backward:
            args, kwargs = self._meet(name, (args, kwargs))
        return function(*args, **kwargs)

    def _meet(self, name: str, arguments: Any) -> Any:
        """Tensors without gradient that an op combines with a model's output: targets, masks and weights."""
        writes = name in WRITERS or (name.endswith("_") and not name.endswith("__"))
        if writes or not any(tensor.grad_fn is not None for tensor in tensors_in(arguments)):
            return arguments
        prefix = f"{self._session.sites.here()}|{name}"
        return map_tensors(lambda path, tensor: self._input(f"{prefix}|{path}", tensor, False), arguments)

    def _input(self, key: str, tensor: torch.Tensor, to_model: bool) -> torch.Tensor:
        session = self._session
        with compat.unobserved():
            if (to_model and self._transfers.note_activation([tensor])) or not self._is_data(tensor, to_model):
                return tensor
            statistic = self._lineage.statistic(tensor)
            blob, array = blob_of(tensor)
            cut_at, taken_at = self._cuts.cut_at(tensor), self._cuts.taken_at(tensor)
            self._states.note_precision(tensor)
        if not session.replaying:
            session.store.put(array, blob.digest)
        match: Match = ""
        padded = False
        if self._feed:
            tensor, match, padded = self._feed(key, tensor, to_model)
        site = session.sites.here()
        event = Input(session.step, key, blob, site, to_model, session.tower, statistic, match, padded, cut_at)
        session.emit(replace(event, taken_at=taken_at, rows=rows_of_input(array)))
        return tensor

    def _is_data(self, tensor: torch.Tensor, to_model: bool) -> bool:
        plain = type(tensor) is torch.Tensor and not tensor.is_nested and tensor.layout == torch.strided
        if not plain or not compat.has_values(tensor) or tensor.grad_fn is not None:
            return False
        if to_model and not tensor.dim():
            return False
        return not self._models.known_name(tensor) and not self._lineage.is_counted(tensor)

    def _batch_norm(self, original: Original, *args: Any) -> torch.Tensor:
        session = self._session
        values, uses_batch = args[0], args[5]
        if not uses_batch or not session.observing:
            return original(*args)
        event = self._describe_norm(len(values))
        session.emit(event)
        if self._normalise_by_shard and session.changes.shard_statistics:
            return self._normalise_by_shard(event.key, original, *args)
        return original(*args)

    def _describe_norm(self, num_rows: int) -> Normalise:
        session = self._session
        key, name = "", "batch_norm"
        sites = [session.sites.here()]
        is_layer = False
        if self._entries:
            entry = self._entries[-1]
            key, name = entry.key, entry.name
            is_layer = compat.is_batch_norm(entry.module())
            if is_layer:
                sites.insert(0, entry.site)
        return Normalise(session.step, key, name, num_rows, tuple(filter(None, sites)), session.tower, is_layer)
