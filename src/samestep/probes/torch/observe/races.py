"""Follows the tensors of each asynchronous collective until the script has waited for it.

The probe for collectives lets each finish at once, so a race never shows in the values. It shows in the order of calls.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samestep.probes.patch import Original, Patch
from samestep.probes.session import Session
from samestep.probes.sites import called_by
from samestep.probes.torch import c10d, compat
from samestep.probes.torch.tensors import tensors_in
from samestep.recording.events import Collective, Race

CALLS = (
    "all_reduce all_reduce_coalesced reduce broadcast all_gather all_gather_into_tensor all_gather_single gather "
    "scatter reduce_scatter reduce_scatter_tensor reduce_scatter_single all_to_all all_to_all_single barrier"
).split()
WAITS = ("wait", "synchronize", "result", "is_completed")
TOUCH_NO_VALUES = {"record_stream", "is_pinned", "is_same_size", "_unsafe_view", "set_", "squeeze_", "unsqueeze_"}
TOUCH_SOME_VALUES = ("index", "_index", "gather", "scatter", "embedding", "masked", "take", "put")
THROUGH_FUTURES = "races on collectives that the script waits for through a future"


class Span(NamedTuple):
    """The bytes from a tensor's first value to its last."""

    storage: Any
    start: int
    stop: int
    is_dense: bool  # all of them are the tensor's

    def holds(self, other: "Span") -> bool:
        return self.is_dense and self.storage == other.storage and self.start <= other.start < other.stop <= self.stop

    def meets(self, other: "Span") -> bool:
        """Only if they share a value for certain."""
        if self.is_dense and other.is_dense:
            return self.storage == other.storage and max(self.start, other.start) < min(self.stop, other.stop)
        return self.holds(other) or other.holds(self)


@dataclass(eq=False)
class InFlight:
    entered: Collective
    read: list[Span]
    written: list[Span]
    work: Callable[[], Any] = lambda: None  # a weak reference to its handle


class Races:
    def __init__(self, session: Session, on_gpus: Callable[[], bool]) -> None:
        self._session = session
        self._on_gpus = on_gpus
        self._call = threading.local()  # `entered` lists the collectives of the script's call that is under way
        self._reported: set[tuple[str, str]] = set()
        self.in_flight: list[InFlight] = []
        session.at_step_end.append(self._forget_freed)

    def patches(self) -> list[Patch]:
        for name in WAITS:
            c10d.before_method_of_work(name, self._waited)
        c10d.before_method_of_work("get_future", self._left_to_a_future)
        return [
            *(Patch("torch.distributed", name, self._start, optional=True) for name in CALLS),
            *(Patch("torch", f"Tensor.{name}", self._hand_to_python) for name in ("tolist", "numpy")),
            Patch("torch.distributed", "destroy_process_group", self._wait_for_all),
            Patch("torch.cuda", "synchronize", self._wait_for_all),
            Patch("torch.accelerator", "synchronize", self._wait_for_all, optional=True),
        ]

    def _start(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if called_by("torch") or self._session.muted:  # torch's own wrappers wait in ways that Python cannot see
            return original(*args, **kwargs)
        started: list[InFlight] = []
        self._call.entered = started
        try:
            work = original(*args, **kwargs)
        finally:
            self._call.entered = None
        self.in_flight += started
        for entry in started:
            if work is None:
                self._finished(entry)
            elif isinstance(work, torch.Future):
                self._session.note("unchecked", THROUGH_FUTURES)
                self._finished(entry)
            else:
                entry.work = weakref.ref(work)
        return work

    def entered(self, entered: Collective, read: list[torch.Tensor], written: list[torch.Tensor]) -> None:
        """Any collective, torch's own too."""
        started = getattr(self._call, "entered", None)
        if len(entered.members) < 2 or (started is None and not self.in_flight):
            return
        entry = InFlight(entered, _spans(read), _spans(written))
        for earlier in list(self.in_flight):
            if not self._runs_after(entry, earlier):
                self._compare(earlier, entered.kind, entry.read, entry.written, Span.meets)
        if started is not None:
            started.append(entry)
        else:
            self._finished(entry)

    def used(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name = compat.op_name(op)
        if op.is_view or name in TOUCH_NO_VALUES or name.endswith("_like") or name.startswith("new_"):
            return
        read = _spans(tensors_in((args, kwargs)))
        written = _spans(tensors_in(compat.written_arguments(op, args, kwargs)))
        conflict = Span.holds if name.startswith(TOUCH_SOME_VALUES) else Span.meets
        for earlier in list(self.in_flight):
            self._compare(earlier, name, read, written, conflict)

    def _hand_to_python(self, original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """These methods read the values with no op."""
        if self.in_flight and compat.is_observed():
            for earlier in list(self.in_flight):
                self._compare(earlier, original.__name__, _spans([tensor]), [], Span.meets)
        return original(tensor, *args, **kwargs)

    def _compare(
        self, earlier: InFlight, op: str, read: list[Span], written: list[Span], conflict: Callable[[Span, Span], bool]
    ) -> None:
        writes = any(conflict(held, span) for held in earlier.read + earlier.written for span in written)
        if not writes and not any(conflict(held, span) for held in earlier.written for span in read):
            return
        session, entered = self._session, earlier.entered
        site = session.sites.here()
        if (lines := (str(entered.site), str(site))) not in self._reported:
            self._reported.add(lines)
            session.emit(Race(session.step, entered.kind, entered.site, op, site, writes, entered.subject))

    def _runs_after(self, later: InFlight, earlier: InFlight) -> bool:
        """NCCL keeps a group's collectives in order. gloo runs them side by side, but for a barrier."""
        one, other = later.entered, earlier.entered
        return one.group == other.group and one.number > other.number and (self._on_gpus() or one.kind == "barrier")

    def _finished(self, done: InFlight) -> None:
        self.in_flight = [entry for entry in self.in_flight if entry is not done and not self._runs_after(done, entry)]

    def _waited(self, work: Any) -> None:
        for entry in [entry for entry in self.in_flight if entry.work() is work]:
            self._finished(entry)

    def _left_to_a_future(self, work: Any) -> None:
        # In a backward pass this is a communication hook, whose future DDP waits for.
        if not self._session.in_backward and any(entry.work() is work for entry in self.in_flight):
            self._session.note("unchecked", THROUGH_FUTURES)
        self._waited(work)

    def _wait_for_all(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self.in_flight = []
        return original(*args, **kwargs)

    def _forget_freed(self) -> None:
        self.in_flight = [
            entry for entry in self.in_flight if not all(span.storage.expired() for span in entry.read + entry.written)
        ]


def _spans(tensors: list[torch.Tensor]) -> list[Span]:
    found = []
    with compat.unobserved():
        for tensor in map(compat.local, tensors):
            if (
                tensor.layout != torch.strided
                or tensor.is_nested
                or not compat.has_values(tensor)
                or not tensor.numel()
            ):
                continue
            length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
            first, width = int(tensor.storage_offset()), tensor.element_size()
            storage = compat.storage_key(tensor)
            found.append(Span(storage, first * width, (first + length) * width, length == tensor.numel()))
    return found
