"""What the ranks tell rank 0, and what it answers. Between processes they travel as JSON."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from samestep.recording.events import Collective, GroupSettings, LibraryLine, Site

# `local` are a rank's own gradients before any reduction, and `state` is the optimizer's.
Part: TypeAlias = str  # weights, buffers, gradients, local, state, or SHARDS and a digest of which pieces they are
SHARDS = "shards "
# slices: DTensors that the ranks compute with. flat: FSDP1 or ZeRO. by hand: plain shards, stages or experts.
Splitting = Literal["", "slices", "flat", "by hand"]


@dataclass(frozen=True)
class Checksum:
    """Totals over a step's all_reduces. What the ranks sent should add up to what each received."""

    sent: float = 0.0
    received: float = 0.0
    magnitude: float = 0.0  # the norm of what was sent, which bounds the rounding
    dtype: str = "float32"  # the coarsest that was reduced in


@dataclass(frozen=True)
class StepFacts:
    """What is known of a step without reading a tensor."""

    world_size: int = 1
    seconds: float = 0.0
    busy_seconds: float = 0.0  # before it needed the other ranks
    num_backwards: int = 0  # this and the next count from the start of the run
    num_collectives: int = 0
    settings: GroupSettings = ()
    site: Site | None = None
    backward_site: Site | None = None
    libraries: tuple[str, ...] = ()
    split: Splitting = ""


@dataclass(frozen=True)
class StepSummary:
    """One rank's step. Its size does not depend on the model's."""

    step: int
    facts: StepFacts
    loss: float | None
    grad_norm: float | None  # None if the rank holds no whole gradient, or the step was not checked
    local_grad_norm: float | None
    digests: dict[str, str]  # of each Part, and of what the reductions returned under `received`
    checksum: Checksum = field(default_factory=Checksum)
    inputs: str | None = None  # their digest
    loss_scaled: bool = False
    sent_non_finite: bool = False
    last_loss: float | None = None  # where there were several

    @property
    def has_non_finite_gradient(self) -> bool:
        return not math.isfinite(self.grad_norm or 0)


@dataclass(frozen=True)
class TensorFigures:
    name: str
    digest: int
    norm: float  # 0 where it was not measured
    place: int = 0  # ranks with the same number hold copies. It is 0 for a tensor that all of them hold whole


@dataclass(frozen=True)
class ReductionFigures:
    number: int
    size: int
    dtype: str
    reduction: str
    site: Site | None
    sent_total: float
    sent_norm: float
    received_total: float
    received_digest: int


@dataclass(frozen=True)
class NanOrigin:
    op: str
    layer: str  # the name of the last module with weights at or before it, if there is one


@dataclass(frozen=True)
class StepDetails:
    """One rank's step, tensor by tensor. Rank 0 asks for it only when the summaries disagree."""

    summary: StepSummary
    tables: dict[Part, tuple[TensorFigures, ...]]
    reductions: tuple[ReductionFigures, ...]
    nan_origin: NanOrigin | None


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Position:
    """Where a rank is that has stopped making progress."""

    calls: tuple[Collective, ...]  # its last few. A call of all ranks lists no members
    waiting: bool  # in the last of them
    stack: tuple[Frame, ...]  # innermost last
    finished: bool


@dataclass(frozen=True)
class Request:
    number: int
    steps: tuple[int, ...]


@dataclass(frozen=True)
class Answer:
    number: int  # of the request
    details: tuple[StepDetails, ...]


@dataclass(frozen=True)
class SnapshotOrder:
    step: int
    cause: str


@dataclass(frozen=True)
class Saved:
    """A rank's part of a snapshot, or why there is none."""

    step: int
    cause: str
    folder: str = ""
    problem: str = ""


@dataclass(frozen=True)
class Status:
    """One message from a rank."""

    summaries: tuple[StepSummary, ...] = ()
    leaving: bool = False
    broken: bool = False  # our own code failed there
    quiet_seconds: float = 0.0
    answer: Answer | None = None
    position: Position | None = None
    stays: bool = False  # its position is the one that it last sent
    step: int = 0  # that it is in, if it can keep snapshots
    writing: bool = False
    saved: Saved | None = None


@dataclass(frozen=True)
class Orders:
    """What every rank should do next."""

    request: Request | None = None
    stop: bool = False  # end the job
    done: bool = False  # end the watching
    snapshot: SnapshotOrder | None = None


_TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Status, Orders, Request, Answer, Position, Frame, SnapshotOrder, Saved),
        *(StepSummary, StepFacts, Checksum, StepDetails, TensorFigures, ReductionFigures, NanOrigin),
        *(Collective, Site, LibraryLine),
    )
}


_OF_A_CALL = ("step", "group", "members", "number", "kind", "size", "dtype", "site")


def encode(message: Status | Orders) -> str:
    return json.dumps(_plain(message))


def decode(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_revive)


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, Site):
        return {"@": "Site", "file": value.file, "line": value.line, "library": _plain(value.library)}
    if isinstance(value, LibraryLine):
        return {"@": "LibraryLine", **value._asdict()}
    if isinstance(value, Collective):  # most of its fields are for a check, and stay as they are
        return {"@": "Collective", **{name: _plain(getattr(value, name)) for name in _OF_A_CALL}}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return {"@": type(value).__name__, **_plain(vars(value))}


def _revive(fields: dict[str, Any]) -> Any:
    kind = fields.pop("@", None)
    fields = {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}
    return fields if kind is None else _TYPES[kind](**fields)
