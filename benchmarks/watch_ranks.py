"""Rank 0's work for one heartbeat of `watch`, as a share of the beat, with many simulated ranks.

The messages go through a real TCP store on loopback, to the real judge. The other ranks' sending is not timed.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

import torch.distributed as dist

from samestep.recording.events import Collective, Site
from samestep.watching.judge import Judge
from samestep.watching.messages import Checksum, Frame, Position, Status, StepFacts, StepSummary
from samestep.watching.post import Post, beat_seconds
from samestep.watching.settings import Settings

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--ranks", type=int, nargs="+", default=[64, 1024])
parser.add_argument("--beats", type=int, default=10)
parser.add_argument("--checks", type=int, default=1, help="in each beat. A large job's own pace is 1")
args = parser.parse_args()

SITE = Site("train.py", 9)
CALLS = tuple(Collective(10, "0", (), number, "all_reduce", 100, "float32", SITE) for number in range(16))
STACK = tuple(Frame(f"/site-packages/library/module_{depth}.py", depth, "save") for depth in range(20))


def summary(step: int, rank: int, size: int) -> StepSummary:
    facts = StepFacts(size, 0.25, 0.1, step, step, ({"lr": 0.1},), SITE, SITE)
    digests = dict.fromkeys(("weights", "buffers", "gradients", "received"), "a" * 32)
    return StepSummary(step, facts, 1.0, 1.0, 1.0 + rank / size, digests, Checksum(1.0, size, 1.0), f"{step}-{rank}")


def measure(size: int) -> None:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    posts = [Post(store, rank, size) for rank in range(size)]
    assert all(post.is_connected() for post in posts)
    judge = Judge(Settings(log=os.devnull), size, {})
    period = beat_seconds(size)

    def share_of_a_beat(status_of: Callable[[int], Status]) -> float:
        for rank in range(1, size):
            posts[rank].send(status_of(rank))
        start = time.perf_counter()
        for rank, status in [(0, status_of(0)), *posts[0].collect()]:
            judge.receive(rank, status)
        posts[0].give(judge.decide())
        return (time.perf_counter() - start) / period

    def training(beat: int) -> Callable[[int], Status]:
        first, last = beat * args.checks, (beat + 1) * args.checks
        return lambda rank: Status(tuple(summary(step + 1, rank, size) for step in range(first, last)), step=last + 1)

    def paused(beat: int) -> Callable[[int], Status]:
        position = None if beat else Position(CALLS, False, STACK, False)
        return lambda rank: Status(quiet_seconds=2 + beat * period, position=position, stays=beat > 0)

    for state in (training, paused):
        shares = [share_of_a_beat(state(beat)) for beat in range(args.beats)]
        print(
            f"{size} ranks, a beat of {period:.1f} s, {state.__name__}: "
            f"mean {statistics.mean(shares):.1%}, most {max(shares):.1%}"
        )


for num_ranks in args.ranks:
    measure(num_ranks)
