"""What a check is asked to do, from its arguments and from `[tool.samestep]`."""

import sys
from dataclasses import dataclass
from pathlib import Path

from samestep import causes
from samestep.errors import UsageError
from samestep.launch.command import Command

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEVICES = ("auto", "cpu", "cuda")
DEFAULT_STEPS = 12
DEFAULT_TIMEOUT = 900.0
MAX_RANKS = 256


@dataclass(frozen=True)
class Options:
    command: Command
    ranks: int | None = None
    steps: int = DEFAULT_STEPS
    from_step: int = 1
    single: Command | None = None
    allow: frozenset[str] = frozenset()
    device: str = "auto"
    timeout: float = DEFAULT_TIMEOUT
    keep: bool = False
    ignore: tuple[str, ...] = ()
    resume: Command | None = None

    def __post_init__(self) -> None:
        if self.ranks is not None and not 2 <= self.ranks <= MAX_RANKS:
            raise UsageError(f"the number of ranks must be from 2 to {MAX_RANKS}, not {self.ranks}")
        for name, value in (("steps", self.steps), ("from-step", self.from_step), ("timeout", self.timeout)):
            if not value > 0:
                raise UsageError(f"--{name} must be more than 0, not {value:g}")
        if self.device not in DEVICES:
            raise UsageError(f"--device must be one of {', '.join(DEVICES)}, not {self.device!r}")
        if not all(self.ignore):
            raise UsageError("--ignore takes a pattern for tensors' names, such as 'ema.*'")
        for cause in self.allow:
            causes.named(cause)


def project_settings() -> dict[str, list[str]]:
    """`allow` and `ignore` under `[tool.samestep]`, in the nearest pyproject.toml at or above the working folder."""
    path = next(
        (path for folder in (Path.cwd(), *Path.cwd().parents) if (path := folder / "pyproject.toml").is_file()), None
    )
    if path is None:
        return {}
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("samestep", {})
    except (ValueError, OSError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
    lists = all(isinstance(value, list) and all(isinstance(e, str) for e in value) for value in table.values())
    if set(table) - {"allow", "ignore"} or not lists:
        raise UsageError(
            f'[tool.samestep] in {path} takes two lists, as in allow = ["batch-statistics"] and ignore = ["ema.*"]'
        )
    return table
