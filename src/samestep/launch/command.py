"""The user's command line, checked before anything runs."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from samestep.errors import UsageError


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @property
    def bare(self) -> bool:
        """A script with nothing in front of it, which we start as torchrun would."""
        return self.words[0].endswith(".py")

    def argv(self) -> list[str]:
        return (
            [shutil.which("python", path=search_path()) or sys.executable, "-u", *self.words]
            if self.bare
            else list(self.words)
        )

    def on_first_device(self, num_devices: int) -> "Command | None":
        """The command with each list of that many devices, such as `device=0,1`, cut down to its first."""
        listed = re.compile(rf"(^|=)(\[?)(\d+)(?:, ?\d+){{{num_devices - 1}}}(\]?)$")
        words = tuple(
            listed.sub(r"\1\2\3\4", word) if _names_devices(self.words, i) else word
            for i, word in enumerate(self.words)
        )
        return Command(words) if words != self.words else None

    def __str__(self) -> str:
        return shlex.join(self.words)


def _names_devices(words: tuple[str, ...], index: int) -> bool:
    option = words[index].partition("=")[0] if "=" in words[index] else words[index - 1]
    return any(part in option.lower() for part in ("device", "gpu"))


def search_path() -> str:
    """PATH, led by our own environment if it can train but was never activated."""
    path, ours = os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)
    can_train = any(find_spec(name) for name in ("torch", "tensorflow"))
    return (
        os.pathsep.join([ours, path]) if can_train and shutil.which("python") != os.path.join(ours, "python") else path
    )


def parse(words: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> Command:
    words = [words] if isinstance(words, os.PathLike) else words
    try:
        command = Command(tuple(shlex.split(words) if isinstance(words, str) else (str(word) for word in words)))
    except ValueError as error:
        raise UsageError(f"cannot read the command {words!r}: {error}") from None
    if not command.words:
        raise UsageError("no command was given; try `samestep check train.py`")
    program = command.words[0]
    if not command.bare and not shutil.which(program, path=search_path()):
        problem = "is not executable" if Path(program).is_file() else "was not found"
        raise UsageError(f"the command {program!r} {problem}")
    if command.bare or Path(program).name.startswith(("python", "torchrun", "accelerate")):
        own = command.words[: command.words.index("-m")] if "-m" in command.words else command.words
        script = next((word for word in own if word.endswith(".py") and not word.startswith("-")), None)
        if script and not Path(script).is_file():
            raise UsageError(f"the script {script!r} was not found in {Path.cwd()}")
    return command
