"""Records every collective, DDP's own included, as it is entered and when it returns."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.torch import c10d, compat, flat_parameters
from samestep.probes.torch.activations import joins_slices
from samestep.probes.torch.collective_ops import kind_of, sent_tensors
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.path import Path
from samestep.probes.torch.observe.races import Races
from samestep.probes.torch.tensors import dtype_name, tensors_in, to_array
from samestep.recording.events import HALF_EPSILONS, Collective, Completed
from samestep.recording.sketch import checksum
from samestep.recording.store import digest


class Fingerprint(NamedTuple):
    """Of what a rank sends, to be held against what the ranks receive."""

    checksum: np.ndarray | None = None
    digest: str = ""


class Collectives:
    def __init__(self, session: Session, models: Models, gradients: Gradients, path: Path, races: Races) -> None:
        self._session = session
        self._models = models
        self._gradients = gradients
        self._path = path
        self._races = races
        self._numbers: Counter[str] = Counter()
        # A gloo group that is freed waits for its threads while holding the GIL, which they need to let go of our mode.
        self._kept_alive: dict[str, Any] = {}

    def patches(self) -> list[Patch]:
        return [Patch(*compat.JOIN_COUNT, self._joined, serves="ranks that run out of data inside Join")]

    def _joined(self, original: Original, join: Any) -> int:
        """A rank that ran out of data inside `Join` answers the others' collectives without stepping."""
        num_still_training = original(join)
        if num_still_training:
            self._session.note("unchecked", "steps after a rank ran out of data inside Join")
            self._session.stop()
        return num_still_training

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        session = self._session
        kind = kind_of(compat.op_name(op))
        if kind is None:
            return call()
        arguments = compat.op_arguments(op, args, kwargs)
        sent, received = sent_tensors(arguments), tensors_in(args[0])
        entered = self._describe(kind, arguments, sent, received)
        self._note_gradients(entered, sent)
        self._races.entered(entered, sent, _written(entered, arguments, received, session.rank))
        session.emit(entered)
        # Waiting here, even for an asynchronous call, puts a hung rank at the line that hangs.
        session.in_collective = True
        result = call()
        if (work := c10d.work_of(result)) is not None:
            work.wait()
        _wait_for_gpus([*sent, *received])
        session.emit(_completed(session.step, entered, received))
        session.in_collective = False
        return result

    def run_functional(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        """One of those that return their result, as DTensor's do. It goes through no op that a mode could see."""
        session, name = self._session, compat.op_name(op)
        kind = kind_of(name.replace("all_to_all", "alltoall").replace("all_", "all"))
        arguments = compat.op_arguments(op, args, kwargs)
        if kind is None or "group_name" not in arguments:
            return call()
        group, members = c10d.describe_unboxed(c10d.group_named(arguments["group_name"]))
        sent = tensors_in(args[0])
        entered = Collective(
            session.step,
            group,
            members,
            self._next_number(group),
            kind,
            size=sum(tensor.numel() for tensor in sent),
            dtype=dtype_name(sent[0]),
            site=session.sites.here(),
            reduction=str(arguments.get("reduce_op", "")).lower(),
            path=self._path.take(),
            in_backward=session.in_backward,
            equal_sizes=kind == "all_gather",
            in_forward=bool(session.modules),
            joins_slices=self._joins_slices(sent),
        )
        self._note_gradients(entered, sent)
        session.emit(entered)
        session.in_collective = True
        result = call()
        for tensor in tensors_in(result):
            torch.ops._c10d_functional.wait_tensor(tensor)
        _wait_for_gpus(sent)
        session.emit(Completed(session.step, group, entered.number))
        session.in_collective = False
        return result

    def _joins_slices(self, sent: list[torch.Tensor]) -> bool:
        session = self._session
        with compat.unobserved():
            return bool(session.modules) and session.step == session.first_observed_step and joins_slices(sent)

    def _next_number(self, group: str) -> int:
        self._numbers[group] += 1
        return self._numbers[group] - 1

    def _describe(
        self, kind: str, arguments: dict[str, Any], sent: list[torch.Tensor], received: list[torch.Tensor]
    ) -> Collective:
        session = self._session
        group, members = c10d.describe_group(arguments["process_group"])
        self._kept_alive[group] = arguments["process_group"]
        number = self._next_number(group)
        fingerprint = _fingerprint(kind, sent) if session.observing and len(members) > 1 else Fingerprint()
        carries_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sent)
        return Collective(
            session.step,
            group,
            members,
            number,
            kind,
            size=sum(tensor.numel() for tensor in sent),
            dtype=dtype_name(sent[0]) if sent else "",
            site=session.sites.here(),
            subject=self._subject(sent),
            reduction=c10d.reduction_name(arguments["reduce_op"]) if "reduce_op" in arguments else "",
            checksum=fingerprint.checksum,
            digest=fingerprint.digest,
            drops_gradient=carries_gradient and kind in ("all_gather", "all_reduce"),
            path=self._path.take(),
            in_backward=session.in_backward,
            equal_sizes=kind == "all_gather" and len({tensor.numel() for tensor in received}) == 1,
            in_forward=bool(session.modules),
            joins_slices=self._joins_slices(sent),
        )

    def _note_gradients(self, entered: Collective, sent: list[torch.Tensor]) -> None:
        if not sent or sent[0].numel() <= 1:  # a norm or a flag
            return
        if self._session.in_backward:
            self._gradients.note_precision(sent[0])
        if "reduce" in entered.kind and len(entered.members) > 1:
            self._gradients.reduced_since_backward = True
            self._gradients.optimizer_reduces |= self._session.in_optimizer
            if entered.dtype in HALF_EPSILONS and self._is_reducing_by_hand():
                self._session.note("half", entered.dtype)

    def _is_reducing_by_hand(self) -> bool:
        """Between a backward pass and its update, in a run that may still be repeated in float32."""
        session = self._session
        is_inside = session.in_backward or session.in_optimizer or session.modules
        return session.plan.precision == "ask" and not is_inside and bool(self._gradients.pending())

    def _subject(self, sent: list[torch.Tensor]) -> str:
        if len(sent) != 1 or self._session.in_backward or not self._session.observing:
            return ""
        address = compat.address(sent[0])
        size = sent[0].numel()
        with compat.unobserved():
            for name, tensor in self._models.all_tensors():
                for held in (tensor, tensor.grad if tensor.is_leaf else None):
                    if held is not None and held.numel() == size and compat.address(held) == address:
                        return name
        return ""


def _wait_for_gpus(tensors: list[torch.Tensor]) -> None:
    """NCCL's wait holds up only the GPU's queue, and a synchronous call has no handle at all."""
    for device in {tensor.device for tensor in tensors if tensor.device.type == "cuda"}:
        torch.cuda.current_stream(device).synchronize()


def _written(
    entered: Collective, arguments: dict[str, Any], received: list[torch.Tensor], rank: int
) -> list[torch.Tensor]:
    """A broadcast leaves its source's tensor alone."""
    is_source = entered.kind == "broadcast" and entered.members[arguments.get("root_rank", 0)] == rank
    return [] if is_source else received


def _fingerprint(kind: str, sent: list[torch.Tensor]) -> Fingerprint:
    if len(sent) == 1 and sent[0].layout == torch.strided:
        if kind == "all_reduce":
            return Fingerprint(checksum=_checksum(sent[0]))
        if kind in ("broadcast", "all_gather"):
            return Fingerprint(digest=digest(_values(sent[0])))
    return Fingerprint()


def _completed(step: int, entered: Collective, received: list[torch.Tensor]) -> Completed:
    if entered.checksum is None and not entered.digest:
        return Completed(step, entered.group, entered.number)
    arrays = [_values(tensor) for tensor in received]
    if entered.kind == "all_gather" and len(arrays) == 1:
        arrays = np.split(arrays[0].reshape(-1), len(entered.members))
    total = None if entered.checksum is None else _checksum(received[0])
    return Completed(step, entered.group, entered.number, total, tuple(map(digest, arrays)))


def _values(tensor: torch.Tensor) -> np.ndarray:
    """Memory that NumPy has seen can never be resized, and FSDP1 frees what it has gathered in that way."""
    with compat.unobserved():
        return to_array(tensor.clone() if flat_parameters.in_use() else tensor)


def _checksum(tensor: torch.Tensor) -> np.ndarray | None:
    return None if tensor.is_complex() else checksum(to_array(tensor), dtype_name(tensor))
