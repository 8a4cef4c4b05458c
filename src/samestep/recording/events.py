"""The facts that a probe can state. Steps count from 1; an event belongs to the step that follows it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
import xxhash

from samestep.recording.names import MODEL as MODEL  # released under this module

FORMAT_VERSION = 3
FLOAT32_EPSILON = 2.0**-23
HALF_EPSILONS = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
MAX_ROWS = 4096  # an input with more has no digests of its rows
MAX_REDUCTIONS_PER_STEP = 64  # of the ops that are recorded outside a trace

Sketches = dict[str, np.ndarray]
GroupSettings = tuple[dict[str, float], ...]  # an optimizer's numbers, for each group of parameters
Kind = Literal["parameter", "frozen", "buffer", "running-statistic", "gradient", "slot"]
# not-rewritten: the name of a variable that holds one rank's batch size, and that the reference left as it was.
# lookup: a scheduler's variable that the script looked for in vain.
NoteKind = Literal[
    "altered", "unchecked", "unsupported", "estimate", "library", "widened", "not-rewritten", "half", "lookup"
]
GuessKind = Literal["batch-size", "world-size", "degree", "input", "draw"]
# Where a weight's first values came from. `copied` are random ones that replaced the tensor's own random start.
Origin = Literal["drawn", "copied", "constant", "loaded"]
Stage = Literal["dataset", "collate"]
Moment = Literal["train", "eval", "updated"]
# How the reference's own tensor relates to the ranks' tensors joined. Empty in a recording of the ranks.
# `reordered` has the same rows in another order, and `misaligned` in an order that the step's other tensors lack.
Match = Literal["", "equal", "reordered", "misaligned", "substituted", "differs"]
AUTOCAST_OFF = "autocast was off, so that rounding cannot hide a fault"
AUTOCAST_UNCHECKED = "overflow and rounding under autocast"
NO_SUCH_GPU = "a rank chose a GPU that this machine does not have"
SHARED_GPUS = "peer-to-peer copies (ranks that share a GPU talk over sockets)"
TORCH_GENERATOR = "torch"
FIRST_SEED = "first seed"  # the Setting with the seed that a process had before the script chose any
DEVICE = "device"  # the Setting that names the real GPUs, once the script has asked for one
SPLIT = "split"  # the Setting that says how a watched job's model is split, if it is
EMULATED = "GPUs were emulated on the CPU"


class LibraryLine(NamedTuple):
    package: str  # with its version
    file: str
    line: int


class _FileAndLine(NamedTuple):
    file: str
    line: int


class Site(_FileAndLine):
    """A line of the user's code, and the line of a library that it led to. `file` is empty if only a library ran.

    As a tuple it is the pair that the first release made it, so `library` is no item of it.
    """

    library: LibraryLine | None = None

    def __new__(cls, file: str, line: int, library: LibraryLine | None = None) -> Site:
        site = super().__new__(cls, file, line)
        site.library = library
        return site

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and getattr(other, "library", self.library) == self.library

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = _FileAndLine.__hash__

    def __str__(self) -> str:
        if self.file or self.library is None:
            return f"{self.file}:{self.line}"
        return f"{self.library.file.rpartition('-packages/')[2]}:{self.library.line}"


@dataclass(frozen=True)
class Blob:
    """A tensor in the store, by content."""

    digest: str
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Piece:
    """Where the values that a rank holds lie in the tensor that one device would hold."""

    whole: tuple[int, ...]  # that tensor's shape
    start: tuple[int, ...]  # the index of the first value
    # For each axis, the start and length of each stretch that the rank holds. Empty if the values are one block.
    stretches: tuple[tuple[tuple[int, int], ...], ...] = ()
    flat: bool = False  # the values are a stretch of the flattened tensor, and `start` counts in that
    within: tuple[int, ...] = ()  # the shape of the piece, if the values are only a stretch of it, flattened
    offset: int = 0  # where that stretch begins
    term: int = 0  # pieces in one place with different numbers here are no copies: the tensor is their sum
    share: float = 1.0  # the factor on this term
    assumed: bool = False  # nothing showed in which order the ranks' pieces lie


@dataclass(frozen=True)
class Value:
    """A named tensor at one moment. The sketches of a tensor's distinct pieces add up to that of the whole."""

    blob: Blob
    sketch: np.ndarray
    kind: Kind
    sharded: bool = False  # whether it has a piece
    written_at: Site | None = None
    written_outside: bool = False  # last written outside any model's forward pass
    piece: Piece | None = None  # None if the rank holds all of it
    norm_only: bool = False  # the sketch holds just the norm, so only the digests can tell copies apart

    def __post_init__(self) -> None:
        if self.piece:
            object.__setattr__(self, "sharded", True)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.piece.whole if self.piece else self.blob.shape


@dataclass(frozen=True)
class Event:
    step: int


@dataclass(frozen=True)
class Start(Event):
    """A process says who it is. A later Start replaces an earlier one."""

    pid: int
    rank: int
    world_size: int
    machine: dict[str, str]
    backend: str = ""


@dataclass(frozen=True)
class Note(Event):
    kind: NoteKind
    text: str


@dataclass(frozen=True)
class Setting(Event):
    """An option of a library's that advice may depend on. One that the installed version lacks is never stated."""

    name: str
    value: str
    site: Site | None = None  # where it was chosen
    role: Literal["", "local-count"] = ""  # local-count: it makes each rank divide the loss by its own count


@dataclass(frozen=True)
class Guess(Event):
    """The reference did something that one device may not have done.

    It rewrote a variable, for this and all later steps, or it joined the shards' inputs or draws.
    """

    kind: GuessKind
    subject: str  # the variable's name, or the line


@dataclass(frozen=True)
class Landmark(Event):
    """Where the script did something that a finding may want to point at."""

    kind: Literal["wrap", "optimizer", "scheduler", "seed", "shuffle", "save", "load", "load-optimizer"]
    site: Site | None


@dataclass(frozen=True)
class State(Event):
    """A model's tensors when first called with gradients (train) or without (eval), or after the update.

    In a replay these are the run's own values, just before the recorded ones replace them. A later State of the
    same step and moment replaces an earlier one, which was taken at a trial forward pass.
    """

    moment: Moment
    model: str
    values: dict[str, Value]
    site: Site | None = None
    unread: tuple[str, ...] = ()  # after the update: those that no forward pass of the step read as it found them
    edited: tuple[str, ...] = ()  # after the update: those that the script wrote to itself, since the step began
    origins: dict[str, Origin] = field(default_factory=dict)  # before the first update
    tied: dict[str, str] = field(default_factory=dict)  # before the first update: a tensor's other names, and its own


@dataclass(frozen=True)
class Usage(Event):
    """What the first forward pass did with a weight's output features, which shows how a shard of them is laid out.

    made: a product gave `length` rows of them. whole: another product took them all. stretch: `length` of them were
    cut out, from `start`. view: such a stretch was given the `shape`. reordered, gathered: they were indexed, or sent
    to other ranks. joined: the weight's input was put together from stretches whose lengths are `shape`. picked: that
    input was indexed.
    """

    weight: str
    axis: int  # of the weight
    how: Literal["stretch", "view", "whole", "made", "joined", "reordered", "gathered", "picked"]
    start: int = 0
    length: int = 0
    shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class Activation(Event):
    """A tensor that another rank sent enters a model, and wants a gradient: this rank is a later pipeline stage."""

    sender: int
    site: Site | None


@dataclass(frozen=True)
class Loader(Event):
    site: Site | None
    dataset_type: str
    dataset_size: int | None
    num_batches: int | None


@dataclass(frozen=True)
class Epoch(Event):
    """One pass over a loader begins. `key` names the same pass on every rank and in the reference."""

    key: str
    dataset: int
    dataset_size: int | None
    batch_size: int | None
    shuffled: bool
    sites: tuple[Site, ...]
    batched: bool = True  # if not, the dataset makes whole batches, and each counts as one sample
    samplers: tuple[str, ...] = ()  # the classes of the sampler and of those that it wraps, outermost first
    dataset_type: str = ""
    sampler_epoch: int | None = None  # what the sampler's set_epoch was last given, if it has one
    sampler_site: Site | None = None  # where a distributed sampler was made

    @staticmethod
    def key_of(step: int, line: str, count: int) -> str:
        """`count` is that of the passes which the line began earlier in the step."""
        return f"{step}|{line}|{count}"

    @property
    def line(self) -> str:
        """The one that began the pass."""
        return self.key.partition("|")[2].rpartition("|")[0]


@dataclass(frozen=True)
class Order(Event):
    """Every index that the sampler has for a pass, skipped ones included. A reference states its own."""

    key: str
    indices: np.ndarray
    num_batches: int


@dataclass(frozen=True)
class OrderStart(Event):
    """The first indices that the reference's own sampler gives, where it has no end."""

    key: str
    indices: np.ndarray


@dataclass(frozen=True)
class Fetch(Event):
    """A batch was handed to the script. `samples` holds a digest for each; `stored` is their pickle."""

    key: str
    samples: tuple[str, ...]
    stored: str | None
    # By stage: the generators that it drew from for this batch, each with a digest of the state that it began in.
    drawn_from: dict[Stage, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Noisy(Event):
    """A stage of a loader gives one sample other values each time."""

    dataset: int
    stage: Stage
    site: Site | None


@dataclass(frozen=True)
class Collated(Event):
    """A line of collate_fn padded a tensor of the reference's batch, or else first made one of its shape."""

    shape: tuple[int, ...]
    site: Site | None


@dataclass(frozen=True)
class Evaluate(Event):
    """The batch last fetched in this pass went through a model in evaluation mode, without gradients."""

    key: str


@dataclass(frozen=True)
class Skip(Event):
    key: str
    num_batches: int | None


@dataclass(frozen=True)
class EpochEnd(Event):
    key: str


@dataclass(frozen=True)
class Census(Event):
    """A digest of each field of a dataset's first samples, read with fixed seeds after the run.

    The digest of a lone integer starts with `#`. That of a field which is random all the same is empty.
    """

    dataset: int
    samples: tuple[tuple[str, ...], ...]
    complete: bool
    site: Site | None = None  # where the dataset hands out a sample, or else where it was made

    @staticmethod
    def is_integer(digest: str) -> bool:
        return digest.startswith("#")

    @staticmethod
    def name_of(sample: tuple[str, ...]) -> int:
        return xxhash.xxh3_64_intdigest("".join(sample).encode())


@dataclass(frozen=True)
class Contents(Event):
    """A name for every sample of a dataset that is too large for a census, and not the same on all ranks.

    It is a digest of the sample, or else its index in `base`, a larger dataset that this one is a part of.
    """

    dataset: int
    names: np.ndarray
    base: str = ""


@dataclass(frozen=True)
class Pipeline(Event):
    """The samples of an input pipeline that the script spreads over its replicas, counted after the run."""

    site: Site | None
    num_distinct: int | None  # None if it could not be read to its end
    batch_size: int = 0  # of all replicas together


@dataclass(frozen=True)
class Input(Event):
    """A tensor without gradient enters a model, or meets a model's output on the way to the loss."""

    key: str
    blob: Blob
    site: Site | None
    to_model: bool
    tower: int = 0
    statistic: Site | None = None
    match: Match = ""
    padded: bool = False
    cut_at: Site | None = None  # the line that took it out of a loader's batch
    taken_at: Site | None = None  # the line that took it out of a larger tensor, with no loader
    rows: np.ndarray | None = field(default=None, compare=False)  # a digest for each, as the script made them


@dataclass(frozen=True)
class Windows(Event):
    """Digests of which parts of its loader's batches a step used, and of those batches' shapes."""

    parts: str
    shapes: str


@dataclass(frozen=True)
class WrapperCall(Event):
    """A forward pass with gradients goes through DistributedDataParallel."""

    site: Site | None
    syncs: bool
    buffers: dict[str, str] = field(default_factory=dict)  # their digests, before it broadcasts the first rank's


@dataclass(frozen=True)
class ModuleCall(Event):
    """Gives a number to a line's call of a module, or of backward, when it is first made."""

    number: int
    module: str
    site: Site | None


@dataclass(frozen=True)
class Scaling(Event):
    """A single number that carries gradients, such as the loss, is multiplied or divided by one that does not."""

    site: Site | None
    factor: float


@dataclass(frozen=True)
class Draw(Event):
    key: str
    blob: Blob
    site: Site | None
    kind: Literal["dropout", "noise", "order"]
    module: str
    constant: bool
    tower: int = 0
    match: Match = ""


@dataclass(frozen=True)
class Chance(Event):
    """The reference used randomness that cannot be replayed, such as NumPy's."""


@dataclass(frozen=True)
class Normalise(Event):
    """A layer normalises with statistics of the rows that it was given."""

    key: str
    module: str
    rows: int
    sites: tuple[Site, ...]
    tower: int = 0
    is_layer: bool = True  # if not, the function was called by code that converting the layers would not reach


@dataclass(frozen=True)
class Backward(Event):
    loss: float | None
    site: Site | None
    tower: int = 0
    op: int | None = None
    in_forward: bool = False  # it runs inside a model's forward pass


@dataclass(frozen=True)
class Update(Event):
    """An optimizer step that has finished, with the gradients that it was given.

    `parts` are what single backward passes added to the gradient, before any reduction. `copies` are the same
    for models that no optimizer holds. `stale` names gradients that still held an earlier step's values.
    """

    optimizer: str
    site: Site | None
    settings: GroupSettings
    gradients: dict[str, Value]
    unclipped: Sketches = field(default_factory=dict)
    parts: tuple[Sketches, ...] = ()
    copies: tuple[Sketches, ...] = ()
    stale: tuple[str, ...] = ()
    optimizer_state: dict[str, str] = field(default_factory=dict)
    clip_site: Site | None = None
    edits: tuple[Site, ...] = ()
    clear_site: Site | None = None
    epsilon: float = FLOAT32_EPSILON
    skipped: bool = False
    loss_scale: float = 1.0
    scale_sites: tuple[Site, ...] = ()  # where the loss scale was loaded, and used
    reduces: bool = False  # the optimizer itself reduces the gradients over the ranks
    draws: bool = False  # it draws random numbers
    in_half: bool = False  # it computes in half precision
    by_hand: bool = False  # there is no optimizer: the script writes to the weights itself
    stored: tuple[str, ...] = ()  # the gradients that lie in the store
    group_sizes: tuple[int, ...] = ()
    # The weights of which the rank computed with a part only. FSDP and ZeRO gather theirs first, so they have none.
    slices: dict[str, Piece] = field(default_factory=dict)
    arrivals: tuple[str, ...] = ()  # under ZeRO: the weights, in the order that backward passes gave their gradients
    norm_rounding: float = 0.0  # of the clipped gradient's norm in float32, as a share of it


@dataclass(frozen=True)
class Handed(Event):
    """The reference's optimizer took its step with these of the ranks' gradients, and with these settings."""

    gradients: tuple[str, ...]
    settings: GroupSettings


@dataclass(frozen=True)
class OptimizerState(Event):
    """What an optimizer held before its first recorded update, if it had made others unrecorded.

    For each weight, its slots by name. `whole` is false if some were neither tensors nor numbers.
    """

    slots: dict[str, dict[str, Value | float]]
    whole: bool = True


@dataclass(frozen=True)
class GeneratorState(Event):
    """The global random generators once a step had its data. `stored` names them in the store."""

    stored: str


@dataclass(frozen=True)
class Restored(Event):
    """A replay gave an optimizer the state in a snapshot. `whole` is false if some of it did not fit."""

    whole: bool


@dataclass(frozen=True)
class Collective(Event):
    """A rank enters its `number`-th collective on `group`. `checksum` is linear in what it sends."""

    group: str
    members: tuple[int, ...]
    number: int
    kind: str
    size: int
    dtype: str
    site: Site | None
    subject: str = ""
    reduction: str = ""
    checksum: np.ndarray | None = None
    digest: str = ""
    drops_gradient: bool = False
    magnitude: float = 0.0  # the norm of what it sends, where the checksum is too short to tell
    path: tuple[int, ...] = ()  # the ModuleCalls of this step since its previous collective
    in_backward: bool = False
    equal_sizes: bool = False  # a gather of the kind that takes as many values from every rank
    in_forward: bool = False  # of a model
    joins_slices: bool = False  # of a layer, as far as can be told from how it is called

    @property
    def is_reduction(self) -> bool:
        return self.kind in ("all_reduce", "reduce", "reduce_scatter")


@dataclass(frozen=True)
class Completed(Event):
    """A collective returned. `digests` has one entry for each tensor received."""

    group: str
    number: int
    checksum: np.ndarray | None = None
    digests: tuple[str, ...] = ()


@dataclass(frozen=True)
class Transfer(Event):
    """A rank posts a send or a receive. The `number`-th send to a peer meets that peer's `number`-th receive."""

    group: str
    peer: int | None  # None if it receives from any rank
    sends: bool
    number: int
    size: int
    dtype: str
    site: Site | None
    in_forward: bool = False  # of a model


@dataclass(frozen=True)
class Awaits(Event):
    """A rank begins to wait for the `index`-th Transfer that it posted. With None, it has stopped waiting."""

    index: int | None
    site: Site | None = None


@dataclass(frozen=True)
class Race(Event):
    """`op` used a tensor of an asynchronous collective that the script had not waited for."""

    kind: str
    started_at: Site | None
    op: str
    used_at: Site | None
    writes: bool
    subject: str = ""


@dataclass(frozen=True)
class Read(Event):
    """The script took numbers out of a tensor: to log them, or to branch on them."""

    site: Site | None
    values: tuple[float, ...]
    shared: bool = False  # they were computed from the result of a collective


@dataclass(frozen=True)
class Scored(Event):
    """A model is called without gradients. `key` is the pass that was read last, if any."""

    model: str
    key: str
    from_batch: bool  # its input came straight from that pass
    rows: np.ndarray  # a digest for each row of its first input
    site: Site | None


@dataclass(frozen=True)
class ScoredByChance(Event):
    """Random numbers went into the reference's evaluation, and they are not those that the ranks drew."""


@dataclass(frozen=True)
class Reported(Event):
    """The script printed or logged numbers, some time after a `Scored` and before it trained again."""

    sites: tuple[Site, ...]  # innermost first
    wording: str  # a digest of the text without its numbers
    numbers: tuple[str, ...]  # as they were written
    labels: tuple[str, ...]  # the word before each


@dataclass(frozen=True)
class Saved(Event):
    """The floating-point tensors that went into a file, by their keys in it. An optimizer's state is left out."""

    site: Site | None
    path: str  # empty if it is not known, or each rank has its own
    tensors: dict[str, Value]
    accumulated: tuple[str, ...] = ()  # those that took in results of collectives over several steps


@dataclass(frozen=True)
class Progress(Event):
    """All that an update starts from, in the steps that follow a save or a restart."""

    optimizer: str
    tensors: dict[str, Value]
    trained: tuple[str, ...]  # the models that optimizers have updated since
    slots: dict[str, Sketches]  # by weight
    settings: GroupSettings
    inputs: tuple[str, ...]  # a digest for each call of a model
    losses: tuple[float, ...]
    generators: dict[str, str]  # digests of their states at the step's first call


@dataclass(frozen=True)
class Summary:
    """Figures of a tensor that add up over shards, whichever axis holds the samples. They skip NaN and Inf."""

    shape: tuple[int, ...]
    total: float
    squares: float
    magnitudes: float  # the sum of absolute values, which normalising does not fix as it does the other two
    low: float
    high: float
    num_nan: int = 0
    num_inf: int = 0


@dataclass(frozen=True)
class Op(Event):
    """One operation. `inputs` are the numbers of the ops that made its operands.

    A traced step has every op; other steps have only those that reduce many values to one.
    """

    number: int
    key: str
    name: str
    site: Site | None
    module: str
    output: Summary
    backward: bool = False
    inputs: tuple[int, ...] = ()
    operands: tuple[Summary, ...] = ()
    constants: tuple[float, ...] = ()  # its arguments that are plain floats
    differentiable: bool = False
    count: float | None = None
    stored: str | None = None
    tower: int = 0
    recomputable: bool = True  # a rerun can store its operands, for the CPU to repeat it

    @property
    def direction(self) -> str:
        return "backward" if self.backward else "forward"

    def instance(self, index: int) -> str:
        """How a plan names the `index`-th op with this key."""
        return f"{self.key}|{index}"


@dataclass(frozen=True)
class Recomputed(Event):
    """How far an op's output lies from the same op on a fresh process's CPU, relative to its size."""

    key: str
    rank: int
    error: float


@dataclass(frozen=True)
class Pulse(Event):
    """A watched step: the rank's own gradient norm, the step's time, and the part before it needed the others."""

    local_norm: float | None
    seconds: float
    busy_seconds: float


@dataclass(frozen=True)
class Tally(Event):
    """Counts since the start of a watched run, whose single events are not kept."""

    backwards: int
    collectives: int


@dataclass(frozen=True)
class Standstill(Event):
    """A watched rank has made no progress for a while. The stack's innermost line comes last."""

    seconds: float
    stack: tuple[Site, ...]


@dataclass(frozen=True)
class Failure(Event):
    traceback: str
    time: float
    in_collective: bool = False
    stack: tuple[Site, ...] = ()  # the user's lines, the innermost last


@dataclass(frozen=True)
class ThreadFailure(Event):
    """A thread died. The process goes on, and may wait for it for ever."""

    traceback: str


@dataclass(frozen=True)
class End(Event):
    """The script finished by itself, or we stopped it with enough steps recorded."""

    reason: Literal["finished", "stopped"]
