"""How the workers of both frameworks run a test and report it."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, TextIO

from samestep.doctor.messages import Attempt, Done, Message, Trying, encode

FURTHER_TRIES = 5  # of a test that gave a wrong result
# How the frameworks say that a build has no such kernel or collective.
LACKING = re.compile(
    r"not implemented|not supported|does not support|unsupported|invalid scalar type|no kernel image|no registered",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Flaw:
    """A case of a test that did not give the right result."""

    kind: Literal["wrong", "quirk", "lacking"]
    text: str  # for what is lacking, the name of the type


def is_lacking(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or bool(LACKING.search(str(error)))


class Reporter:
    def __init__(self, output: TextIO) -> None:
        self._output = output
        self.rank = int(os.environ.get("RANK", "0"))

    def say(self, message: Message) -> None:
        print(encode(message), file=self._output, flush=True)

    def attempt(
        self,
        trial: Attempt,
        test: Callable[[], Iterable[Flaw]],
        connects: bool = False,
        on_any_rank: Callable[[bool], bool] = bool,
    ) -> None:
        """`on_any_rank` lets the ranks of a collective agree on whether to try again."""
        self.say(Trying(self.rank, trial, connects))
        flaws = list(test())
        problems = _texts(flaws, "wrong")
        repeated = on_any_rank(bool(problems)) and self._repeats(trial, test, on_any_rank)
        self.say(Done(self.rank, trial, problems, repeated, _texts(flaws, "quirk"), _texts(flaws, "lacking")))

    def _repeats(self, trial: Attempt, test: Callable[[], Iterable[Flaw]], on_any_rank: Callable[[bool], bool]) -> bool:
        for _ in range(FURTHER_TRIES):
            self.say(Trying(self.rank, trial))
            if on_any_rank(bool(_texts(test(), "wrong"))):
                return True
        return False


def _texts(flaws: Iterable[Flaw], kind: str) -> list[str]:
    return list(dict.fromkeys(flaw.text for flaw in flaws if flaw.kind == kind))
