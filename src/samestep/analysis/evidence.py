"""Everything that the rules may look at: the recordings, what follows from them, and what the experiments found."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from samestep.analysis import batch_sizes, divergence, fit, moves, replicas, samples, updates
from samestep.analysis.agreement import Agreement
from samestep.analysis.batch_sizes import BatchSizes
from samestep.analysis.comparison import Comparison
from samestep.analysis.divergence import Divergence, Pair
from samestep.analysis.gradients import Gap
from samestep.analysis.shards import Keyed, Shards
from samestep.analysis.split import Split
from samestep.analysis.user_code import UserCode
from samestep.recording.events import Backward, Landmark, Setting, Site, Update, Value
from samestep.recording.reader import Process, Recording


@dataclass(frozen=True)
class WhatIf:
    """What a run with one suspected cause removed did to the first step that differed."""

    step: int
    before: float
    after: float
    closed: bool  # no difference is left
    names: list[str]  # the tensors that differed before
    factor: float = 1.0  # what the gradient is still too large by, if it closed only once that was divided out


@dataclass(frozen=True)
class Controls:
    """What the runs that test the reference itself have shown."""

    joins_hold: bool | None = None  # the gradient stays as it is when the shards are joined last first
    rewrites_hold: bool = True  # if not, the gap closes without a rewrite that may yet be right
    open_doubt: str = ""  # why agreement would prove nothing: a control that `same` needs gave no answer


@dataclass(frozen=True)
class Evidence:
    agreement: Agreement
    reference: Recording  # as it first ran. It has no ranks until then
    comparison: Comparison
    controls: Controls = field(default_factory=Controls)
    divergence: Divergence | None = None
    results: Mapping[Hashable, object] = field(default_factory=dict)  # by experiment
    unfinished: bool = False  # the check ended before its experiments did
    stalled: bool = False  # the ranks were given time, and stayed where they were
    can_resume: bool = False  # the user gave a command that does
    code: UserCode = field(default_factory=UserCode)

    @staticmethod
    def of(
        ranks: Recording, reference: Recording | None = None, *, watched: bool = False, stalled: bool = False
    ) -> "Evidence":
        reference = reference or Recording()
        return Evidence(Agreement(ranks, watched), reference, Comparison(ranks, ranks, reference), stalled=stalled)

    # The ranks.

    @property
    def recording(self) -> Recording:
        return self.agreement.ranks

    @cached_property
    def ranks(self) -> list[Process]:
        return self.recording.ranks

    @property
    def first(self) -> Process:
        return self.ranks[0]

    @property
    def world_size(self) -> int:
        return len(self.ranks)

    @property
    def all_ranks(self) -> tuple[int, ...]:
        return tuple(range(self.world_size))

    @property
    def watched(self) -> bool:
        return self.agreement.watched

    @property
    def follows_outputs(self) -> bool:
        """Whether the probes record what is scored and saved. Those for TensorFlow do not."""
        return self.first.start.machine.get("framework", "").startswith("torch")

    @property
    def split(self) -> Split:
        return self.agreement.split

    @property
    def readers(self) -> list[Process]:
        """One process for each shard of the data. They are the ranks, unless several work on one shard."""
        return self.split.readers

    def rank_of(self, reader: int) -> int:
        return self.split.groups[reader][0]

    @property
    def shards(self) -> Shards:
        return Shards(self.readers)

    def values_at(self, step: int, *moments: str) -> dict[str, Value]:
        """Each tensor, from the first rank that has it."""
        by_rank = (replicas.values_at(rank, step, *moments) for rank in reversed(self.ranks))
        return {name: value for values in by_rank for name, value in values.items()}

    @cached_property
    def first_epoch(self) -> list[samples.Pass]:
        return samples.first_epoch(self.readers)

    def setting(self, name: str) -> str | None:
        """The latest value of a library's option, or None if the installed version lacks it."""
        values = [entry.value for entry in self.first.of(Setting) if entry.name == name]
        return values[-1] if values else None

    def landmark(self, kind: str, until: float = math.inf) -> Site | None:
        """The latest line of this kind up to a step."""
        marks = (mark for mark in reversed(self.first.of(Landmark)) if mark.kind == kind and mark.step <= until)
        return next((mark.site for mark in marks if mark.site), None)

    def backward_site(self, step: int) -> Site | None:
        """In a pipeline, that of the last stage, which has the loss."""
        backward = self.ranks[self.split.loss_rank].last(Backward, step)
        return backward.site if backward else None

    def update_site(self, step: int) -> Site | None:
        update = self.first.last(Update, step)
        return update.site if update else None

    # The ranks beside the first reference.

    @property
    def one(self) -> Process | None:
        """The reference's only rank, as it first ran."""
        return next(iter(self.reference.ranks), None)

    @property
    def one_by_one(self) -> bool:
        """Whether the reference takes the ranks' micro-batches in turn."""
        return self.comparison.baseline_changes.one_by_one

    def side_by_side(self, kind: type[Keyed]) -> Iterator[tuple[list[Keyed], Keyed | None]]:
        return self.shards.side_by_side(kind, self.one)

    @cached_property
    def batch_sizes(self) -> BatchSizes | None:
        if len(self.readers) == 1 < self.world_size and not self.first_epoch:
            rows = sum(samples.first_step_rows(self.first))
            return BatchSizes(rows, rows) if rows else None
        return batch_sizes.of_a_batch(self.readers, self.reference, self.one_by_one)

    @property
    def batch_grows(self) -> bool:
        return self.batch_sizes is not None and self.batch_sizes.differ

    @property
    def batch_growth(self) -> float:
        sizes = self.batch_sizes
        return sizes.on_all_ranks / sizes.on_one_device if sizes and sizes.differ else 1.0

    # The comparison, as the experiments have left it.

    @cached_property
    def compared(self) -> list[Gap]:
        """Every step that can be compared with one device."""
        return [gap for gap in self.comparison.steps if gap.step < self.agreement.sound_until]

    def at_step(self, step: int) -> Gap | None:
        return next((gap for gap in self.compared if gap.step == step), None)

    @cached_property
    def gaps(self) -> list[Gap]:
        """The steps whose gradients differ. A gap that the update makes good, as averaging weights does, is none."""
        return [] if self.made_good else self._differing

    @cached_property
    def made_good(self) -> bool:
        return moves.make_good(self.comparison, self._differing)

    @cached_property
    def updates(self) -> updates.Judged:
        """Of the runs as they first were, unless it took an experiment to make their gradients agree."""
        latest, until = self.comparison, self.agreement.sound_until
        if latest.candidate is self.recording and latest.baseline is self.reference:
            return updates.judge(latest, until, self.batch_growth)
        first = replace(latest, source=self.recording, candidate=self.recording, baseline=self.reference)
        if latest.baseline is not self.reference:
            first = replace(first, nudged=())
        judged = updates.judge(first, until, self.batch_growth)
        is_shrunk = latest.baseline_changes.gradient_factor != 1  # such a run hardly moves its weights
        if judged.cut_short != updates.GRADIENTS_DIFFER or judged.proved or is_shrunk:
            return judged
        return updates.judge(latest, until, self.batch_growth)

    @cached_property
    def _differing(self) -> list[Gap]:
        found = [gap for gap in self.compared if gap.names and gap.step < self.agreement.finite_until]
        nan_step = self.agreement.non_finite_step
        if self.one and replicas.first_non_finite_in(self.one) == nan_step:
            return found
        return [gap for gap in found if gap.step != nan_step]  # a symptom of the ranks' own NaN

    @property
    def what_ifs(self) -> list[WhatIf]:
        return [result for result in self.results.values() if isinstance(result, WhatIf)]

    def confirms(self, what_if: WhatIf) -> bool:
        """Whether it closed the gap: alone, with the other what-ifs, or but for the weights on the shards."""
        return what_if.closed or not self.gaps or fit.reweigh(self.gaps[0]) is not None

    def op_pairs(self, step: int) -> list[Pair]:
        """The baseline's recorded ops, each with its counterparts."""
        one = self.comparison.one
        return list(divergence.pair_up(self.comparison.candidate, one, step).values()) if one else []

    def divergence_at(self, step: int) -> Divergence | None:
        return self.divergence if self.divergence and self.divergence.step == step else None
