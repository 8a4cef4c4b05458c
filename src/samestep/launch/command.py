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

KNOWN_PROGRAMS = ("python", "torchrun", "accelerate")
SHELLS = ("bash", "sh", "zsh")
SCRIPT_HEAD_BYTES = 16_384


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]

    @property
    def bare(self) -> bool:
        """A script with nothing in front of it, which we start as torchrun would."""
        return self.words[0].endswith(".py")

    @property
    def is_python(self) -> bool:
        return self.bare or Path(self.words[0]).name.startswith("python")

    @property
    def program(self) -> str:
        return Path(self.words[0]).name

    @property
    def batch_script(self) -> str | None:
        """The shell script that the command runs, if it was written for sbatch."""
        names = self.words[1:2] if self.program in SHELLS else self.words[:1]
        for name in (name for name in names if os.path.isfile(name) and not name.endswith(".py")):
            with open(name, "rb") as script:
                head = script.read(SCRIPT_HEAD_BYTES)
            if b"\n#SBATCH" in b"\n" + head:
                return name
        return None

    def argv(self) -> list[str]:
        if not self.bare:
            return list(self.words)
        python = shutil.which("python", path=search_path()) or sys.executable
        return [python, "-u", *self.words]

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
    path = os.environ.get("PATH", os.defpath)
    ours = os.path.dirname(sys.executable)
    can_train = any(find_spec(name) for name in ("torch", "tensorflow"))
    activated = shutil.which("python") == os.path.join(ours, "python")
    if can_train and not activated:
        return os.pathsep.join([ours, path])
    return path


def parse(words: str | os.PathLike[str] | Sequence[str | os.PathLike[str]], emulated: Sequence[str] = ()) -> Command:
    """The programs in `emulated` need not be installed."""
    command = Command(_split(words))
    if not command.words:
        raise UsageError("no command was given; try `samestep check train.py`")
    program = command.words[0]
    if not command.bare and command.program not in emulated and not shutil.which(program, path=search_path()):
        problem = "is not executable" if Path(program).is_file() else "was not found"
        raise UsageError(f"the command {program!r} {problem}")
    script = _script(command)
    if script and not Path(script).is_file():
        raise UsageError(f"the script {script!r} was not found in {Path.cwd()}")
    return command


def _split(words: str | os.PathLike[str] | Sequence[str | os.PathLike[str]]) -> tuple[str, ...]:
    if isinstance(words, os.PathLike):
        return (str(words),)
    if not isinstance(words, str):
        return tuple(map(str, words))
    try:
        return tuple(shlex.split(words))
    except ValueError as error:
        raise UsageError(f"cannot read the command {words!r}: {error}") from None


def _script(command: Command) -> str | None:
    """The Python file that the command runs, where we know how its program reads its arguments."""
    if not command.bare and not Path(command.words[0]).name.startswith(KNOWN_PROGRAMS):
        return None
    for word in command.words:
        if word == "-m":  # what follows belongs to a module
            break
        if word.endswith(".py") and not word.startswith("-"):
            return word
    return None
