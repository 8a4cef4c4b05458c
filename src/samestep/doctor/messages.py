"""What a worker tells the doctor, one JSON line each. It says what it is about to try, so a hang can be placed."""

import json
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple, get_args

Kind = Literal["start", "op", "copy", "join", "collective"]


class Attempt(NamedTuple):
    """One test."""

    kind: Kind
    name: str
    where: str  # a device, a pair of them, or a transport


@dataclass(frozen=True)
class Survey:
    rank: int
    machine: dict[str, str]
    num_gpus: int


@dataclass(frozen=True)
class Trying:
    rank: int
    trial: Attempt
    connects: bool = False  # NCCL opens its connections at their first use, which can take a minute


@dataclass(frozen=True)
class Done:
    rank: int
    trial: Attempt
    problems: list[str]  # the wrong results of the first try
    repeated: bool = True  # a further try was wrong too
    quirks: list[str] = field(default_factory=list)  # wrong results that are the framework's own
    lacking: list[str] = field(default_factory=list)  # the types for which this build has no such op or collective

    @property
    def ran(self) -> bool:
        return "float32" not in self.lacking


@dataclass(frozen=True)
class Bandwidth:
    rank: int
    bytes_per_second: float
    world_size: int


@dataclass(frozen=True)
class Finished:
    rank: int
    stage: str


Message = Survey | Trying | Done | Bandwidth | Finished
_TYPES = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> str:
    return json.dumps({"type": type(message).__name__, **asdict(message)})


def decode(line: str) -> Message:
    fields = json.loads(line)
    if "trial" in fields:
        fields["trial"] = Attempt(*fields["trial"])
    return _TYPES[fields.pop("type")](**fields)
