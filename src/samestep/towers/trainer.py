"""`Towers`: the data-parallel step."""

import math
import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samestep.towers import batches, checkpoint, collectives
from samestep.towers.buckets import Buckets
from samestep.towers.buffers import SavedBuffers
from samestep.towers.coupling import Coupling
from samestep.towers.evaluation import evaluate
from samestep.towers.forward import Forward, Function, add_pair, sum_and_count
from samestep.towers.loader import Loader, Placement, hand_out
from samestep.towers.setup import check_arguments, fix_the_bits
from samestep.towers.skips import Skips
from samestep.towers.trailer import Totals
from samestep.towers.tree import Tree

# For float16. It multiplies a sum, not a mean, so it starts lower than GradScaler's.
FIRST_LOSS_SCALE = 256.0
STEPS_TO_DOUBLE_SCALE = 1000
CLIP_EPSILON = 1e-6  # as in torch.nn.utils.clip_grad_norm_
SHAPES_IN_IDENTITY = 4  # every random draw depends on this, so another value changes a resumed run


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float  # the mean over the global batch
    count: float
    grad_norm: float  # before clipping
    tower_grad_norms: tuple[float, ...]  # of each tower's own mean loss
    skipped: bool  # nothing was updated: a value was not finite, or the count was zero
    non_finite_towers: tuple[int, ...]  # where the NaN or Inf came from


class Towers:
    """Trains `model` on all ranks as one device would train it on the global batch.

    Every rank must make the same calls. `towers` fixes how the batch is cut and summed, which gives the same bits
    on any number of ranks up to it. `micro_batch` limits the samples in one forward pass. Once more than `max_skips`
    steps have been skipped, `step` raises FloatingPointError.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        clip_norm: float | None = None,
        towers: int | None = None,
        micro_batch: int | None = None,
        autocast: torch.dtype | None = None,
        device: torch.device | str | None = None,
        seed: int | None = None,
        max_skips: int | None = None,
    ) -> None:
        check_arguments(model, optimizer, clip_norm, towers, micro_batch, autocast)
        if towers:
            fix_the_bits()
        self.model = model
        self.optimizer = optimizer
        self.clip_norm = clip_norm
        chosen = collectives.join_world(device)
        self.rank = collectives.rank()
        self.world_size = collectives.world_size()
        model.to(chosen)
        for parameter in self._outside_model():
            parameter.data = parameter.data.to(chosen)
        if optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())  # moves the state to its parameter's device
        self.device = self._parameters()[0].device
        self.seed = collectives.from_first_rank(torch.initial_seed) if seed is None else seed
        self.num_steps = 0  # skipped ones included
        self._loss_scale = FIRST_LOSS_SCALE if autocast == torch.float16 else 1.0
        self._num_good_steps = 0
        self._skips = Skips(max_skips, autocast == torch.float16, self.rank == 0)
        num_towers = towers or self.world_size
        placement = Placement(num_towers, batches.share(num_towers, self.world_size, self.rank), fixed=bool(towers))
        self._forward = Forward(model, placement, self.device, micro_batch, autocast)
        # Gradients overlap with the backward collectives of BatchNorm, in a group of their own. NCCL may deadlock
        # with two groups at work, so there they wait until such a pass is over.
        self._over_nccl = self.world_size > 1 and (dist.get_backend() == "nccl" or self.device.type == "cuda")
        self._group = dist.new_group() if self.world_size > 1 and not towers and not self._over_nccl else None
        self._reducer: Buckets | Tree | None = None
        self._loaders: list[Loader] = []
        self._loader_states: list[dict[str, Any]] = []
        self._equal = {id(tensor): tensor for tensor in [*model.parameters(), *self._outside_model()]}
        collectives.copy_from_first_rank([*self._equal.values(), *model.buffers()])
        # Two networks that take turns must not draw the same noise.
        self._identity = [tuple(parameter.shape) for parameter in model.parameters()][:SHAPES_IN_IDENTITY]

    def loader(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        seed: int = 0,
        *,
        drop_last: bool = False,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        **worker_options: Any,
    ) -> Loader:
        """`batch_size` is the global batch. Options such as `num_workers` go to DataLoader."""
        loader = Loader(
            dataset,
            self._forward.placement,
            batch_size,
            shuffle,
            seed,
            drop_last,
            collate_fn,
            worker_options,
            lambda: self.num_steps,
        )
        if self._loader_states:  # a checkpoint was loaded first
            loader.load_state_dict(self._loader_states.pop(0))
        self._loaders.append(loader)
        return loader

    def split(self, batch: Any) -> Any:
        """This rank's rows of a global batch that every rank holds, for loops with no loader."""
        placement = self._forward.placement
        return hand_out(placement.cut(batches.num_rows(batch), lambda rows, _: batches.rows(batch, rows)), placement)

    @staticmethod
    def sum(local: torch.Tensor) -> torch.Tensor:
        """The sum of a tensor over all ranks. Gradients flow back through it."""
        return (Coupling.current or Coupling(local.device)).sum(local)

    @staticmethod
    def gather(local: torch.Tensor) -> torch.Tensor:
        """All ranks' rows, in the order of the global batch. Gradients flow back through it."""
        return (Coupling.current or Coupling(local.device)).gather(local)

    @staticmethod
    def offset(local: torch.Tensor) -> int:
        """Where this rank's rows begin in `gather(local)`."""
        return (Coupling.current or Coupling(local.device)).offset(local)

    def step(self, loss: Function, batch: Any) -> StepResult:
        """One update. `loss(model, batch)` returns a sum over the batch's samples, and the count to divide it by."""
        reducer = self._current_reducer()
        self._clear_gradients()
        buffers = SavedBuffers(self.model)
        self._backward(loss, batch, reducer)
        flats, totals = reducer.finish()
        result = self._judge(totals)
        if result.skipped:
            buffers.restore()
        else:
            if self._forward.placement.fixed:
                buffers.require_unchanged()
            clipping = min(1.0, self.clip_norm / (result.grad_norm + CLIP_EPSILON)) if self.clip_norm else 1.0
            torch._foreach_mul_(flats, clipping / (result.count * self._loss_scale))
            self._update(reducer, totals.used)
        self._clear_gradients()
        self._adjust_loss_scale(overflow=bool(result.non_finite_towers))
        self.num_steps += 1
        if result.skipped:
            self._skips.skipped(self.num_steps, result.non_finite_towers, math.isfinite(result.loss))
        else:
            self._skips.updated()
        return result

    def evaluate(self, metric: Function, loader: Iterable[Any]) -> Any:
        """The mean of a metric over a loader. `metric` returns a sum and its count, or a dict of such pairs."""
        return evaluate(self._forward, metric, loader, self.seed)

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _outside_model(self) -> list[torch.Tensor]:
        inside = set(map(id, self.model.parameters()))
        return [parameter for parameter in self._parameters() if id(parameter) not in inside]

    def _clear_gradients(self) -> None:
        for parameter in self._equal.values():
            parameter.grad = None

    def _current_reducer(self) -> Buckets | Tree:
        """Made again whenever parameters are unfrozen, frozen or added to the optimizer."""
        trained = [parameter for parameter in self._parameters() if parameter.requires_grad]
        if self._reducer is None or list(map(id, trained)) != list(map(id, self._reducer.parameters)):
            if not trained:
                raise ValueError("no parameter of the optimizer requires a gradient")
            added = {id(parameter): parameter for parameter in trained if id(parameter) not in self._equal}
            for parameter in added.values():
                parameter.data = parameter.data.to(self.device)
            collectives.copy_from_first_rank(added.values())
            self._equal.update(added)
            if self._reducer:
                self._reducer.close()
            placement = self._forward.placement
            self._reducer = Tree(trained, placement.num_towers) if placement.fixed else Buckets(trained, self._group)
        return self._reducer

    def _backward(self, loss: Function, batch: Any, reducer: Buckets | Tree) -> None:
        reducer.begin()
        for tower in self._forward.placement.own:
            figures = torch.zeros(2, dtype=torch.float64, device=self.device)
            pieces = self._forward.tower(loss, batch, tower, (self.seed, self._identity, self.num_steps))
            with closing(pieces):
                for piece in pieces:
                    total, count = sum_and_count(piece.result, "loss")
                    if piece.last and not (self._over_nccl and piece.is_coupled):
                        reducer.before_last_backward()
                    if getattr(total, "requires_grad", False):
                        total.backward(torch.full_like(total, self._loss_scale if piece.counts else 0.0))
                    if piece.counts:
                        add_pair(figures, total, count)
            reducer.end_tower(tower, figures)

    def _judge(self, totals: Totals) -> StepResult:
        if min(totals.counts) < 0:
            raise ValueError(f"the loss's count must not be negative; the towers returned {totals.counts}")
        global_count = sum(totals.counts)
        scale = self._loss_scale
        bad = self._non_finite_towers(totals)
        return StepResult(
            loss=sum(totals.sums) / (global_count or 1),
            count=global_count,
            grad_norm=totals.summed_norm / scale / (global_count or 1),
            tower_grad_norms=tuple(norm / scale / (count or 1) for norm, count in zip(totals.norms, totals.counts)),
            skipped=bool(bad) or not global_count,
            non_finite_towers=tuple(bad),
        )

    def _non_finite_towers(self, totals: Totals) -> list[int]:
        rows = zip(totals.sums, totals.counts, totals.norms)
        bad = [tower for tower, row in enumerate(rows) if not all(map(math.isfinite, row))]
        if not bad and not math.isfinite(totals.summed_norm):  # only the sum overflowed
            return [totals.norms.index(max(totals.norms))]
        if len(bad) > 1 and not self._forward.placement.fixed:
            return self._first_to_send_one(bad, totals.sums)
        return bad

    def _first_to_send_one(self, bad: list[int], sums: list[float]) -> list[int]:
        """BatchNorm and the helpers spread a NaN to every rank, so ask who had it first."""
        coupling = self._forward.coupling
        own = torch.tensor([coupling.first_non_finite() if coupling else 0], device=self.device)
        order = {
            tower: (first, math.isfinite(sums[tower])) for tower, first in enumerate(collectives.gather(own).tolist())
        }
        earliest = min(order[tower] for tower in bad)
        return [tower for tower in bad if order[tower] == earliest]

    def _update(self, reducer: Buckets | Tree, used: list[float]) -> None:
        sparse = isinstance(self.optimizer, torch.optim.SparseAdam)
        for parameter, view, anywhere in zip(reducer.parameters, reducer.views, used):
            if anywhere:  # one that no rank used gets no momentum or decay, as on one device
                gradient = view if view.dtype == parameter.dtype else view.to(parameter.dtype)
                parameter.grad = gradient.to_sparse(1) if sparse else gradient
        self.optimizer.step()

    def _adjust_loss_scale(self, overflow: bool) -> None:
        if self._forward.autocast != torch.float16:
            return
        if overflow:
            self._num_good_steps = 0
            self._loss_scale /= 2
            return
        self._num_good_steps += 1
        if self._num_good_steps % STEPS_TO_DOUBLE_SCALE == 0:
            self._loss_scale *= 2

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "outside_model": [parameter.detach() for parameter in self._outside_model()],
            "optimizer": self.optimizer.state_dict(),
            "loaders": [loader.state_dict() for loader in self._loaders],
            "seed": self.seed,
            "num_steps": self.num_steps,
            "loss_scale": (self._loss_scale, self._num_good_steps),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for loader, saved in zip(self._loaders, state["loaders"]):
            loader.load_state_dict(saved)
        self._loader_states = state["loaders"][len(self._loaders) :]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        for parameter, values in zip(self._outside_model(), state["outside_model"], strict=True):
            parameter.detach().copy_(values)
        self.seed = state["seed"]
        self.num_steps = state["num_steps"]
        if self._forward.autocast == torch.float16:
            self._loss_scale, self._num_good_steps = state["loss_scale"]

    def save(self, path: str | os.PathLike[str], **others: Any) -> None:
        """Writes one file, atomically. `others` have a `state_dict`, as a scheduler or another Towers has."""
        states = {name: other.state_dict() for name, other in others.items()}
        checkpoint.save(Path(path), {"towers": self.state_dict(), "others": states})

    def load(self, path: str | os.PathLike[str], **others: Any) -> None:
        """Resumes, on any number of ranks. Loaders go on from the batch after the last one that they gave."""
        state = checkpoint.load(Path(path))
        if missing := set(others) - set(state["others"]):
            raise ValueError(
                f"{path} holds no {missing.pop()}; it was saved with {sorted(state['others']) or 'no others'}"
            )
        self.load_state_dict(state["towers"])
        for name, other in others.items():
            other.load_state_dict(state["others"][name])
