"""Everything that the rules may look at: the recordings, and what follows from them directly."""

import math
from dataclasses import dataclass, field
from functools import cached_property

from samestep.analysis import collectives, fit, gradients, replicas, samples
from samestep.analysis.divergence import Parting
from samestep.analysis.gradients import Gap
from samestep.analysis.user_code import UserCode
from samestep.recording.events import (
    FLOAT32_EPSILON,
    Backward,
    Guess,
    Landmark,
    Recomputed,
    Setting,
    Site,
    Sketches,
    Update,
)
from samestep.recording.reader import Process, Recording

UPDATE_AGREEMENT = 2e-3
NEGLIGIBLE_GRADIENT = 1e-3  # below this share of the whole, Adam's update of a tensor follows rounding
REWRITES, JOINS = ("batch-size", "world-size"), ("input", "draw")


@dataclass(frozen=True)
class WhatIf:
    """A run with one suspected cause removed, at the first step that differed."""

    step: int
    before: float
    after: float
    closed: bool  # no difference is left
    names: list[str]  # the tensors that differed before
    factor: float = 1.0  # what the gradient is still too large by, if it closed only once that was divided out


@dataclass(frozen=True)
class Evidence:
    ranks: Recording
    reference: Recording | None = None
    # The pair whose gradients are compared, once what-ifs have replaced the two above.
    compared_ranks: Recording | None = None
    compared_reference: Recording | None = None
    nudged: tuple[Recording, ...] = ()
    what_ifs: dict[str, WhatIf] = field(default_factory=dict)
    parting: Parting | None = None
    traced: Recording | None = None  # the ranks, with every op of the first non-finite step
    recomputed: tuple[Recomputed, ...] = ()
    own_length: Recording | None = None
    # Controls for the reference's guesses.
    joins_hold: bool | None = None  # the gradient stays as it is when the shards are joined last first
    rewrites_hold: bool = True  # if not, the gap closes without a rewrite that may yet be right
    open_doubt: str = ""  # why agreement would prove nothing: a control that `same` needs gave no answer
    first_shard: Recording | None = None  # one device, given the first shard alone
    unchecked: tuple[str, ...] = ()  # experiments that were called for and came to nothing
    interrupted: bool = False
    dealt: bool = False
    tamed: bool = False
    shrunk: bool = False  # the compared gradients were made too small to be clipped
    watched: bool = False  # a few steps of a real run, not all of a short one
    stalled: bool = False  # the ranks were given time, and stayed where they were
    code: UserCode = field(default_factory=UserCode)

    @property
    def world_size(self) -> int:
        return len(self.ranks.ranks)

    @property
    def first(self) -> Process:
        return self.ranks.ranks[0]

    @property
    def one(self) -> Process | None:
        """The reference's only rank, as it first ran."""
        return self.reference.ranks[0] if self.reference and self.reference.ranks else None

    @property
    def pair(self) -> tuple[Recording, Process | None]:
        reference = self.compared_reference
        return self.compared_ranks or self.ranks, reference.ranks[0] if reference else self.one

    @cached_property
    def libraries(self) -> list[str]:
        return self.ranks.notes("library")

    @cached_property
    def mismatch(self) -> collectives.Mismatch | None:
        return collectives.first_mismatch(self.ranks)

    @cached_property
    def skip(self) -> tuple[int, list[int], str] | None:
        return replicas.first_skip(self.ranks)

    @cached_property
    def non_finite_step(self) -> int | None:
        return replicas.first_non_finite(self.ranks)

    @cached_property
    def finite_until(self) -> float:
        """The first step whose gradient holds a NaN or Inf. A loss alone may be skipped, and harms no later step."""
        updates = (update for update in self.ranks.everywhere(Update) if not update.skipped)
        return min((u.step for u in updates if not gradients.is_finite(gradients.own_gradient(u))), default=math.inf)

    @cached_property
    def _drifts(self) -> list[replicas.Drift]:
        # A run that ends before any backward pass may not have got to the wrapper that evens its copies out.
        trained = self.watched or bool(self.ranks.everywhere(Backward)) or bool(self.ranks.everywhere(Update))
        return list(replicas.drifts(self.ranks, *replicas.MOMENTS)) if trained else []

    @cached_property
    def _never_read_apart(self) -> set[str]:
        """The tensors whose copies differ at some step, though never at one that reads them."""
        known = set(replicas.steps(self.ranks))
        finished = [drift for drift in self._drifts if drift.step in known]
        read = {name for drift in finished for name in set(drift.names) - replicas.unread(self.ranks, drift.step)}
        return {name for drift in finished for name in drift.names} - read

    @cached_property
    def _overwritten(self) -> set[str]:
        """Those of them that end up equal."""
        last_apart = {name: drift.step for drift in self._drifts for name in drift.names}
        last_seen = {name: step for step in replicas.steps(self.ranks) for name in replicas.in_use(self.first, step)}
        return {name for name in self._never_read_apart if last_seen.get(name, 0) > last_apart[name]}

    @cached_property
    def unread_start(self) -> replicas.Drift | None:
        """Copies that start apart and stay so, in tensors that training does not read."""
        lasting = self._never_read_apart - self._overwritten
        for drift in self._drifts:
            unread = drift.without(set(drift.names) - lasting)
            if names := replicas.apart_from_the_start(self.ranks, unread):
                return drift.without(set(drift.names) - set(names))
        return None

    def _first_drift(self, harmless: set[str]) -> replicas.Drift | None:
        return next((rest for drift in self._drifts if (rest := drift.without(harmless)).values), None)

    @cached_property
    def drift(self) -> replicas.Drift | None:
        """The first step that the ranks begin from different values, harmless ones aside."""
        return self._first_drift(self._overwritten.union(self.unread_start.names if self.unread_start else ()))

    @cached_property
    def sound_until(self) -> float:
        """The first step at which the ranks are no longer one model taking one step."""
        corruption, drift = collectives.first_corruption(self.ranks), self._first_drift(self._never_read_apart)
        ends = [
            self.mismatch and self.mismatch.step,
            self.skip and self.skip[0],
            drift and drift.step,
            corruption and corruption[0].step,
        ]
        return min((step for step in ends if step), default=math.inf)

    def guesses(self, step: int, *kinds: str) -> list[Guess]:
        """What the reference joined in this step, and what it had rewritten by then."""
        made = (self.compared_reference or self.reference or Recording()).everywhere(Guess)
        lasting = [guess for guess in made if guess.kind in REWRITES and guess.step < step]
        return [guess for guess in [*lasting, *(g for g in made if g.step == step)] if guess.kind in kinds]

    def setting(self, name: str) -> str | None:
        """The latest value of a library's option, or None if the installed version lacks it."""
        values = [entry.value for entry in self.first.of(Setting) if entry.name == name]
        return values[-1] if values else None

    @cached_property
    def comparisons(self) -> list[Gap]:
        """Every step that can be compared with the reference."""
        ranks, reference = self.pair
        nudged = [run.ranks[0] for run in self.nudged if run.ranks]
        found = []
        for step in replicas.steps(ranks) if reference else ():
            theirs, own = gradients.updates(ranks, step), reference.last(Update, step) if reference else None
            if step >= self.sound_until or not reference or not own:
                continue
            finite = all(gradients.is_finite(gradients.own_gradient(update)) for update in [*theirs, own])
            if finite and not any(update.skipped for update in theirs):
                tolerance = gradients.measure_tolerance(reference, nudged, ranks, step)
                found.append(gradients.compare(step, theirs, own, tolerance))
        return found

    @cached_property
    def gaps(self) -> list[Gap]:
        """The steps whose gradients differ. A gap that the update makes good, as averaging weights does, is none."""
        return [] if self.made_good else self._differing

    @cached_property
    def _differing(self) -> list[Gap]:
        alone_too = self.one is not None and replicas.first_non_finite_in(self.one) == self.non_finite_step
        symptom = None if alone_too else self.non_finite_step
        return [gap for gap in self.comparisons if gap.names and gap.step < self.finite_until and gap.step != symptom]

    @cached_property
    def is_settled(self) -> bool:
        """Whether no gap is left after the what-ifs, or only one that other weights on the shards close."""
        return all(fit.reweigh(gap) for gap in self.gaps[:1])

    @cached_property
    def made_good(self) -> bool:
        """Whether other gradients lead to the same weights: averaged afterwards, or summed with a lower rate."""
        gaps = self._differing
        roundabout = all(
            replicas.unsynced(gap.ranks) or gap.ranks[0].settings != gap.reference.settings for gap in gaps
        )
        judged = [agrees for gap in gaps if roundabout and (agrees := self._updates_agree(gap)) is not None]
        return bool(judged) and all(judged)

    def _updates_agree(self, gap: Gap) -> bool | None:
        changes = self.weight_changes(gap, gap.step + 1, "train")
        moved = changes and gradients.whole_norm(changes[1])
        return gradients.relative(*changes) < UPDATE_AGREEMENT if changes and moved else None

    @cached_property
    def update_pairs(self) -> list[tuple[Gap, Sketches, Sketches]]:
        """The ranks' update and one device's, while gradients and settings have agreed from the first step on."""
        found = []
        for gap in self.comparisons:
            if self.comparisons[0].step != 1 or gap.names or gap.ranks[0].settings != gap.reference.settings:
                break  # the optimizers' states part from here on
            changes = self.weight_changes(gap, gap.step + 1, "train")
            if changes and not gap.ranks[0].draws and gap.tolerance.epsilon == FLOAT32_EPSILON:
                floor = NEGLIGIBLE_GRADIENT * gradients.whole_norm(gap.expected)
                names = [name for name in changes[1] if gradients.norm(gap.expected[name]) > floor]
                found.append((gap, {n: changes[0][n] for n in names}, {n: changes[1][n] for n in names}))
        return found

    def weight_changes(self, gap: Gap, step: int, moment: str) -> tuple[Sketches, Sketches] | None:
        """How the weights moved on the ranks, up to a later moment, and in the reference's own update."""
        ranks, reference = self.pair
        names = set(gap.expected)

        def whole(step: int, moment: str) -> Sketches:
            by_rank = [replicas.values_at(rank, step, moment) for rank in ranks.ranks]
            return gradients.combine(
                (1, {n: v.sketch for n, v in values.items() if n in names and (v.sharded or not rank)})
                for rank, values in enumerate(by_rank)
            )

        before, after = whole(gap.step, "train"), whole(step, moment)
        own = replicas.values_at(reference, gap.step, "updated") if reference else {}
        known = [name for name in before if name in after and name in own]
        if not known:
            return None
        return {n: after[n] - before[n] for n in known}, {n: own[n].sketch - before[n] for n in known}

    @cached_property
    def batch_sizes(self) -> tuple[int, int] | None:
        """The samples in a batch of all ranks together, and of one device left to itself."""
        if self.one is None:
            return None
        ranks, per_step = self.ranks.ranks, self.world_size if self.dealt else 1
        if (found := samples.first_epoch(ranks)) and found[0].epoch.batched:
            own = samples.find_pass(self.one, found[0].epoch.key)
            sizes = [len(entry.fetches[0].samples) for entry in found]
            size = own and (own.epoch.batch_size or (own.order and own.order.indices.size // own.order.num_batches))
            together = sizes[0] if samples.is_sliced(ranks, found[0].epoch.key) else sum(sizes)
            return (together, size * per_step) if size else None
        *sizes, size = [sum(samples.first_step_rows(process)) for process in [*ranks, self.one]]
        widened = self.reference is not None and self.reference.notes("widened")
        return (sum(sizes), size // (self.world_size if widened else 1)) if size and len(ranks) > 1 else None

    @cached_property
    def global_batches(self) -> tuple[int, int] | None:
        """The same for a whole update, with all its micro-batches."""
        found = samples.first_epoch(self.ranks.ranks)
        if self.batch_sizes is None or not found or not found[0].epoch.batched:
            return self.batch_sizes
        count = samples.batches_per_step(self.first, found[0].epoch.key)
        return self.batch_sizes[0] * count, self.batch_sizes[1] * count

    def landmark(self, kind: str, until: float = math.inf) -> Site | None:
        """The latest line of this kind up to a step."""
        sites = [
            mark.site for mark in self.first.of(Landmark) if mark.kind == kind and mark.site and mark.step <= until
        ]
        return sites[-1] if sites else None

    def backward_site(self, step: int) -> Site | None:
        backward = self.first.last(Backward, step)
        return backward.site if backward else None
