"""Whether a run is over, and how it ended."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from samestep.analysis import collectives
from samestep.launch.run import STALLED, Run
from samestep.recording.events import EMULATED, NO_SUCH_GPU, End, Failure
from samestep.recording.reader import Recording

# How long the ranks must have been quiet.
LAST_WORDS_SECONDS = 0.12  # for a few more polls to read what a rank wrote as it exited
STATUS_SECONDS = 0.5  # for the exit status of a process that is gone to be written
SETTLE_SECONDS = 1  # for ranks that wait in collectives to have recorded where
GRACE_SECONDS = 8  # for a peer of a failed collective to say where it is, or for an interpreter to exit
TRANSPORT_SECONDS = 60  # for a collective that all ranks are in to count as stalled

LOG_TAIL_LINES = 30
LOG_TAIL_BYTES = 16_384
COMMAND = "command"  # the name of the user's launcher among the exit statuses. The others are ranks' numbers
COLLECTIVE_FAILED = "a collective failed"


@dataclass(frozen=True)
class Poll:
    """What one look at a run shows."""

    recording: Recording
    statuses: dict[str, int]  # of the processes that we started and that have exited
    gone: set[int]  # the ranks whose processes no longer exist
    quiet_seconds: float  # since the last event

    @property
    def first_failure(self) -> Failure | None:
        return min(self.recording.everywhere(Failure), key=lambda failure: failure.time, default=None)

    @property
    def all_started(self) -> bool:
        ranks = self.recording.ranks
        return bool(ranks) and len(ranks) == self.recording.world_size

    @property
    def ends(self) -> dict[int, End]:
        """By rank."""
        return {rank.start.rank: end for rank in self.recording.ranks if (end := rank.last(End))}

    @property
    def all_ended(self) -> bool:
        ranks = self.recording.ranks
        return bool(ranks) and all(rank.of(End) for rank in ranks)

    @property
    def vanished(self) -> list[int]:
        """The ranks that are gone without a word."""
        silent = (rank for rank in self.recording.ranks if not rank.of(End) and not rank.of(Failure))
        return [rank.start.rank for rank in silent if rank.start.rank in self.gone]


def ending(poll: Poll) -> Run | None:
    """None while the run goes on. The more telling endings are tried first."""
    if run := _stopped_by_probes(poll) or _script_crashed(poll) or _collectives_conflict(poll):
        return run
    if poll.vanished:
        return _rank_vanished(poll)
    return _process_failed(poll) or _came_to_rest(poll) or _collective_failed(poll) or _processes_exited(poll)


def _stopped_by_probes(poll: Poll) -> Run | None:
    if reasons := poll.recording.notes("unsupported"):
        return Run(poll.recording, reasons[0])
    if EMULATED in poll.recording.notes("altered") and _some_ranks_have_gpus(poll.recording):
        return Run(poll.recording, NO_SUCH_GPU)  # NCCL and gloo would wait for each other
    if "bfloat16" in poll.recording.notes("half"):
        return Run(poll.recording)  # it is started again in float32
    return None


def _some_ranks_have_gpus(recording: Recording) -> bool:
    return any(rank.machine.get("device", "cpu") != "cpu" for rank in recording.ranks)


def _script_crashed(poll: Poll) -> Run | None:
    """A failure inside a collective may only be the echo of a peer's, so that one waits."""
    failure = poll.first_failure
    if failure is None or failure.in_collective:
        return None
    culprits = (f"rank {rank.start.rank}" for rank in poll.recording.ranks if failure in rank.of(Failure))
    problem = f"{next(culprits, 'the script')} crashed before step {failure.step}"
    return Run(poll.recording, problem, failure.traceback, crashed=True)


def _collectives_conflict(poll: Poll) -> Run | None:
    """It has no `problem`, since the rules report the conflict from the recording."""
    settled = poll.quiet_seconds > SETTLE_SECONDS or poll.first_failure or poll.gone
    if poll.all_started and settled and collectives.waiting_in_conflict(poll.recording):
        return Run(poll.recording)
    return None


def _rank_vanished(poll: Poll) -> Run | None:
    rank = poll.vanished[0]
    status = poll.statuses.get(str(rank))
    if status is None and len(poll.recording.ranks) == 1:
        status = poll.statuses.get(COMMAND)
    if status is None and poll.quiet_seconds < STATUS_SECONDS:
        return None
    return _died(poll, f"rank {rank}", status)


def _process_failed(poll: Poll) -> Run | None:
    """torch with gloo now and then aborts while the interpreter exits, after all the work is done. That is let pass."""
    if poll.first_failure:
        return None
    ended = set(map(str, poll.ends))
    if poll.all_ended:
        ended.add(COMMAND)
    failed = {name: status for name, status in poll.statuses.items() if status > 0 or (status and name not in ended)}
    if not failed or (COMMAND in failed and _launcher_reports_late_abort(poll)):
        return None
    name, status = next(iter(failed.items()))
    return _died(poll, "the command" if name == COMMAND else f"rank {name}", status)


def _launcher_reports_late_abort(poll: Poll) -> bool:
    """A launcher turns its ranks' signals into an exit status of its own, and names them only in its output."""
    return poll.all_started and poll.all_ended and "SIGABRT" in log_tail(poll.recording.folder)


def _came_to_rest(poll: Poll) -> Run | None:
    """Every rank has ended or sits in a collective."""
    recording = poll.recording
    if not poll.all_started or not collectives.at_rest(recording):
        return None
    if not poll.ends and poll.quiet_seconds <= SETTLE_SECONDS:
        return None  # the usual case, before the costly look at all collectives
    if poll.quiet_seconds <= GRACE_SECONDS and collectives.is_finishing(recording):
        return None
    if poll.ends and _finished_ranks_exited(poll):
        return Run(recording)
    if poll.first_failure or poll.quiet_seconds <= SETTLE_SECONDS:
        return None
    if poll.quiet_seconds > TRANSPORT_SECONDS or collectives.deadlocked(recording):
        return Run(recording, "" if collectives.first_mismatch(recording) else STALLED)
    return None


def _finished_ranks_exited(poll: Poll) -> bool:
    """A rank that reached the end of the script may still fail while it exits."""
    finished = {rank for rank, end in poll.ends.items() if end.reason == "finished"}
    if not finished or poll.quiet_seconds > GRACE_SECONDS:
        return True
    return finished <= poll.gone and poll.quiet_seconds > LAST_WORDS_SECONDS


def _collective_failed(poll: Poll) -> Run | None:
    failure = poll.first_failure
    if failure and poll.quiet_seconds > GRACE_SECONDS:
        return Run(poll.recording, COLLECTIVE_FAILED, failure.traceback, crashed=True)
    return None


def _processes_exited(poll: Poll) -> Run | None:
    """Nothing is left to wait for: the launcher or all ranks have exited, or one has and the others never came."""
    folder = poll.recording.folder
    others_never_came = bool(poll.statuses) and not poll.all_started and poll.quiet_seconds > GRACE_SECONDS
    if not (COMMAND in poll.statuses or others_never_came or _all_exited(poll)):
        return None
    if poll.first_failure:
        return Run(poll.recording, COLLECTIVE_FAILED, log_tail(folder), crashed=True)
    return Run(poll.recording, output=log_tail(folder))


def _all_exited(poll: Poll) -> bool:
    expected = poll.recording.folder / "num-processes"
    return expected.exists() and len(poll.statuses) >= int(expected.read_text())


def _died(poll: Poll, who: str, status: int | None) -> Run:
    return Run(poll.recording, f"{who} {_fate(status)}", log_tail(poll.recording.folder), crashed=True)


def _fate(status: int | None) -> str:
    if status is None:
        return "was killed"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which often means that memory ran out"
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def log_tail(folder: Path) -> str:
    with (folder / "output.log").open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - LOG_TAIL_BYTES))
        return "\n".join(log.read().decode(errors="replace").splitlines()[-LOG_TAIL_LINES:])
