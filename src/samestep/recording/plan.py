"""What the parent asks of the probes in one run. It travels as a JSON file, named in the environment."""

import json
import sys
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

PLAN_VARIABLE = "SAMESTEP_PLAN"
WORLD_VARIABLE = "SAMESTEP_WORLD_SIZE"  # set by a launcher whose own count decides
DEFAULT_WORLD_SIZE = 2
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "NCCL_SOCKET_IFNAME": "lo"}
NO_FLASH_ATTN = "No module named 'flash_attn'"  # a run that fails so is repeated with a stand-in
RELEASE_FILE = "release.json"  # the whole plan of a run that was started early
# ask: end the run on meeting bfloat16, to be started again in float32. own: leave half precision as it is.
# autocast: leave that on too.
Precision = Literal["ask", "float32", "own", "autocast"]
Scheduler = Literal["", "job", "slurm", "mpi"]


@dataclass(frozen=True)
class Changes:
    """What one replay does otherwise than the recorded run did. Probes read these only once the script is running."""

    # How the reference is fed.
    one_by_one: bool = False  # the ranks' micro-batches in turn, instead of joined
    visible_devices: int | None = None  # for a script that refuses to start on one GPU
    own_length: bool = False  # len(loader) is left as it is
    row_order: dict[str, list[list[int]]] = field(default_factory=dict)  # by pass and batch: one device's order
    also_rewrite: list[str] = field(default_factory=list)  # variables that may hold the batch size
    no_degrees: list[str] = field(default_factory=list)  # names such as `ep`, which here must mean something else
    degrees_dividing: int = 0  # settings such as --tp become 1, if they divide this number of ranks

    # Controls for the reference's guesses.
    leave_alone: list[str] = field(default_factory=list)  # variables that are not rewritten
    reverse: bool = False  # the shards are joined last first
    first_shard: bool = False  # the first shard alone, so that nothing is joined

    # Controls for the reference's scores.
    spoil_scores: bool = False  # a model that evaluates gives other outputs, to show which numbers follow from them
    dawdle: bool = False  # it takes longer, to show which numbers are times
    own_evaluation: bool = False  # evaluations read the script's own loaders

    # Suspected causes, removed.
    gradient_factor: float = 1.0  # on each backward pass, so small that no clipping limit binds
    hand_over: bool = False  # the reference is given the ranks' misaligned rows
    nudge: int = 0  # weights move by one part in 2^16; the value seeds the directions, and its sign flips them
    shard_statistics: bool = False  # the reference normalises each rank's rows apart
    pad_globally: bool = False  # each rank gets its rows of the jointly collated batch
    gather_gradients: bool = False  # all_gather carries gradients back

    # Tracing. An op is named by its key and its index among the ops with that key.
    trace_step: int | None = None
    trace_until: int | None = None  # the steps up to this one are traced too
    replaced_outputs: dict[str, str] = field(default_factory=dict)  # op -> stored tensor that takes its output's place
    replaced_by_step: dict[str, dict[str, str]] = field(default_factory=dict)  # the same, for each traced step
    replaced_divided_by: dict[str, int] = field(default_factory=dict)  # op -> what its stored tensor is divided by
    replace_by_rank: bool = False  # each rank takes its own rows of those tensors
    suspect: str = ""  # the op whose operands are stored

    @property
    def only_observe(self) -> bool:
        return self == Changes(trace_step=self.trace_step, suspect=self.suspect)

    @property
    def of_degrees(self) -> "Changes":
        return Changes(degrees_dividing=self.degrees_dividing, no_degrees=self.no_degrees)

    def traces(self, step: int) -> bool:
        return self.trace_step is not None and self.trace_step <= step <= (self.trace_until or self.trace_step)

    def __or__(self, more: "Changes") -> "Changes":
        """These changes, with those that `more` makes on top."""
        return replace(
            self, **{name: value for name, value in vars(more).items() if value != getattr(NO_CHANGES, name)}
        )


NO_CHANGES = Changes()


@dataclass(frozen=True)
class Plan:
    # record: the ranks, as they are. reference: one rank fed all ranks' data. rerun: each rank fed its own.
    mode: Literal["record", "reference", "rerun"] = "record"
    folder: str = ""
    store: str = ""
    source: str = ""
    root: str = ""  # the folder that locations are relative to
    world_size: int | None = None
    device: str = "auto"
    # The variables for a script that asks for a scheduler's: a batch job's, or each task's under SLURM or Open MPI.
    scheduler: Scheduler = ""
    steps: int = 12
    from_step: int = 1
    start_step: int = 1  # a replay takes the script's first step for this one, and loads its snapshot
    last_step: int | None = None
    # A recording goes on past its steps, as far as `last_step`, until it has seen these events.
    awaited: tuple[str, ...] = ()
    shorten: bool = True  # skip the middle of long epochs and evaluations
    writable: str = ""  # if set, Python may write only below this folder
    precision: Precision = "ask"
    # To learn whose a crash is. unobserved: only what lets the script run here. plain: no virtual GPUs either.
    crash_control: Literal["", "unobserved", "plain"] = ""
    fixed_randomness: bool = False  # randomness that cannot be replayed is made equal on all ranks
    # For --resume. The unbroken run goes on past a save that has left all of `needed_files`. The resumed one starts
    # from the files that the run named in `source` had then.
    restart: Literal["", "unbroken", "resumed"] = ""
    needed_files: tuple[str, ...] = ()  # patterns. A Setting says which path each one matched
    first_seed: int | None = None  # for the framework's generator, until the script sets one
    # For `samestep replay`: each rank's files of a snapshot, which `from_step` is to be the step of.
    snapshot_steps: tuple[str, ...] = ()
    snapshot_states: tuple[str, ...] = ()
    snapshot_optimizer: int = 0
    snapshot_stand_ins: tuple[int, ...] = ()  # the ranks that are given another rank's part
    lacks_flash_attn: bool = False  # the script imports it, and it is not installed
    placement: str = ""  # where the ranks' plain tensors lie in one device's model: see placement.py
    changes: Changes = field(default_factory=Changes)
    held: bool = False  # wait for RELEASE_FILE once the framework is imported

    def save(self, path: Path) -> None:
        """A process that waits for the file never sees half of it."""
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self)))
        partial.replace(path)

    @staticmethod
    def load(path: str | Path) -> "Plan":
        return Plan.from_fields(json.loads(Path(path).read_text()))

    @staticmethod
    def from_fields(fields: dict[str, Any]) -> "Plan":
        tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        return Plan(**{**fields, **tuples, "changes": Changes(**fields["changes"])})


def rank_environment(rank: int, world_size: int, num_nodes: int = 1) -> dict[str, str]:
    """What torchrun tells a worker. Nothing listens on the port: ranks meet through a file."""
    node, local_rank = divmod(rank, world_size // num_nodes)
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(local_rank),
        "ROLE_RANK": str(rank),
        "GROUP_RANK": str(node),
        "GROUP_WORLD_SIZE": str(num_nodes),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size // num_nodes),
        "ROLE_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        WORLD_VARIABLE: str(world_size),
    }


def note_exit(folder: Path, name: str, status: int) -> None:
    """`name` is a rank's number, or `command`. A link appears whole, so a reader never sees half a status."""
    (folder / f"exit-{name}").unlink(missing_ok=True)
    (folder / f"exit-{name}").symlink_to(str(status))


def exit_statuses(folder: Path) -> dict[str, int]:
    return {link.name.removeprefix("exit-"): int(str(link.readlink())) for link in folder.glob("exit-*")}
