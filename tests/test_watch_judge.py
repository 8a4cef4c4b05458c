"""Rank 0's decisions, on hand-built messages that arrive late."""

import time

import pytest

from samestep.findings import Finding
from samestep.recording.events import Collective, Site
from samestep.watching.judge import Judge
from samestep.watching.messages import Position, Saved, Status
from samestep.watching.settings import Settings
from samestep.watching.snapshot_plan import SnapshotPlan

DRIFT = [Finding("state-not-synced", "the weights differ", step=1)]


@pytest.fixture
def stops(monkeypatch):
    """Plays one round at that time, and says whether the job is stopped."""
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    judge = Judge(Settings(on_fault="stop"), 2, {})

    def play(seconds, statuses):
        clock[0] = seconds
        for rank, status in statuses.items():
            judge.receive(rank, status)
        return judge.decide().stop

    return play


def after(numbers, waiting, quiet_seconds):
    calls = tuple(Collective(1, "0", (), number, "barrier", 0, "", Site("train.py", 3)) for number in numbers)
    position = Position(calls, waiting, (), finished=not waiting)
    return Status(leaving=not waiting, quiet_seconds=quiet_seconds, position=position)


@pytest.mark.parametrize("ahead", [after(range(20, 36), False, 0), after(range(20, 36), True, 2)])
def test_where_a_rank_waited_earlier_is_not_held_against_where_another_is_now(stops, ahead):
    assert not stops(10, {0: Status(), 1: after([0], True, 2)})
    assert not stops(20, {0: ahead})


def test_a_rank_that_still_waits_after_another_has_finished_is_a_fault(stops):
    assert not stops(10, {0: Status(), 1: after([0, 1], True, 2)})
    assert not stops(11, {0: after([0], False, 0)})
    assert stops(12, {1: Status(quiet_seconds=4, stays=True)})


def test_a_snapshot_whose_order_came_too_late_is_ordered_again_until_all_have_it():
    plan = SnapshotPlan(beat_seconds=0.5)
    plan.follow(DRIFT, [Status(step=10)] * 2, step_seconds=1)
    first = plan.order
    plan.follow(DRIFT, [Status(step=first.step)] * 2, step_seconds=1)
    assert plan.order == first

    in_time = Status(step=20, saved=Saved(first.step, first.cause, "first"))
    plan.follow(DRIFT, [in_time, Status(step=20)], step_seconds=1)
    second = plan.order
    assert second.step > 20

    both = [Status(step=40, saved=Saved(second.step, second.cause, "second"))] * 2
    assert plan.is_under_way([in_time, both[1]])
    plan.follow(DRIFT, both, step_seconds=1)
    assert plan.order == second and not plan.is_under_way(both)
