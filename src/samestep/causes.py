"""The catalogue of causes, for every command. A cause exists because its page does, beside the rule that finds it."""

import difflib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from samestep.errors import UsageError

PAGE_FOLDERS = (Path(__file__).parent / "rules", Path(__file__).parent / "logs" / "rules")


@dataclass(frozen=True)
class Cause:
    name: str
    path: Path

    @property
    def page(self) -> str:
        return self.path.read_text(encoding="utf-8")

    @property
    def summary(self) -> str:
        """The sentence under the page's title."""
        return self.page.splitlines()[2]


@cache
def catalogue() -> dict[str, Cause]:
    """By name, in the order of the alphabet."""
    found = [Cause(path.stem.replace("_", "-"), path) for folder in PAGE_FOLDERS for path in folder.glob("*.md")]
    return {cause.name: cause for cause in sorted(found, key=lambda cause: cause.name)}


def named(name: str) -> Cause:
    if name not in catalogue():
        close = difflib.get_close_matches(name, list(catalogue()), n=1)
        hint = f"did you mean {close[0]}?" if close else "`samestep explain` lists them"
        raise UsageError(f"there is no cause called {name!r}; {hint}")
    return catalogue()[name]
