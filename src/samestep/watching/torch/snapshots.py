"""Decides before each update whether this step is to be kept for `samestep replay`, and writes this rank's part."""

import math
import os
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from samestep.engines.protocol import Engine
from samestep.probes.sites import Sites
from samestep.probes.torch import compat, placing, step_state
from samestep.probes.torch.batches import batch_tensors, map_batch
from samestep.recording import snapshot_folder
from samestep.recording.snapshot_folder import NON_FINITE, STATE_FILE, STEP_FILE, Part
from samestep.watching.commands import of_this_process
from samestep.watching.messages import Saved
from samestep.watching.settings import Settings
from samestep.watching.torch.current_step import CurrentStep, Inputs
from samestep.watching.torch.link import Link
from samestep.watching.torch.scan import dense

GIGABYTE = 1e9
RESERVE_BYTES = 1 << 30  # of the disk, left for the job's own files
MAX_OVERFLOWS = 4  # steps that a loss scaler skipped, kept in case another rank's loss was not finite


class Update(NamedTuple):
    step: int
    engine: Engine
    optimizer: int  # its place among those that the script made
    first_step: int
    num_optimizers: int
    loss_scaled: bool


class NotWritten(Exception):
    pass


class Snapshots:
    def __init__(self, settings: Settings, sites: Sites, current: CurrentStep) -> None:
        self._settings = settings
        self._sites = sites
        self._current = current
        self._overflows: deque[tuple[dict[str, Any], Inputs, dict[str, Any]]] = deque(maxlen=MAX_OVERFLOWS)
        self._poisoned_at: int | None = None  # the step in which a buffer stopped being finite
        self._has_non_finite = False
        self._has_loss_only = False  # a step whose loss was not finite, though its gradient was

    def before_update(self, update: Update, link: Link, sent_nan: bool) -> bool:
        """Says whether this is the step at which a NaN or Inf began. On a GPU it waits for the backward pass."""
        if order := link.take_snapshot_order(update.step):
            self._follow(order.step, order.cause, update, link)
        if self._has_non_finite:
            return False
        inputs = self._current.inputs
        gradients = [parameter.grad for parameter in update.engine.parameters() if parameter.grad is not None]
        buffers = [buffer for place in inputs.buffers if (buffer := place.buffer()) is not None]
        if _are_finite([*gradients, *inputs.losses, *buffers]):
            return False
        if self._is_fault(update, gradients, sent_nan):
            self._keep_fault(update, link, in_gradient=not _are_finite(gradients))
            return True
        if self._poisoned_at is None and _poisons_a_buffer(inputs):
            self._poisoned_at = update.step
            self._write(update, NON_FINITE, link)
        elif update.loss_scaled:
            figures = {name: value for name, value in update._asdict().items() if name != "engine"}  # it may be freed
            self._overflows.append((figures, inputs, self._current.batches_as_saved()))
        return False

    def _keep_fault(self, update: Update, link: Link, in_gradient: bool) -> None:
        is_new = in_gradient or not self._has_loss_only
        self._has_non_finite = in_gradient
        self._has_loss_only |= not in_gradient
        if is_new and self._poisoned_at != update.step - 1:  # or it began there
            self._write(update, NON_FINITE, link)

    def _is_fault(self, update: Update, gradients: list[torch.Tensor], sent_nan: bool) -> bool:
        """Not where a loss scaler overflows, or where the script has dropped the NaN."""
        losses = self._current.inputs.losses
        if update.loss_scaled:
            return not _are_finite(losses)
        return not _are_finite(gradients) or not (sent_nan or _are_finite(losses[-1:]))

    def _follow(self, step: int, cause: str, update: Update, link: Link) -> None:
        if cause != NON_FINITE and step == update.step:
            self._write(update, cause, link)
        for figures, inputs, batches in self._overflows:
            skipped = update._replace(**figures)
            if cause == NON_FINITE and skipped.step == step:  # the weights have moved on, but another rank has them
                self._save(skipped, cause, link, inputs, lambda: {STEP_FILE: _step(inputs, batches, {})})  # noqa: B023

    def _write(self, update: Update, cause: str, link: Link) -> None:
        inputs = self._current.inputs

        def contents() -> dict[str, Any]:
            step = _step(inputs, self._current.batches_as_saved(), self._variables())
            return {STEP_FILE: step, STATE_FILE: _state(update, inputs)}

        self._save(update, cause, link, inputs, contents)

    def _save(
        self, update: Update, cause: str, link: Link, inputs: Inputs, contents: Callable[[], dict[str, Any]]
    ) -> None:
        with link.writing():
            folder = Path(self._settings.log).with_name(f"samestep-snapshot-{link.run_name()}-step-{update.step}")
            if not folder.parent.is_dir() or Path(self._settings.log).is_char_device():
                folder = Path.cwd() / folder.name
            try:
                files = contents()
                self._require_room(folder, files, link.world_size)
                writers = {name: partial(_save_file, content) for name, content in files.items()}
                snapshot_folder.write(folder, self._part(update, cause, link, inputs), writers)
                link.saved = Saved(update.step, cause, str(folder))
            except Exception as error:  # such as a batch that cannot be pickled. It costs only the snapshot
                link.saved = Saved(update.step, cause, problem=str(error) or repr(error))

    def _require_room(self, folder: Path, files: dict[str, Any], world_size: int) -> None:
        size = sum(map(step_state.size_of, batch_tensors(files)))
        if size > self._settings.snapshot_gb * GIGABYTE:
            limit = f"{self._settings.snapshot_gb:g} GB, which --snapshot-gb sets"
            raise NotWritten(f"a rank's part takes {size / GIGABYTE:.3g} GB, and the limit is {limit}")
        # The ranks may share the disk, and write at once.
        if (free := shutil.disk_usage(folder.parent).free) < size * world_size + RESERVE_BYTES:
            raise NotWritten(f"only {free / GIGABYTE:.3g} GB are free in {folder.parent}")

    def _variables(self) -> dict[str, Any]:
        """Tensors only where no loader gives the data."""
        found: dict[str, Any] = {}
        for scope, _, variables in step_state.scopes(self._sites):
            for key, value in list(variables.items()):
                if step_state.is_number(value):
                    found[f"{scope}:{key}"] = value
                elif not self._current.batches and not key.startswith("__"):
                    found.update(step_state.variable_tensors(f"{scope}:{key}", value))
        return found

    def _part(self, update: Update, cause: str, link: Link, inputs: Inputs) -> Part:
        parameters = update.engine.parameters()
        return Part(
            update.step,
            link.rank,
            link.world_size,
            cause,
            self._settings.command or of_this_process(link.world_size),
            self._settings.working_folder or os.getcwd(),
            step_state.device_of(parameters[0]),
            f"torch {torch.__version__}",
            [str(loss.item()) for loss in inputs.losses],
            update.optimizer,
            update.first_step,
            update.num_optimizers,
            update.loss_scaled,
            compiled=compat.has_compiled(),
            sharded=any(placing.piece_of(parameter) for parameter in parameters),
            sources=self._sources(),
        )

    def _sources(self) -> dict[str, str]:
        paths = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
        paths.update(frame.f_code.co_filename for frame in self._sites.frames())
        return {
            name: snapshot_folder.file_digest(Path(path))
            for path in paths
            if isinstance(path, str) and (name := self._sites.user_file(path)) and os.path.isfile(path)
        }


def _are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point():
            values = tensor if type(tensor) is torch.Tensor and not tensor.is_sparse else dense(tensor)
            if values.is_floating_point() and values.numel():
                by_device.setdefault(values.device, []).append(values)
    # A total is quick, but may overflow where no value has.
    return all(
        math.isfinite(compat.total_size(group)) or all(tensor.isfinite().all() for tensor in group)
        for group in by_device.values()
    )


def _poisons_a_buffer(inputs: Inputs) -> bool:
    pairs = ((before, place.buffer()) for place, before in inputs.buffers.items())
    return any(now is not None and _are_finite([before]) and not _are_finite([now]) for before, now in pairs)


def _step(inputs: Inputs, batches: dict[str, Any], variables: dict[str, Any]) -> dict[str, Any]:
    def without_the_rest(_: str, tensor: torch.Tensor) -> torch.Tensor:
        """To save a slice would save all the data that it was cut from."""
        return tensor.detach().to("cpu", copy=True)

    entries = [entry.as_saved() for entry in inputs.entries]
    return map_batch(without_the_rest, {"entries": entries, "batches": batches, "variables": variables})


def _state(update: Update, inputs: Inputs) -> dict[str, Any]:
    engine = step_state.by_position(update.engine)
    modules = step_state.all_modules(engine.parameters())
    earlier = {id(place.buffer()): before for place, before in inputs.buffers.items()}
    tensors = step_state.all_tensors(modules, engine.parameters())
    state = {
        "tensors": {name: earlier.get(id(tensor), tensor) for name, tensor in tensors.items()},
        "attributes": step_state.attributes(modules),
        "optimizer": {place: dict(slots) for place, slots in engine.state().items()},
        "settings": engine.settings(),
    }
    return map_batch(lambda _, tensor: compat.local(tensor).detach(), state)


def _save_file(content: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        torch.save(content, file)
