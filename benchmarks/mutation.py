"""Checks random scripts, each with one planted fault or none, and counts the verdicts.

With --oracle it tests the labels instead, by plain runs on N ranks and on one, without samestep.
"""

import argparse
import os
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

import samestep

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import forking
import oracle
from mutants import Mutant, mutant


def checked(planted: Mutant) -> list[str]:
    """The outcomes to count. A surprise is printed."""
    Path("train.py").write_text(planted.text)
    report = samestep.check("train.py", n=planted.num_ranks, device="cpu")
    shutil.rmtree(report.folder)
    causes = [finding.cause for finding in report.errors]
    if planted.cause and causes[:1] == [planted.cause]:
        return [report.verdict, "named first"]
    if planted.cause or report.verdict != "same":
        print(f"seed {planted.seed}, planted {planted.cause}: {report.verdict} {causes} {report.reason}", flush=True)
    return [report.verdict]


def run_plainly(planted: Mutant) -> list[str]:
    """The outcomes to count. A surprise is printed."""
    if planted.cause in oracle.NOT_IN_WEIGHTS:
        return ["of a kind that weights do not show"]
    distance = oracle.distance_from_one_rank(planted)
    differs = distance > oracle.ROUNDING
    if differs != bool(planted.cause):
        print(f"seed {planted.seed}, planted {planted.cause}: the weights are {distance:.2g} apart", flush=True)
    return ["weights differ" if differs else "weights agree"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=150, help="of each kind")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--oracle", action="store_true", help="compare the final weights of plain runs")
    args = parser.parse_args()
    forking.enable()
    totals: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for seed in range(args.first_seed, args.first_seed + args.count):
            for faulty in (False, True):
                outcomes = (run_plainly if args.oracle else checked)(mutant(seed, faulty))
                totals.update(f"{'faulty' if faulty else 'correct'}, {outcome}" for outcome in outcomes)
    for outcome, count in sorted(totals.items()):
        print(f"{outcome}: {count} of {args.count}")


if __name__ == "__main__":
    main()
