"""Sums gradients over the ranks in buckets, while the backward pass is still running."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from samestep.towers import collectives
from samestep.towers.trailer import Totals, Trailer

# DistributedDataParallel's defaults. The first is small, so that sending begins early in the backward pass.
BUCKET_BYTES = 25 << 20
FIRST_BUCKET_BYTES = 1 << 20


def wide_dtype(parameter: torch.Tensor) -> torch.dtype:
    """Half-precision gradients are summed in float32."""
    return torch.promote_types(parameter.dtype, torch.float32)


def views_into(flat: torch.Tensor, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """A view for each parameter, laid out as it is, so that channels-last models keep their fast optimizers."""
    pieces = flat[: sum(p.numel() for p in parameters)].split([p.numel() for p in parameters])
    return [
        piece.as_strided(p.shape, torch.empty_like(p, device="meta").stride()) for piece, p in zip(pieces, parameters)
    ]


def flat_norm(flat: torch.Tensor) -> torch.Tensor:
    # On the CPU, a dot product is several times faster than a norm.
    return (torch.vdot(flat, flat).real.sqrt() if flat.is_cpu else torch.linalg.vector_norm(flat)).double()


@dataclass
class Bucket:
    parameters: list[torch.Tensor]
    sent: torch.Tensor
    flat: torch.Tensor  # the gradients' part of what is sent
    views: list[torch.Tensor]
    num_waiting: int = 0

    @staticmethod
    def allocate(parameters: list[torch.Tensor], extra_size: int = 0) -> "Bucket":
        size = sum(parameter.numel() for parameter in parameters)
        sent = parameters[0].new_zeros(size + extra_size, dtype=wide_dtype(parameters[0]))
        flat = sent[:size]
        return Bucket(parameters, sent, flat, views_into(flat, parameters))


def _partition(parameters: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The parameters of each bucket. A bucket holds one dtype."""
    groups: list[list[torch.Tensor]] = []
    num_bytes = 0
    for parameter in parameters:
        limit = FIRST_BUCKET_BYTES if len(groups) == 1 else BUCKET_BYTES
        if not groups or num_bytes >= limit or wide_dtype(parameter) != wide_dtype(groups[-1][0]):
            groups.append([])
            num_bytes = 0
        groups[-1].append(parameter)
        num_bytes += parameter.numel() * parameter.element_size()
    return groups


class Buckets:
    """Buckets start in one fixed order, so ranks that leave different parameters unused still agree."""

    def __init__(self, parameters: list[torch.Tensor], group: Any) -> None:
        self.parameters = parameters
        self._group = group
        self._trailer = Trailer(collectives.world_size(), len(parameters))
        # In reverse is about the order in which the gradients are ready.
        *earlier, last = _partition(reversed(parameters))
        self._buckets = [*map(Bucket.allocate, earlier), Bucket.allocate(last, extra_size=self._trailer.size)]
        self._bucket_of = {id(p): bucket for bucket in self._buckets for p in bucket.parameters}
        views = {id(p): view for bucket in self._buckets for p, view in zip(bucket.parameters, bucket.views)}
        self.views = [views[id(parameter)] for parameter in parameters]
        self._hooks = [parameter.register_post_accumulate_grad_hook(self._ready) for parameter in parameters]
        self._overlapping = False
        self.begin()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin(self) -> None:
        self._overlapping = False
        self._seen: set[int] = set()
        self._norms: list[torch.Tensor] = []
        self._pending: list[Any] = []
        self._used: set[int] = set()
        for bucket in self._buckets:
            bucket.num_waiting = len(bucket.parameters)

    def before_last_backward(self) -> None:
        self._overlapping = True

    def _ready(self, parameter: torch.Tensor) -> None:
        if not self._overlapping:
            return
        if id(parameter) in self._seen:
            raise RuntimeError("a parameter got two gradients in one pass: give checkpoint() use_reentrant=False")
        self._seen.add(id(parameter))
        self._bucket_of[id(parameter)].num_waiting -= 1
        # The last bucket waits for the trailer. Its gradients are the last to be ready anyway.
        while len(self._norms) < len(self._buckets) - 1 and not self._buckets[len(self._norms)].num_waiting:
            self._send(self._fill(self._buckets[len(self._norms)]))

    @torch.no_grad()
    def _fill(self, bucket: Bucket) -> Bucket:
        views, gradients = [], []
        for parameter, view in zip(bucket.parameters, bucket.views):
            if parameter.grad is None:
                view.zero_()
                continue
            views.append(view)
            gradients.append(parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad)
            self._used.add(id(parameter))
            parameter.grad = None
        if views:
            torch._foreach_copy_(views, gradients)
        self._norms.append(flat_norm(bucket.flat))
        return bucket

    def _send(self, bucket: Bucket) -> None:
        if collectives.world_size() > 1:
            self._pending.append(dist.all_reduce(bucket.sent, group=self._group, async_op=True))

    def end_tower(self, tower: int, sum_and_count: torch.Tensor) -> None:
        self._overlapping = False
        for bucket in self._buckets[len(self._norms) : -1]:
            self._send(self._fill(bucket))
        last = self._fill(self._buckets[-1])
        figures = torch.cat([sum_and_count, torch.stack(self._norms).norm()[None]])
        self._trailer.write(
            last.sent[-self._trailer.size :], tower, figures, [id(p) in self._used for p in self.parameters]
        )
        self._send(last)

    def finish(self) -> tuple[list[torch.Tensor], Totals]:
        """The sums over all ranks, as flat tensors that `views` look into, and every tower's figures."""
        for work in self._pending:
            work.wait()
        flats = [bucket.flat for bucket in self._buckets]
        norm = torch.stack([flat_norm(flat) for flat in flats]).norm()
        return flats, self._trailer.read(self._buckets[-1].sent[-self._trailer.size :], norm)
