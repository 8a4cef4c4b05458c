"""Rank 0's side: compares the ranks' summaries, asks for details when they disagree, and runs the rules."""

import math
import os
import statistics
import time
from collections import OrderedDict, deque
from collections.abc import Collection
from dataclasses import replace

from samestep.analysis.collectives import sum_tolerance
from samestep.analysis.evidence import Evidence
from samestep.experiments.tracing import TRACE_NAN
from samestep.findings import Finding
from samestep.probes.sites import Sites
from samestep.rules import judging
from samestep.rules.rule import Occasion
from samestep.watching import translate
from samestep.watching.copies import BY_HAND, Copies, shards_differ
from samestep.watching.journal import Journal, replay_command
from samestep.watching.messages import Orders, Position, Request, Status, StepDetails, StepSummary
from samestep.watching.post import beat_seconds
from samestep.watching.settings import Settings
from samestep.watching.snapshot_plan import SnapshotPlan

WINDOW = 10  # checks over which slow, idle and duplicated ranks are judged
MAX_INCOMPLETE = 4096  # steps that only some ranks checked; they would pile up for ever
MAX_SUSPECT_STEPS = 3  # enough to tell a drift from its cause
MAX_BACKOFF_DOUBLINGS = 12  # a familiar difference is still looked into every 4096 steps
MAX_STACKS = 16  # of the ranks, in one finding
SETTLED_SECONDS = 1  # a rank that is quiet for longer will send no further check soon
# A job counts as stuck, though not yet as hung, once it is quiet for this long and for this many usual steps.
STALL_SECONDS = 10
STALL_STEPS = 20
STOPPED = 1  # the exit status of a job that we stop


class Judge:
    def __init__(
        self, settings: Settings, world_size: int, machine: dict[str, str], unwatched: Collection[str] = ()
    ) -> None:
        self._settings = settings
        self._world_size = world_size
        self._journal = Journal(settings, world_size, machine, unwatched)
        self._sites = Sites(os.getcwd())
        self._incomplete: OrderedDict[int, dict[int, StepSummary]] = OrderedDict()
        self._window: deque[list[StepSummary]] = deque(maxlen=WINDOW)
        self._latest: dict[int, Status] = {}
        self._held: dict[int, tuple[float, float]] = {}  # from when until when each rank surely had its position
        self._decided_at = time.monotonic()
        self._orders = Orders()
        self._copies = Copies()
        self._snapshots = SnapshotPlan(beat_seconds(world_size))
        self._judged_standstill: tuple[Occasion, bool] | None = None  # since a rank last moved
        self._request = Request(0, ())  # the latest
        self._answers: dict[int, tuple[StepDetails, ...]] | None = None  # None while no request is open
        self._suspect: list[int] = []
        self._last_sound: int | None = None
        self._ask_from = 0
        self._num_idle_requests = 0
        self._findings: list[Finding] = []
        self._num_checks = 0
        # Kinds of difference that were looked into and gave nothing new. They are looked into ever more rarely.
        self._familiar: set[str] = set()
        self._seen: set[str] = set()

    def receive(self, rank: int, status: Status) -> None:
        if status.stays:
            status = replace(status, position=self._latest[rank].position)
        else:
            self._judged_standstill = None
        self._latest[rank] = status
        # The message was written at some time since the last round.
        self._held[rank] = time.monotonic() - status.quiet_seconds, math.inf if status.leaving else self._decided_at
        if status.saved and self._snapshots.receive(status.saved):
            self._journal.announce_snapshot(status.saved)
        if self._answers is not None and status.answer and status.answer.number == self._request.number:
            self._answers[rank] = status.answer.details
        for summary in status.summaries:
            self._journal.log(rank, summary)
            found = self._incomplete.setdefault(summary.step, {})
            found[rank] = summary
            if len(found) == self._world_size:
                del self._incomplete[summary.step]
                self._compare([found[rank] for rank in sorted(found)])
            elif _has_own_nan(summary) and _kind_of_nan(summary) not in self._familiar:
                self._note_suspect(summary.step, {_kind_of_nan(summary)})  # the others may not have checked it
        while len(self._incomplete) > MAX_INCOMPLETE:
            self._incomplete.popitem(last=False)

    def _note_suspect(self, step: int, differences: set[str]) -> None:
        self._seen |= differences
        self._suspect = sorted({*self._suspect, step})[:MAX_SUSPECT_STEPS]

    def _compare(self, summaries: list[StepSummary]) -> None:
        step = summaries[0].step
        self._num_checks += 1
        self._window.append(summaries)
        self._journal.checked(summaries)
        differences = _differences(summaries, self._copies)
        unfamiliar = differences - self._familiar
        if not unfamiliar and not self._suspect and (self._last_sound or not differences):
            self._last_sound = step
        if unfamiliar or (differences and step >= self._ask_from):
            self._note_suspect(step, differences)
        if self._num_checks % (WINDOW // 2) == 0:
            self._judge_window()

    def decide(self) -> Orders:
        self._decided_at = time.monotonic()
        statuses = list(self._latest.values())
        leaving = len(statuses) == self._world_size and all(status.leaving for status in statuses)
        if self._answers is not None and len(self._answers) == self._world_size:
            self._judge_details([self._answers[rank] for rank in range(self._world_size)])
            self._answers = None
        if self._is_time_to_ask(leaving):
            self._ask()
        self._judge_standstill()
        errors = [finding for finding in judging.arrange(self._findings) if finding.severity == "error"]
        if errors:
            self._snapshots.follow(errors, statuses, self._step_seconds())
            self._orders = replace(self._orders, snapshot=self._snapshots.order)
            self._journal.folder = next(filter(None, map(self._snapshots.folder_for, errors)), "")
        if self._settings.on_fault == "stop" and errors and not self._snapshots.is_under_way(statuses):
            self._orders = Orders(stop=True)
        elif leaving and self._answers is None:
            self._judge_window()
            self._orders = Orders(done=True)
        self._publish()
        return self._orders

    def _step_seconds(self) -> float:
        return statistics.median([check[0].facts.seconds for check in self._window] or [1]) or 1

    def _is_time_to_ask(self, leaving: bool) -> bool:
        """A drift is told from its cause by the checks that follow it, so wait for them while they come."""
        if self._answers is not None or not self._suspect:
            return False
        if leaving or any(status.quiet_seconds > SETTLED_SECONDS for status in self._latest.values()):
            return True
        return bool(self._window) and self._window[-1][0].step > self._suspect[0]

    def _ask(self) -> None:
        steps = [self._last_sound, *self._suspect] if self._last_sound else self._suspect
        self._request = Request(self._request.number + 1, tuple(steps))
        self._orders = replace(self._orders, request=self._request)
        self._answers = {}
        self._suspect = []

    def _publish(self) -> None:
        broken = [rank for rank, status in self._latest.items() if status.broken]
        final = self._latest[0].leaving or self._orders.stop
        self._journal.publish(self._findings, self._num_checks, broken, final)

    def _judge_window(self) -> None:
        by_rank = [[check[rank] for check in self._window] for rank in range(self._world_size)]
        self._report(self._ask_rules(Occasion.WATCHED_WINDOW, Evidence.of(translate.from_summaries(by_rank))))

    def _judge_details(self, by_rank: list[tuple[StepDetails, ...]]) -> None:
        if all(by_rank) and self._copies.must_learn([own[0].summary for own in by_rank]):
            self._copies.learn([own[0] for own in by_rank])
            self._journal.leave_out(BY_HAND)
        by_rank = [tuple(self._copies.placed(rank, details) for details in own) for rank, own in enumerate(by_rank)]
        evidence = Evidence.of(translate.from_details(by_rank), watched=True)
        found = self._ask_rules(Occasion.WATCHED_STEP, TRACE_NAN.with_result(evidence, translate.nan_trace(by_rank)))
        if not self._report(found):
            # Nothing new: a fault that was already reported, or a difference that the script means to have.
            self._num_idle_requests += 1
            self._ask_from = max(self._request.steps) + 2 ** min(self._num_idle_requests, MAX_BACKOFF_DOUBLINGS) - 1
            self._familiar |= self._seen

    def _judge_standstill(self) -> None:
        """Once every rank has stopped making progress."""
        statuses = [self._latest[rank] for rank in sorted(self._latest)]
        positions = [
            status.position for status in statuses if status.position and not (status.broken or status.writing)
        ]
        if len(positions) < self._world_size or not self._stood_still_together():
            return
        quiet_seconds = [status.quiet_seconds for status in statuses]
        hung = min(quiet_seconds) > self._settings.hang_seconds
        stuck = min(quiet_seconds) > max(STALL_SECONDS, STALL_STEPS * self._longest_step_seconds())
        occasion = Occasion.STANDSTILL if hung or stuck else Occasion.PAUSE
        if self._judged_standstill == (occasion, hung):
            return
        self._judged_standstill = occasion, hung
        positions = list(map(self._user_frames, positions))
        evidence = Evidence.of(translate.from_positions(positions, quiet_seconds), watched=True, stalled=hung)
        found = self._ask_rules(occasion, evidence)
        stacks = tuple(_stack_note(rank, position) for rank, position in enumerate(positions[:MAX_STACKS]))
        self._report([replace(finding, notes=finding.notes + stacks) for finding in found])

    def _longest_step_seconds(self) -> float:
        return max((check[0].facts.seconds for check in self._window if check[0].step > 1), default=STALL_SECONDS)

    def _stood_still_together(self) -> bool:
        """Otherwise a rank may have moved on since it told us where it was."""
        return max(since for since, _ in self._held.values()) <= min(until for _, until in self._held.values())

    def _user_frames(self, position: Position) -> Position:
        files = [self._sites.user_file(frame.file) for frame in position.stack]
        stack = tuple(replace(frame, file=file) for frame, file in zip(position.stack, files) if file)
        return replace(position, stack=stack)

    @staticmethod
    def _ask_rules(occasion: Occasion, evidence: Evidence) -> list[Finding]:
        return list(judging.judge(evidence, occasion=occasion).findings)

    def _report(self, found: list[Finding]) -> bool:
        """Reports each finding once, and none that is a symptom of an earlier one. Says whether any was new."""
        known = {(finding.cause, finding.severity) for finding in self._findings}
        kept = judging.arrange([*self._findings, *found])
        new = [finding for finding in found if finding in kept and (finding.cause, finding.severity) not in known]
        new = list(map(self._with_its_snapshot, new))
        superseded = {finding.cause for finding in new}
        self._findings = [finding for finding in self._findings if finding.cause not in superseded] + new
        for finding in new:
            self._journal.announce(finding)
        return bool(new)

    def _with_its_snapshot(self, finding: Finding) -> Finding:
        folder = self._snapshots.folder_for(finding)
        return replace(finding, help=f"`{replay_command(folder)}` finds the op and its line") if folder else finding


def _stack_note(rank: int, position: Position) -> str:
    lines = [f"{frame.file}:{frame.line} ({frame.function})" for frame in reversed(position.stack)]
    return f"rank {rank} is at {' < '.join(lines) or 'its exit'}"


def _has_own_nan(summary: StepSummary) -> bool:
    return not math.isfinite(summary.loss or 0) or (summary.sent_non_finite and not summary.loss_scaled)


def _kind_of_nan(summary: StepSummary) -> str:
    """A script that often drops a NaN must not make us overlook one that reaches the weights."""
    return "dropped NaN" if summary.digests.get("gradients") and not summary.has_non_finite_gradient else "non-finite"


def _is_finite(summary: StepSummary) -> bool:
    """Under loss scaling, an infinite gradient is the scaler's business."""
    return math.isfinite(summary.loss or 0) and (summary.loss_scaled or not summary.has_non_finite_gradient)


def _shared_by_all(summary: StepSummary) -> dict[str, object]:
    """What should be equal on every rank."""
    digests = {part: summary.digests.get(part) for part in ("weights", "buffers", "gradients", "received")}
    return {**digests, "settings": summary.facts.settings, "collectives": summary.facts.num_collectives}


def _sums_disagree(summaries: list[StepSummary]) -> bool:
    checksums = [summary.checksum for summary in summaries]
    scale = sum(abs(checksum.sent) + checksum.magnitude for checksum in checksums)
    error = abs(sum(checksum.sent for checksum in checksums) - checksums[0].received)
    return error > sum_tolerance(checksums[0].dtype, len(checksums)) * scale


def _differences(summaries: list[StepSummary], copies: Copies) -> set[str]:
    found = {"shards"} if shards_differ(summaries) else set()
    for twins in copies.twins(summaries):
        first, *others = map(_shared_by_all, twins)
        found.update(key for other in others for key in first if other[key] != first[key])
    if any(summary.facts.split == "by hand" for summary in summaries):  # only the details show its partners' copies
        found.add("split")
    found.update(_kind_of_nan(summary) for summary in summaries if not _is_finite(summary))
    if _sums_disagree(summaries):
        found.add("checksum")
    return found
