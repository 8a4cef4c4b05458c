"""Sums the towers' gradients in one fixed binary tree, so that the bits do not depend on who adds what."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from samestep.towers import collectives
from samestep.towers.batches import share
from samestep.towers.buckets import flat_norm, views_into, wide_dtype
from samestep.towers.trailer import Totals, Trailer


def halves(node: range) -> tuple[range, range]:
    """A node of the tree is a run of towers. Its left child is the largest power of two that is shorter."""
    middle = 2 ** ((len(node) - 1).bit_length() - 1)
    return node[:middle], node[middle:]


def subtrees(node: range, own: range) -> Iterator[range]:
    """The largest nodes that lie wholly within a rank's towers, left to right."""
    if own.start <= node.start and node.stop <= own.stop:
        yield node
    elif own.start < node.stop and node.start < own.stop:
        for half in halves(node):
            yield from subtrees(half, own)


def add_up(node: range, known: dict[range, torch.Tensor], spare: Callable[[torch.Tensor], None]) -> bool:
    """Replaces every pair of known siblings below `node` by their sum. Says whether `node` itself is known."""
    if node not in known and len(node) > 1:
        left, right = halves(node)
        left_known = add_up(left, known, spare)
        right_known = add_up(right, known, spare)
        if left_known and right_known:
            known[node] = known.pop(left).add_(known[right])
            spare(known.pop(right))
    return node in known


class Tree:
    def __init__(self, parameters: list[torch.Tensor], num_towers: int) -> None:
        dtypes = {wide_dtype(parameter) for parameter in parameters}
        if len(dtypes) > 1:
            raise ValueError(f"with towers={num_towers}, all parameters must be summed in one type, not {dtypes}")
        self.parameters = parameters
        self._root = range(num_towers)
        self._num_ranks = collectives.world_size()
        self._size = sum(parameter.numel() for parameter in parameters)
        self._trailer = Trailer(num_towers, len(parameters))
        self._trailer_space = slice(self._size, self._size + self._trailer.size)
        self._chunk = math.ceil(self._trailer_space.stop / self._num_ranks)
        self._total = parameters[0].new_zeros(self._chunk * self._num_ranks, dtype=dtypes.pop())
        self.views = views_into(self._total, parameters)
        self._views: dict[int, list[torch.Tensor]] = {}
        self._spare: list[torch.Tensor] = []
        self._known: dict[range, torch.Tensor] = {}

    def close(self) -> None:
        self._spare.clear()

    def begin(self) -> None:
        self._spare += self._known.values()
        self._known.clear()

    def before_last_backward(self) -> None:
        """The tree's order is fixed, so nothing can start early."""

    @torch.no_grad()
    def end_tower(self, tower: int, sum_and_count: torch.Tensor) -> None:
        """Takes a tower's gradient into the tree."""
        flat = self._spare.pop() if self._spare else torch.zeros_like(self._total)
        if id(flat) not in self._views:
            self._views[id(flat)] = views_into(flat, self.parameters)
        used = [parameter.grad is not None for parameter in self.parameters]
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in self.parameters]
        torch._foreach_copy_(self._views[id(flat)], gradients)
        for parameter in self.parameters:
            parameter.grad = None
        self._trailer.write(
            flat[self._trailer_space], tower, torch.cat([sum_and_count, flat_norm(flat[: self._size])[None]]), used
        )
        self._known[range(tower, tower + 1)] = flat
        add_up(self._root, self._known, self._spare.append)

    @torch.no_grad()
    def finish(self) -> tuple[list[torch.Tensor], Totals]:
        """The whole tree's sum, as a flat tensor that `views` look into, and every tower's figures."""
        if self._num_ranks == 1:
            self._total.copy_(self._known[self._root])
        elif self._num_ranks == 2 and share(len(self._root), 2, 0) == halves(self._root)[0]:
            # One addition is left, and it gives the same bits in either order.
            dist.all_reduce(self._total.copy_(next(iter(self._known.values()))))
        else:
            self._exchange()
        gradients = self._total[: self._size]
        return [gradients], self._trailer.read(self._total[self._trailer_space], flat_norm(gradients))

    def _exchange(self) -> None:
        """Each rank gets one slice of every subtree, finishes the tree for that slice, and shares the result."""
        by_rank = [
            list(subtrees(self._root, share(len(self._root), self._num_ranks, r))) for r in range(self._num_ranks)
        ]
        own = [self._known[node].view(self._num_ranks, -1) for node in by_rank[collectives.rank()]]
        outgoing = own[0] if len(own) == 1 else torch.stack(own, dim=1).flatten(0, 1)
        nodes = [node for entry in by_rank for node in entry]
        incoming = self._total.new_empty(len(nodes), self._chunk)
        dist.all_to_all_single(incoming, outgoing, [len(entry) for entry in by_rank], [len(own)] * self._num_ranks)
        slices = dict(zip(nodes, incoming))
        add_up(self._root, slices, lambda tensor: None)
        dist.all_gather(list(self._total.chunk(self._num_ranks)), slices[self._root])
