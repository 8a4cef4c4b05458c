"""Rank 0's side: compares the ranks' summaries, asks for details when they disagree, and runs the rules."""

import math
import os
from collections import OrderedDict, deque
from dataclasses import replace

from samestep.analysis.collectives import sum_tolerance
from samestep.analysis.evidence import Evidence
from samestep.experiments.tracing import TRACE_NAN
from samestep.findings import Finding
from samestep.probes.sites import Sites
from samestep.rules import judging
from samestep.rules.rule import Occasion
from samestep.watching import translate
from samestep.watching.journal import Journal
from samestep.watching.measure import Message
from samestep.watching.settings import Settings

WINDOW = 10  # checks over which slow, idle and duplicated ranks are judged
MAX_INCOMPLETE = 4096
STOPPED = 1  # the exit status of a job that we stop
STALL_SECONDS, STALL_STEPS = 10, 20


class Judge:
    def __init__(
        self, settings: Settings, world_size: int, machine: dict[str, str], unwatched: tuple[str, ...] = ()
    ) -> None:
        self._settings, self._world_size = settings, world_size
        self._journal = Journal(settings, world_size, machine, unwatched)
        self._sites = Sites(os.getcwd())
        self._incomplete: OrderedDict[int, dict[int, Message]] = OrderedDict()
        self._window: deque[list[Message]] = deque(maxlen=WINDOW)
        self._latest: dict[int, Message] = {}
        self._orders: Message = {}
        self._answers: dict[int, list[Message]] | None = None
        self._suspect: list[int] = []
        self._last_sound: int | None = None
        self._ask_from, self._num_idle_requests = 0, 0
        self._findings: list[Finding] = []
        self._num_checks = 0
        # Kinds of difference that were looked into and gave nothing new. They are looked into ever more rarely.
        self._familiar: set[str] = set()
        self._seen: set[str] = set()

    def receive(self, rank: int, message: Message) -> None:
        self._latest[rank] = message
        if self._answers is not None and message.get("answers") == self._orders["request"]:
            self._answers[rank] = message["details"]
        for summary in message["summaries"]:
            self._journal.log(rank, summary)
            found = self._incomplete.setdefault(summary["step"], {})
            found[rank] = summary
            if len(found) == self._world_size:
                self._compare([found[rank] for rank in sorted(self._incomplete.pop(summary["step"]))])
            elif "non-finite" not in self._familiar and _has_own_nan(summary):
                self._seen.add("non-finite")
                self._suspect = sorted({*self._suspect, summary["step"]})[:3]  # the others may not have checked it
        while len(self._incomplete) > MAX_INCOMPLETE:
            self._incomplete.popitem(last=False)

    def _compare(self, summaries: list[Message]) -> None:
        step = summaries[0]["step"]
        self._num_checks += 1
        self._window.append(summaries)
        self._journal.checked(summaries)
        differences = _differences(summaries)
        if not differences - self._familiar and not self._suspect:
            self._last_sound = step if not differences or self._last_sound else None
        if differences - self._familiar or (differences and step >= self._ask_from):
            self._seen |= differences
            self._suspect = sorted({*self._suspect, step})[:3]
        if self._num_checks % (WINDOW // 2) == 0:
            self._judge_window()

    def _judge_window(self) -> None:
        by_rank = [[e for row in self._window for e in translate.from_summary(row[r])] for r in range(self._world_size)]
        self._run(Occasion.WATCHED_WINDOW, Evidence.of(translate.recording(by_rank)))

    def decide(self) -> Message:
        """What every rank should do next."""
        everyone = len(self._latest) == self._world_size
        leaving = everyone and all(message["leaving"] for message in self._latest.values())
        if self._answers is not None and len(self._answers) == self._world_size:
            self._judge_details(self._answers)
            self._answers = None
        # A drift is told from its cause by the checks that follow it, so wait for them while they come.
        quiet = leaving or any(message["quiet"] > 1 for message in self._latest.values())
        later = self._suspect and self._window and self._window[-1][0]["step"] > self._suspect[0]
        if self._answers is None and self._suspect and (later or quiet):
            steps = [*filter(None, [self._last_sound]), *self._suspect]
            self._orders, self._answers, self._suspect = (
                {"request": self._orders.get("request", 0) + 1, "steps": steps},
                {},
                [],
            )
        if everyone and all("calls" in message and not message["broken"] for message in self._latest.values()):
            self._judge_standstill()
        if self._settings.on_fault == "stop" and any(finding.severity == "error" for finding in self._findings):
            self._orders = {"stop": True}
        elif leaving and self._answers is None:
            self._judge_window()
            self._orders = {"done": True}
        broken = [rank for rank, message in self._latest.items() if message["broken"]]
        self._journal.publish(
            self._findings, self._num_checks, broken, final=self._latest[0]["leaving"] or "stop" in self._orders
        )
        return self._orders

    def _judge_details(self, answers: dict[int, list[Message]]) -> None:
        details = [answers[rank] for rank in range(self._world_size)]
        ranks = translate.recording([[e for entry in own for e in translate.from_details(entry)] for own in details])
        traced = translate.recording([[e for entry in own for e in translate.births(entry)] for own in details])
        if not self._run(Occasion.WATCHED_STEP, TRACE_NAN.with_result(Evidence.of(ranks, watched=True), traced)):
            # Nothing new: a fault that was already reported, or a difference that the script means to have.
            self._num_idle_requests += 1
            self._ask_from = max(self._orders["steps"]) + 2 ** min(self._num_idle_requests, 12) - 1
            self._familiar |= self._seen

    def _judge_standstill(self) -> None:
        latest = [self._own_frames(self._latest[rank]) for rank in range(self._world_size)]
        quiet = min(message["quiet"] for message in latest)
        usual = max((row[0]["seconds"] for row in self._window if row[0]["step"] > 1), default=STALL_SECONDS)
        stalled = quiet > self._settings.hang_seconds
        rules = Occasion.STANDSTILL if stalled or quiet > max(STALL_SECONDS, STALL_STEPS * usual) else Occasion.PAUSE
        stacks = tuple(
            f"rank {rank} is at "
            + (" < ".join(f"{file}:{line} ({name})" for file, line, name in reversed(message["stack"])) or "its exit")
            for rank, message in enumerate(latest[:16])
        )
        recording = translate.recording(translate.from_standstills(latest))
        self._run(rules, Evidence.of(recording, stalled=stalled, watched=True), stacks)

    def _own_frames(self, message: Message) -> Message:
        frames = [[file, line, name] for path, line, name in message["stack"] if (file := self._sites.user_file(path))]
        return {**message, "stack": frames}

    def _run(self, occasion: Occasion, evidence: Evidence, notes: tuple[str, ...] = ()) -> bool:
        """Reports each finding once, and none that is a symptom of an earlier one. Says whether any was new."""
        found = [
            replace(finding, notes=finding.notes + notes)
            for finding in judging.judge(evidence, occasion=occasion).findings
        ]
        known = {(finding.cause, finding.severity) for finding in self._findings}
        kept = judging.arrange([*self._findings, *found])
        new = [finding for finding in found if finding in kept and (finding.cause, finding.severity) not in known]
        self._findings = [
            finding for finding in self._findings if all(finding.cause != other.cause for other in new)
        ] + new
        for finding in new:
            self._journal.announce(finding)
        return bool(new)


def _has_own_nan(summary: Message) -> bool:
    return not math.isfinite(summary["loss"] or 0) or (summary["sent_non_finite"] and not summary["loss_scaled"])


def _differences(summaries: list[Message]) -> set[str]:
    first = summaries[0]
    parts = ("weights", "buffers", "gradients", "received")
    found = {part for s in summaries for part in parts if s["digests"].get(part) != first["digests"].get(part)}
    found |= {key for s in summaries for key in ("settings", "collectives") if s.get(key) != first.get(key)}
    if any(not math.isfinite((s["loss"] or 0) + (0 if s["loss_scaled"] else s["grad_norm"])) for s in summaries):
        found.add("non-finite")
    sent, received, magnitudes = zip(*(summary["checksum"] for summary in summaries))
    limit = sum_tolerance(first["reduced_in"], len(summaries)) * (sum(map(abs, sent)) + sum(magnitudes))
    return found | ({"checksum"} if abs(sum(sent) - received[0]) > limit else set())
