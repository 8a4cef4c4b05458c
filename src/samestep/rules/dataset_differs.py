"""The same input is labelled or encoded differently than on one rank."""

import itertools
from collections.abc import Iterator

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
    if evidence.world_size == 1:
        yield Passed()  # towers share one dataset
    elif not passes:
        yield Skipped(ENCODING, NO_LOADER)
    elif len(censuses) < len(passes):
        yield Skipped(ENCODING, "the dataset could not be read by itself")
    else:
        yield _compare(evidence, censuses) or Passed()


def _compare(evidence: Evidence, censuses: list[Census]) -> Finding | None:
    alone = samples.find_pass(evidence.one, evidence.first_epoch[0].epoch.key) if evidence.one else None
    baseline, where = (alone.census, "on one rank") if alone and alone.census else (censuses[0], "on rank 0")
    for rank, census in enumerate(censuses):
        if clash := _clash(census.samples, baseline.samples, rank, len(censuses)):
            field, num_different, num_matched = clash
            epoch = evidence.first_epoch[rank].epoch
            return Finding(
                RULE.cause,
                f"field {field} of {num_different} of {num_matched} samples is not the same on rank {rank} as {where}",
                step=epoch.step,
                ranks=(rank,),
                subjects=(f"field {field}",),
                locations=at(
                    (census.site, "hands out the sample"),
                    *unlabelled(epoch.sites),
                ),
                notes=("their other fields are equal, so these are the same samples",),
                help="build label tables, vocabularies and statistics from all the data, "
                "in a sorted order, before sharding",
            )
    return None


def _clash(rows: Rows, baseline: Rows, rank: int, world_size: int) -> tuple[int, int, int] | None:
    """A field that differs between samples which another field shows to be the same."""
    if not rows or not baseline or {len(row) for row in rows + baseline} != {len(rows[0])}:
        return None
    # Random fields prove nothing, and a running index is rightly different in a shard.
    fields = [i for i, column in enumerate(zip(*rows)) if column[0] and baseline[0][i] and not _is_index(column)]
    for key in fields:
        for pairs in _pairings(rows, baseline, key, rank, world_size):
            for field in fields:
                if count := sum(own[field] != other[field] for own, other in pairs):
                    return field, count, len(pairs)
    return None


def _is_index(column: tuple[str, ...]) -> bool:
    return column[0].startswith("#") and len(set(column)) == len(column) >= MIN_SAMPLES


def _pairings(
    rows: Rows, baseline: Rows, key: int, rank: int, world_size: int
) -> Iterator[list[tuple[tuple[str, ...], ...]]]:
    by_key = {row[key]: row for row in baseline}
    if len(by_key) == len(baseline) and not rows[0][key].startswith("#"):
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
