"""Sees each collective on its way to the backend, at no cost to any other op."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from samestep.probes.sites import Sites
from samestep.probes.torch import c10d, compat
from samestep.probes.torch.collective_ops import TRANSFERS, kind_of, sent_tensors
from samestep.probes.torch.tensors import dtype_name
from samestep.recording.events import Collective
from samestep.watching.measure import Measure, Reduction
from samestep.watching.torch.scan import scan
from samestep.watching.torch.splitting import sends_activations
from samestep.watching.torch.unseen import is_any_capture

NUM_REMEMBERED = 16  # calls: ranks that hang are never further apart
MIN_VERIFIED_SIZE = 2  # a single number is a metric or a flag
MAX_VERIFIED = 4096  # reductions in one step, which bounds the memory of a job that never steps


class Traffic:
    def __init__(
        self,
        sites: Sites,
        measure: Callable[[], Measure],
        guarded: Callable[..., Any],
        found_nan: Callable[[], None],
    ) -> None:
        self._sites = sites
        self._measure = measure
        self._guarded = guarded
        self._found_nan = found_nan
        self._library: Any = None
        self._unsettled: list[Callable[[], None]] = []
        self.in_backward = False
        self.sends_activations = False  # as far as the first step shows
        self.first_wait = math.inf
        self.reset()

    def reset(self) -> None:
        self.num_calls = 0
        self._numbers: dict[str, int] = {}
        self.calls: deque[Collective] = deque(maxlen=NUM_REMEMBERED)
        self._inside = False
        self._work: Any = None

    def install(self) -> None:
        self._library = c10d.intercept_collectives(lambda name: bool(kind_of(name)) or name in TRANSFERS, self._run)

    @property
    def waiting(self) -> bool:
        work = self._work
        return self._inside or (work is not None and not is_any_capture() and not work.is_completed())

    def _run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]) -> Any:
        if self._measure().step == 1 and not self.sends_activations:
            self._guarded(self._look_for_activations, op, compat.op_arguments(op, args, kwargs))
        if compat.op_name(op) in TRANSFERS:
            return call()
        verify = self._guarded(self._enter, op, compat.op_arguments(op, args, kwargs))
        self._inside = True
        try:
            result = call()
        finally:
            self._inside = False
        self._work = work = self._guarded(c10d.work_of, result)
        if verify and self.in_backward:
            self._unsettled.append(lambda: verify(work))
        elif verify:
            self._wait(work)  # the caller would, straight away
            self._guarded(verify, None)
        return result

    def _look_for_activations(self, op: Any, arguments: dict[str, Any]) -> None:
        name = compat.op_name(op)
        if c10d.group_of(arguments["process_group"]).size() > 1:
            self.sends_activations = sends_activations(kind_of(name) or name[:4], sent_tensors(arguments))

    def _enter(self, op: Any, arguments: dict[str, Any]) -> Callable[[Any], None] | None:
        """Notes the call. For a reduction that is to be verified, it returns what does that, given the handle."""
        sent = sent_tensors(arguments)
        call = self._note(kind_of(compat.op_name(op)) or "", arguments, sent)
        if call.kind != "all_reduce" or len(sent) != 1:
            return None
        if call.size < MIN_VERIFIED_SIZE or not sent[0].is_floating_point():
            return None
        self.first_wait = min(self.first_wait, time.perf_counter())
        if sent[0].is_sparse:
            return None
        self._look_for_nan(sent[0])
        awaited = self.in_backward or c10d.is_awaited(arguments)
        if not (self._measure().checked and awaited) or call.members:
            return None
        reduction = c10d.reduction_name(arguments["reduce_op"])
        is_sum = reduction in ("sum", "avg") and c10d.knows_reduction(beneath="samestep.watching")
        return self._verifier(call, sent[0], reduction) if is_sum else None

    def _note(self, kind: str, arguments: dict[str, Any], sent: list[torch.Tensor]) -> Collective:
        group, members = self._describe(c10d.group_of(arguments["process_group"]))
        number = self._numbers[group] = self._numbers.get(group, -1) + 1
        size = sum(tensor.numel() for tensor in sent)
        dtype = dtype_name(sent[0]) if sent else ""
        call = Collective(self._measure().step, group, members, number, kind, size, dtype, self._sites.here())
        self.num_calls += 1
        self.calls.append(call)
        return call

    def _describe(self, group: Any) -> tuple[str, tuple[int, ...]]:
        """With no members if they are all ranks, which would make each message as long as the job is large."""
        is_everyone = group.size() == torch.distributed.get_world_size()
        return c10d.name_of(group), () if is_everyone else tuple(torch.distributed.get_process_group_ranks(group))

    def _look_for_nan(self, tensor: torch.Tensor) -> None:
        """A NaN must be seen before it spreads, so the CPU looks for one at every step."""
        if tensor.is_cpu and not self._measure().sent_nan and not math.isfinite(tensor.sum().item()):
            self._found_nan()

    def _verifier(self, call: Collective, tensor: torch.Tensor, reduction: str) -> Callable[[Any], None]:
        measure = self._measure()
        before = scan([tensor])
        version = compat.version(tensor)

        def verify(work: Any) -> None:
            try:
                self._wait(work)
            except RuntimeError:  # the job's own failure, such as a rank that died. Its own wait raises it too
                return
            untouched = compat.version(tensor) == version  # or a hook has used it since
            if untouched and len(measure.reductions) < MAX_VERIFIED:
                after = scan([tensor])
                measure.reductions.append(
                    Reduction(call.number, call.size, call.dtype, reduction, call.site, before, after)
                )

        return verify

    @staticmethod
    def _wait(work: Any) -> None:
        if work is not None:
            work.wait()

    def settle(self) -> None:
        """Verifies the reductions that ran alongside the backward pass."""
        pending, self._unsettled = self._unsettled, []
        for verify in pending:
            verify()
