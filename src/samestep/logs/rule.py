"""What a rule for logs is. Each module in logs/rules holds one, called RULE."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from samestep.causes import Cause
from samestep.logs import rules
from samestep.logs.aligned import Logs
from samestep.outcomes import Outcome, Result

# Reasons that several rules give. The report lists all that was skipped for one reason together.
NOT_LOGGED = "not logged"
NO_GOOD_LOG = "no good log to compare with"
TOO_FEW_VALUES = "too few values"
ENDS_NON_FINITE = "no finite value at the end"
AFFECTED_TOO = "affected too, but only the first is reported"


@dataclass(frozen=True)
class LogRule:
    """`check` speaks of columns by their names. One is in order if some rule passes it, and none blames or skips it."""

    cause: Cause
    topic: str
    check: Callable[[Logs], Iterable[Result]]
    priority: int  # among findings at one step the lowest leads, so a cause has a lower one than its symptoms

    def judge(self, logs: Logs) -> Outcome:
        return Outcome.of(self.cause.name, self.topic, self.check(logs))


def all_rules() -> list[LogRule]:
    names = [f"{rules.__name__}.{module.name}" for module in pkgutil.iter_modules(rules.__path__)]
    return sorted((importlib.import_module(name).RULE for name in names), key=lambda rule: rule.priority)
