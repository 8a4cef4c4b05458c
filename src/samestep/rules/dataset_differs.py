"""The same input is labelled or encoded differently than on one rank."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from samestep.analysis import (
    samples,
)
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at, unlabelled
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import (
    Census,
)
from samestep.rules.rule import NO_LOADER, Occasion, Rule

MIN_SAMPLES = 12  # a shorter run of labels can match another by chance
ENCODING = "whether ranks encode a sample alike"
Rows = tuple[tuple[str, ...], ...]


def check(evidence: Evidence) -> Iterator[Result]:
    passes = evidence.first_epoch
    censuses = [entry.census for entry in passes if entry.census and entry.census.samples]
    if len(evidence.readers) == 1:
        yield Passed()  # towers share one dataset
    elif not passes:
        yield Skipped(ENCODING, NO_LOADER)
    elif len(censuses) < len(passes):
        yield Skipped(ENCODING, "the dataset could not be read by itself")
    else:
        yield _compare(evidence, censuses)


def _compare(evidence: Evidence, censuses: list[Census]) -> Result:
    alone = samples.find_pass(evidence.one, evidence.first_epoch[0].epoch.key) if evidence.one else None
    baseline, where = (alone.census, "on one rank") if alone and alone.census else (censuses[0], "on rank 0")
    all_matched = True
    for rank, census in enumerate(censuses):
        compared = list(_compare_fields(census.samples, baseline.samples, rank, len(censuses)))
        all_matched &= bool(compared) or census.samples == baseline.samples
        for field, num_different, num_matched in (entry for entry in compared if entry.num_different):
            epoch, own = evidence.first_epoch[rank].epoch, evidence.rank_of(rank)
            return Finding(
                RULE.cause,
                f"field {field} of {num_different} of {num_matched} samples is not the same on rank {own} as {where}",
                step=epoch.step,
                ranks=(own,),
                subjects=(f"field {field}",),
                locations=at(
                    (census.site, "hands out the sample"),
                    *unlabelled(epoch.sites),
                ),
                notes=("their other fields are equal, so these are the same samples",),
                help="build label tables, vocabularies and statistics from all the data, "
                "in a sorted order, before sharding",
            )
    return Passed() if all_matched else Skipped(ENCODING, "their samples could not be matched with each other")


class Compared(NamedTuple):
    field: int
    num_different: int
    num_matched: int


def _compare_fields(rows: Rows, baseline: Rows, rank: int, world_size: int) -> Iterator[Compared]:
    """Each field, over the samples that another field shows to be the same."""
    if not rows or not baseline or {len(row) for row in rows + baseline} != {len(rows[0])}:
        return
    # Random fields prove nothing, and a running index is rightly different in a shard.
    fields = [i for i, column in enumerate(zip(*rows)) if column[0] and baseline[0][i] and not _is_index(column)]
    for key in fields:
        for pairs in filter(None, _pairings(rows, baseline, key, rank, world_size)):
            for field in fields:
                yield Compared(field, sum(row[field] != other[field] for row, other in pairs), len(pairs))


def _is_index(column: tuple[str, ...]) -> bool:
    return Census.is_integer(column[0]) and len(set(column)) == len(column) >= MIN_SAMPLES


def _pairings(
    rows: Rows, baseline: Rows, key: int, rank: int, world_size: int
) -> Iterator[list[tuple[tuple[str, ...], ...]]]:
    by_key = {row[key]: row for row in baseline}
    if len(by_key) == len(baseline) and not Census.is_integer(rows[0][key]):
        yield [(row, by_key[row[key]]) for row in rows if row[key] in by_key]
        return
    # Labels repeat, but a whole sequence of them still tells how the data was cut.
    for cut in (baseline, baseline[rank::world_size], baseline[rank * len(rows) :]):
        keys = [row[key] for row in rows[: len(cut)]]
        runs = sum(one != other for one, other in itertools.pairwise(keys))
        periodic = any(keys[period:] == keys[:-period] for period in range(1, len(keys) // 2 + 1))
        if runs >= MIN_SAMPLES and not periodic and keys == [row[key] for row in cut[: len(keys)]]:
            yield list(zip(rows, cut))


RULE: Rule = Rule("dataset-differs", 110, "sharding", check, occasions=Occasion.CHECK | Occasion.OTHER_MODEL)
