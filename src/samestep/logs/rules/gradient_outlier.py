"""The towers' gradient norms disagree."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from samestep import causes
from samestep.findings import Finding
from samestep.logs import curves, names
from samestep.logs.aligned import Logs
from samestep.logs.rule import NOT_LOGGED, TOO_FEW_VALUES, LogRule
from samestep.logs.series import Series
from samestep.logs.settle import settle
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import per_shard, subjects

CAUSE = causes.named("gradient-outlier")
TOPIC = "each tower's gradient norm"
LIKELY = ("state-not-synced", "gradient-not-synced", "op-mismatch")
TOWER_WORDS = ("rank", "tower", "gpu", "replica")
# Of the largest norm to the median.
ERROR_RATIO = 100  # shards of one batch differ by far less, even when they are small
WARNING_RATIO = 10
MAX_LAYER_RATIO = 10_000  # in a few pasted lines, numbered norms further apart are taken for towers'
TOGETHER_RATIO = 2  # the finding begins where they were last this close
MIN_POINTS_APART = 3  # so that one hard batch is no finding
MIN_POINTS = 2  # the shortest stretch that counts, at the log's end


@dataclass(frozen=True)
class Norms:
    """One norm, as each tower logged it."""

    by_rank: dict[int, Series]
    surely_towers: bool  # a bare number in a name may count layers instead


def check(logs: Logs) -> Iterator[Result]:
    groups = list(_groups(logs))
    if not groups:
        yield Skipped(TOPIC, NOT_LOGGED)
    for group in groups:
        result = _judge(logs, group)
        yield result
        if isinstance(result, Finding):
            return


def _groups(logs: Logs) -> Iterator[Norms]:
    numbered: dict[str, dict[int, Series]] = defaultdict(dict)
    for series, _ in logs.with_role("norm"):
        stem, number = names.tower(series.name)
        numbered[stem][number] = series
    for by_number in numbered.values():
        if len(by_number) > 1:
            last_name = by_number[max(by_number)].name.lower()
            yield Norms(by_number, surely_towers=any(word in last_name for word in TOWER_WORDS))
    for key, by_rank in logs.bad.by_rank.items():
        if names.role(key) == "norm":
            yield Norms(by_rank, surely_towers=True)


def _judge(logs: Logs, group: Norms) -> Result:
    ranks = sorted(group.by_rank)
    towers = [group.by_rank[rank].finite for rank in ranks]
    x = reduce(np.intersect1d, (tower.x for tower in towers))
    if x.size < (1 if logs.bad.is_excerpt else MIN_POINTS):
        return Skipped(TOPIC, TOO_FEW_VALUES)
    norms = np.array([tower.y[np.searchsorted(tower.x, x)] for tower in towers])
    low_medians = np.sort(norms, 0)[(len(ranks) - 1) // 2]
    ratios = norms.max(0, initial=0) / np.maximum(low_medians, curves.TINY)
    stretch = curves.first_stretch(ratios > WARNING_RATIO, min(MIN_POINTS_APART, x.size))
    if stretch is None:
        return Passed(TOPIC)
    beyond_layers = logs.bad.is_excerpt and ratios[0] > MAX_LAYER_RATIO
    if not group.surely_towers and ratios[0] > WARNING_RATIO and not beyond_layers:
        return Skipped(TOPIC, "the numbered norms are apart from the start, so they may be those of layers")
    together = np.flatnonzero(ratios[: stretch[0]] <= TOGETHER_RATIO)
    start = int(together[-1]) + 1 if together.size else 0
    widest = stretch[0] + int(ratios[stretch[0] : stretch[1]].argmax())
    odd = int(norms[:, widest].argmax())
    series = towers[odd]
    index = int(np.searchsorted(series.x, x[start]))
    step = int(series.steps[index])
    verb, since = ("is", "at") if x.size == 1 else ("grows to", "from")
    return Finding(
        CAUSE.name,
        f"{series.name} of rank {ranks[odd]} {verb} {ratios[widest]:.3g} times the others', "
        f"{since} {logs.moment(series, index)}",
        "error" if ratios[widest] > ERROR_RATIO else "warning",
        step=step,
        ranks=(ranks[odd],),
        subjects=subjects([series.name, *(tower.name for tower in towers)]),
        notes=(f"at its widest: {per_shard(norms[:, widest].tolist())}",),
        help=settle(*LIKELY, step=logs.as_step(step)),
    )


RULE = LogRule(CAUSE, TOPIC, check, priority=30)
