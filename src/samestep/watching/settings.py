"""How a run is watched. The command line hands this to the ranks through the environment."""

import json
from dataclasses import asdict, dataclass

from samestep.errors import UsageError

WATCH_VARIABLE = "SAMESTEP_WATCH"
DEFAULT_LOG = "samestep-watch.jsonl"
DEFAULT_HANG_SECONDS = 300.0
DEFAULT_SNAPSHOT_GB = 8.0
OF_OTHER_RANKS = ".others"  # ends the name of a mark beside the report, which the ranks other than 0 leave
ON_FAULT = ("warn", "stop")


@dataclass(frozen=True)
class Settings:
    on_fault: str = "warn"
    every: int | None = None
    log: str = DEFAULT_LOG
    tensorboard: str | None = None
    hang_seconds: float = DEFAULT_HANG_SECONDS
    report: str | None = None  # where rank 0 keeps its report, for the command line to pick up
    snapshot_gb: float = DEFAULT_SNAPSHOT_GB  # for each rank. At 0 there are no snapshots
    command: list[str] | None = None  # that a replay runs
    working_folder: str | None = None

    def __post_init__(self) -> None:
        if self.on_fault not in ON_FAULT:
            raise UsageError(f"on_fault must be warn or stop, not {self.on_fault!r}")
        if (self.every is not None and self.every < 1) or not self.hang_seconds > 0:
            raise UsageError("the steps between checks, and the seconds before a hang, must be more than 0")
        if not self.snapshot_gb >= 0:
            raise UsageError(f"the size limit of a snapshot must be 0 or more, not {self.snapshot_gb:g}")

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def loads(text: str) -> "Settings":
        return Settings(**json.loads(text))
