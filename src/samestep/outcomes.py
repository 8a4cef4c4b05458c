"""How a rule ends: passed, failed, or skipped with a reason. A report's `in order` and `not checked` come from here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from samestep.findings import Finding, RuleStatus


@dataclass(frozen=True)
class Passed:
    """The rule looked, and found `topic` in order. With no topic, there is nothing to list."""

    topic: str = ""
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.topic} ({self.detail})" if self.detail else self.topic


@dataclass(frozen=True)
class Skipped:
    """The rule cannot speak for `topic`."""

    topic: str
    reason: str = ""  # empty only if the topic says why

    def __str__(self) -> str:
        return f"{self.topic} ({self.reason})" if self.reason else self.topic


Result = Finding | Passed | Skipped


@dataclass(frozen=True)
class Outcome:
    """All that one rule said about one run."""

    cause: str
    topic: str  # what is not in order if the rule failed
    results: tuple[Result, ...]

    @staticmethod
    def of(cause: str, topic: str, results: Iterable[Result]) -> "Outcome":
        """Silence is no pass, so a rule that says nothing is skipped."""
        return Outcome(cause, topic, tuple(results) or (Skipped(topic, f"the rule for {cause} did not conclude"),))

    @property
    def findings(self) -> list[Finding]:
        return [result for result in self.results if isinstance(result, Finding)]

    @property
    def skipped(self) -> list[Skipped]:
        return [result for result in self.results if isinstance(result, Skipped)]

    @property
    def passed(self) -> list[Passed]:
        return [result for result in self.results if isinstance(result, Passed) and result.topic]

    @property
    def failed(self) -> bool:
        return any(finding.severity != "note" for finding in self.findings)

    @property
    def status(self) -> RuleStatus:
        if self.failed:
            return RuleStatus(self.cause, "failed")
        if self.skipped:
            return RuleStatus(self.cause, "skipped", "; ".join(map(str, self.skipped)))
        return RuleStatus(self.cause, "passed")


def in_order(outcomes: Sequence[Outcome]) -> tuple[str, ...]:
    """Several rules may share a topic. It is in order only if none of those failed, and none skipped it."""
    passed = dict.fromkeys(entry for outcome in outcomes for entry in outcome.passed)
    spoiled = {outcome.topic for outcome in outcomes if outcome.failed}
    spoiled |= {skipped.topic for outcome in outcomes for skipped in outcome.skipped}
    return tuple(str(entry) for entry in passed if entry.topic not in spoiled)


def not_checked(outcomes: Sequence[Outcome]) -> tuple[str, ...]:
    """Topics that were skipped for one reason share an entry."""
    everything = dict.fromkeys(skipped for outcome in outcomes for skipped in outcome.skipped)
    by_reason: dict[str, list[str]] = defaultdict(list)
    for skipped in everything:
        by_reason[skipped.reason].append(skipped.topic)
    explained_already = by_reason.pop("", [])
    return (*(str(Skipped(", ".join(topics), reason)) for reason, topics in by_reason.items()), *explained_already)
