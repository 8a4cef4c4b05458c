"""Checks random scripts, and counts the verdicts against what plain runs without samestep show.

planted: each script has one known fault, or none. blind: each has one random edit. smallest: ever smaller faults.
split: as planted, for each way of splitting a model.
"""

import argparse
import itertools
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import samestep
from samestep.findings import Report

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
import forking
import oracle
from blind import blind
from mutants import mutant
from scripts import script
from split_scripts import LAYOUTS, split_mutant

COUNTS = {"planted": 100, "blind": 300, "split": 6}
ONE_BATCH = "sampler = DistributedSampler(dataset)\nloader = DataLoader(dataset, 16 // world, sampler=sampler)"
# `OFF` is 1 on one device, and a little more on two.
SMALL_FAULTS = {
    "a gradient": {"loss": "loss = F.cross_entropy(model(x), y) * OFF"},
    "an update": {
        "optimizer": "",
        "backward": "net.zero_grad()\nloss.backward()",
        "step": "for p in net.parameters():\n    p.data -= 0.1 * OFF * p.grad",
    },
    "an average's decay": {
        "before": "kept = net[0].weight.detach().clone()",
        "step": "optimizer.step()\nkept.lerp_(net[0].weight.detach(), 0.1 * OFF)",
        "epoch_end": "torch.save(kept, f'{rank}.pt')",
    },
    "a score": {"epoch_end": "with torch.no_grad():\n    print(f'{F.cross_entropy(net(X), Y) * OFF:.6f}')"},
}


def check(text: str, num_ranks: int) -> Report:
    Path("train.py").write_text(text)
    report = samestep.check("train.py", n=num_ranks, device="cpu")
    shutil.rmtree(report.folder)
    return report


def planted(seeds: range) -> Iterator[str]:
    for seed, faulty in itertools.product(seeds, (False, True)):
        one = mutant(seed, faulty)
        truth = "not shown by weights"
        if one.cause not in oracle.NOT_IN_WEIGHTS:
            truth = "weights differ" if oracle.distance_from_one_rank(one) > oracle.ROUNDING else "weights agree"
        report = check(one.text, one.num_ranks)
        causes = [finding.cause for finding in report.errors]
        is_right = causes[:1] == [one.cause] if faulty else report.verdict == "same"
        if not is_right or truth == ("weights agree" if faulty else "weights differ"):
            print(f"seed {seed}, planted {one.cause}, {truth}: {report.verdict} {causes} {report.reason}", flush=True)
        named = ", named first" if faulty and is_right else ""
        yield f"{'faulty' if faulty else 'correct'}, {truth}: {report.verdict}{named}"


def split(seeds: range) -> Iterator[str]:
    for layout, seed, faulty in itertools.product(LAYOUTS, seeds, (False, True)):
        one = split_mutant(layout, seed, faulty)
        differs = oracle.distance_of_predictions(one) > oracle.MATTERS
        report = check(one.text, one.num_ranks)
        causes = [finding.cause for finding in report.findings if finding.severity != "note"]
        is_right = causes[:1] == [one.cause] if faulty else (report.verdict, causes) == ("same", [])
        if not is_right or differs != faulty:
            found = f"{report.verdict} {causes} {report.reason}"
            print(f"{layout.__name__}, seed {seed}, planted {one.cause}, differs: {differs}: {found}", flush=True)
        named = ", named first" if faulty and is_right else ""
        truth = "predictions differ" if differs else "predictions agree"
        yield f"{'faulty' if faulty else 'correct'}, {truth}: {report.verdict}{named}"


def edited_blindly(seeds: range) -> Iterator[str]:
    """A script that does not run to its end is no silent fault, and the next seed takes its place."""
    num_left = len(seeds)
    for seed in itertools.count(seeds.start):
        one = blind(seed)
        differing = oracle.what_differs(one)
        if differing is None:
            continue
        report = check(one.text, one.num_ranks)
        causes = [finding.cause for finding in report.findings if finding.severity != "note"]
        verdict = report.verdict
        warned = ", with a warning about the score" if verdict == "same" and "metric-differs" in causes else ""
        if verdict != ("different" if differing else "same"):
            print(f"seed {seed}, {one.edit}, {differing}: {verdict} {causes} {report.reason}", flush=True)
        yield f"{'differs in ' + differing[0] if differing else 'agrees'}: {verdict}{warned}"
        num_left -= differing != oracle.DOES_NOT_FINISH
        if not num_left:
            return


def smallest() -> Iterator[str]:
    for name, parts in SMALL_FAULTS.items():
        found = None
        for size in (0.1, 0.03, 0.01, 0.003, 0.001, 3e-4, 1e-4, 3e-5, 1e-5):
            text = script(loader=ONE_BATCH, **parts).replace("OFF", f"(1 + {size} * (world - 1))")
            if all(finding.severity == "note" for finding in check(text, 2).findings):
                break
            found = size
        yield f"{name}: found down to {found}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["planted", "blind", "smallest", "split"])
    parser.add_argument("--count", type=int, help=f"seeds to try (default: {COUNTS})")
    parser.add_argument("--first-seed", type=int, default=0)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + (args.count or COUNTS.get(args.kind, 0)))
    forking.enable()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        kinds = {"planted": planted, "blind": edited_blindly, "split": split}
        outcomes = smallest() if args.kind == "smallest" else kinds[args.kind](seeds)
        for outcome, count in sorted(Counter(outcomes).items()):
            print(f"{count:4} {outcome}")


if __name__ == "__main__":
    main()
