"""Records every collective, DDP's own included, as it is entered and when it returns."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samestep.probes.session import Session
from samestep.probes.torch import compat
from samestep.probes.torch.observe.gradients import Gradients
from samestep.probes.torch.observe.models import Models
from samestep.probes.torch.observe.path import Path
from samestep.probes.torch.tensors import dtype_name, tensors_in, to_array
from samestep.recording.events import Collective, Completed
from samestep.recording.sketch import checksum
from samestep.recording.store import digest

KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reduce_scatter": "reduce_scatter",
    "broadcast": "broadcast",
    "barrier": "barrier",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
}
SENT = ("tensors", "input_tensors", "input_tensor", "inputs", "input_list", "input")


def kind_of(op_name: str) -> str | None:
    return next((kind for word, kind in KINDS.items() if word in op_name), None)


class Collectives:
    def __init__(self, session: Session, models: Models, gradients: Gradients, path: Path) -> None:
        self._session = session
        self._models = models
        self._gradients = gradients
        self._path = path
        self._numbers: Counter[str] = Counter()
        # A gloo group that is freed waits for its threads while holding the GIL, which they need to let go of our mode.
        self._kept_alive: dict[str, Any] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        session = self._session
        kind = kind_of(compat.op_name(op))
        if kind is None:  # send and recv pair up freely, so they are not numbered
            return call()
        arguments = compat.op_arguments(op, args, kwargs)
        group, members = compat.describe_group(arguments["process_group"])
        sent = tensors_in(next((arguments[key] for key in SENT if key in arguments), []))
        self._kept_alive[group] = arguments["process_group"]
        number = self._numbers[group]
        self._numbers[group] += 1
        verified = session.observing and len(sent) == 1 and sent[0].layout == torch.strided and len(members) > 1
        sum_before, digest_before = None, ""
        if verified and kind == "all_reduce":
            sum_before = _checksum(sent[0])
        elif verified and kind in ("broadcast", "all_gather"):
            digest_before = digest(to_array(sent[0]))
        if session.in_backward and sent and sent[0].numel() > 1:
            self._gradients.note_precision(sent[0])
        if session.in_optimizer and "reduce" in kind and sent and sent[0].numel() > 1 and len(members) > 1:
            self._gradients.optimizer_reduces = True
        carries_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sent)
        session.emit(
            Collective(
                session.step,
                group,
                members,
                number,
                kind,
                size=sum(tensor.numel() for tensor in sent),
                dtype=dtype_name(sent[0]) if sent else "",
                site=session.sites.here(),
                subject=self._subject(sent),
                reduction=compat.reduction_name(arguments["reduce_op"]) if "reduce_op" in arguments else "",
                checksum=sum_before,
                digest=digest_before,
                drops_gradient=carries_gradient and kind in ("all_gather", "all_reduce"),
                path=self._path.take(),
                in_backward=session.in_backward,
                equal_sizes=kind == "all_gather" and len({t.numel() for t in tensors_in(args[0])}) == 1,
            )
        )
        # Waiting here, even for an asynchronous call, puts a hung rank at the line that hangs.
        session.in_collective = True
        result = call()
        if (work := compat.work_of(result)) is not None:
            work.wait()
        received = tensors_in(args[0]) if verified and (sum_before is not None or digest_before) else []
        if kind == "all_gather" and len(received) == 1:
            digests = tuple(map(digest, np.split(to_array(received[0]).reshape(-1), len(members))))
        else:
            digests = tuple(digest(to_array(tensor)) for tensor in received)
        session.emit(
            Completed(session.step, group, number, None if sum_before is None else _checksum(sent[0]), digests)
        )
        session.in_collective = False
        return result

    def _subject(self, sent: list[torch.Tensor]) -> str:
        if len(sent) != 1 or self._session.in_backward or not self._session.observing:
            return ""
        address, size = compat.address(sent[0]), sent[0].numel()
        with compat.unobserved():
            for name, tensor in self._models.all_tensors():
                for held in (tensor, tensor.grad if tensor.is_leaf else None):
                    if held is not None and held.numel() == size and compat.address(held) == address:
                        return name
        return ""


def _checksum(tensor: torch.Tensor) -> np.ndarray | None:
    return None if tensor.is_complex() else checksum(to_array(tensor), dtype_name(tensor))
