"""Finds a way to run the script on one rank, with all ranks' samples.

The first reference walks through every step from the first, even before those that are compared: what the script
counts up for itself on one device, such as its schedule, is part of what is checked.
"""

from dataclasses import dataclass

from samestep.analysis import obstacles, replicas
from samestep.analysis.split import Split
from samestep.analysis.user_code import UserCode
from samestep.launch.run import Run
from samestep.pipeline.runs import Runs
from samestep.recording.events import Backward, Failure, Guess
from samestep.recording.plan import Changes
from samestep.recording.reader import Recording

MAX_LINES_MENDED = 3  # each costs a run


@dataclass(frozen=True)
class Reference:
    run: Run
    changes: Changes  # what it took, which every later run on one rank needs too


class Search:
    def __init__(self, runs: Runs, ranks: Recording, last_step: int, code: UserCode) -> None:
        self._runs = runs
        self._ranks = runs.unfiltered(ranks)
        self._last_step = last_step
        self._code = code

    def first_that_runs(self, changes: Changes) -> Reference:
        ranks = self._ranks.ranks
        split = Split(ranks)
        at_degree_one = Changes() if self._runs.options.single else _at_degree_one(split, len(ranks))
        if split.shares_work or split.may_need_placing:
            changes |= at_degree_one
        found = self._try("replaying on 1 rank", changes)
        if found.run.crashed and not self._accumulates(found):
            found = self._with_other_rewrites(found)
        if self._did_not_start(found):
            found = self._on_first_device(found)
        if self._did_not_start(found) and found.changes | at_degree_one != found.changes:
            found = self._retry(found, "replaying on 1 rank with its degrees of parallelism set to 1", at_degree_one)
        if self._did_not_start(found):
            all_devices = Changes(visible_devices=len(self._ranks.ranks))
            found = self._retry(found, "replaying on 1 rank that sees all GPUs", all_devices)
        if not found.changes.one_by_one and self._accumulates(found):
            found = self._try("replaying micro-batches on 1 rank", found.changes | Changes(one_by_one=True))
        return found

    def _with_other_rewrites(self, failed: Reference) -> Reference:
        """A rewritten variable may be no batch size, and one on the line that failed may be."""
        rewritten = [guess.subject for guess in failed.run.recording.everywhere(Guess) if guess.kind == "batch-size"]
        found = failed
        if rewritten:
            found = self._retry(failed, "replaying with no variable rewritten", Changes(leave_alone=rewritten))
        for _ in range(MAX_LINES_MENDED):
            names = self._suspects(found) if found.run.crashed else []
            if not names:
                break
            changes = Changes(also_rewrite=[*found.changes.also_rewrite, *names])
            attempt = self._try(f"replaying with {', '.join(names)} raised to the whole batch", found.changes | changes)
            if not self._got_further(attempt, found) and not self._suspects(attempt):
                break
            found = attempt
        return found if self._got_further(found, failed) else failed

    def _suspects(self, failed: Reference) -> list[str]:
        """The variables that still hold one rank's batch size, of those on the lines that failed."""
        recording = failed.run.recording
        lines = [site for failure in recording.everywhere(Failure) for site in failure.stack]
        used = {name for site in lines for name in self._code.names_used(site)}
        return [
            name for name in recording.notes("not-rewritten") if name in used and name not in failed.changes.leave_alone
        ]

    def _on_first_device(self, failed: Reference) -> Reference:
        """For a command that names its devices, and so does not start with fewer."""
        runs, whole = self._runs, self._runs.single
        shorter = None if runs.options.single else whole.on_first_device(len(self._ranks.ranks))
        if shorter is None:
            return failed
        runs.single = shorter
        found = self._retry(failed, "replaying on the first device that the command names", Changes())
        if found is failed:
            runs.single = whole
        else:
            changes = [f"{old} became {new}" for old, new in zip(whole.words, shorter.words) if old != new]
            runs.altered.append(f"{', '.join(changes)} in the reference's command")
        return found

    def _accumulates(self, found: Reference) -> bool:
        return obstacles.accumulates_for_missing_ranks(self._ranks, found.run.recording)

    def _did_not_start(self, found: Reference) -> bool:
        return len(self._ranks.ranks) > 1 and not found.run.recording.everywhere(Backward) and not found.run.timed_out

    def _retry(self, failed: Reference, title: str, changes: Changes) -> Reference:
        attempt = self._try(title, failed.changes | changes)
        return attempt if self._got_further(attempt, failed) else failed

    def _got_further(self, attempt: Reference, failed: Reference) -> bool:
        recording = attempt.run.recording
        more_steps = len(replicas.steps(recording)) > len(replicas.steps(failed.run.recording))
        return len(recording.ranks) == 1 and (more_steps or replicas.reached(recording, self._last_step))

    def _try(self, title: str, changes: Changes) -> Reference:
        job = self._runs.replay_job("reference", self._ranks, range(1, self._last_step + 1), changes)
        return Reference(self._runs.run(job, title), changes)


def _at_degree_one(split: Split, world_size: int) -> Changes:
    """A name that often means epochs, or a network's stages, is a degree only in a job that is split in that way."""
    unlikely = [] if split.routes_tokens else ["ep"]
    unlikely += [] if split.has_stages else ["stages", "n_stages", "num_stages"]
    return Changes(degrees_dividing=world_size, no_degrees=unlikely)
