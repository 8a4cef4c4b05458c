"""The runs that one check makes of the user's command."""

from dataclasses import replace
from typing import Any

from samestep.analysis import collectives, ignoring, obstacles, replicas
from samestep.launch.command import Command
from samestep.launch.runner import Runner
from samestep.launch.supervisor import Run
from samestep.pipeline.options import Options
from samestep.recording.events import Backward, End, Guess, Skip
from samestep.recording.plan import Changes, Plan
from samestep.recording.reader import Recording

FULL_EPOCH_SECONDS = 90


class Runs:
    def __init__(self, options: Options, runner: Runner) -> None:
        self.options = options
        self.runner = runner
        self.tensor_names: list[str] = []  # the ignored ones too
        self._plan = Plan(
            world_size=options.ranks, device=options.device, steps=options.steps, from_step=options.from_step
        )
        self.altered: list[str] = []
        self._single = options.single or options.command
        self._recorded = Recording()
        self._in_reference: dict[str, Any] = {}
        self._in_rerun: dict[str, Any] = {}

    @property
    def dealt(self) -> bool:
        return bool(self._in_reference.get("one_by_one"))

    def record(self, tame: bool = False) -> Run:
        self._plan = replace(self._plan, fixed_randomness=tame)
        run = self._run(self.options.command, self._plan, "recording")
        if half := run.recording.notes("half"):
            run = self._in_float32(run, half)
        trouble = run.problem or collectives.first_mismatch(run.recording)
        if trouble and not run.timed_out and run.recording.everywhere(Skip):
            # A script that counts its own batches can crash or hang only because we left some out.
            plan, seconds = replace(self._plan, shorten=False), min(self.options.timeout, FULL_EPOCH_SECONDS)
            whole = self._run(self.options.command, plan, "recording whole epochs", seconds)
            run = run if whole.timed_out else whole
        self._recorded = run.recording
        return run

    def _in_float32(self, in_half: Run, types: list[str]) -> Run:
        """A float16 run was let finish, since its overflows are faults that float32 would hide."""
        finished = "bfloat16" not in types
        ranks = in_half.recording
        if not finished or not (
            replicas.first_non_finite(ranks) or collectives.first_mismatch(ranks) or replicas.first_skip(ranks)
        ):
            self._plan = replace(self._plan, precision="float32")
            run = self._run(self.options.command, self._plan, "recording in float32")
            if not run.crashed:
                if in_half.crashed:
                    self.altered.append(f"in its own float16 the script failed here, with {last_line(in_half)!r}")
                return run
        self._plan = replace(self._plan, precision="own")
        return in_half if finished else self._run(self.options.command, self._plan, "recording in half precision")

    def restore(self, recording: Recording) -> None:
        """Goes back to the first recording, after a tamed one came to nothing."""
        self._plan, self._recorded = replace(self._plan, fixed_randomness=False), recording

    def first_reference(self, last_step: int) -> Run:
        run = self.reference("replaying on 1 rank", last_step)
        rewritten = [guess.subject for guess in run.recording.everywhere(Guess) if guess.kind == "batch-size"]
        if run.crashed and rewritten and not obstacles.needs_dealing(self._recorded, run.recording):
            run = self._retry(run, "replaying with no variable rewritten", last_step, leave_alone=rewritten)
        if self._did_not_start(run):
            run = self._on_first_device(run, last_step)
        if self._did_not_start(run):
            title = "replaying on 1 rank that sees all GPUs"
            run = self._retry(run, title, last_step, visible_devices=len(self._recorded.ranks))
        if not self.dealt and obstacles.needs_dealing(self._recorded, run.recording):
            self._in_reference["one_by_one"] = True
            run = self.reference("replaying micro-batches on 1 rank", last_step)
        return run

    def _did_not_start(self, run: Run) -> bool:
        return len(self._recorded.ranks) > 1 and not run.recording.everywhere(Backward) and not run.timed_out

    def _on_first_device(self, failed: Run, last_step: int) -> Run:
        """For a command that names its devices, and so does not start with fewer."""
        whole = self._single
        shorter = None if self.options.single else whole.on_first_device(len(self._recorded.ranks))
        if shorter is None:
            return failed
        self._single = shorter
        run = self._retry(failed, "replaying on the first device that the command names", last_step)
        if run is failed:
            self._single = whole
        else:
            changes = [f"{old} became {new}" for old, new in zip(whole.words, shorter.words) if old != new]
            self.altered.append(f"{', '.join(changes)} in the reference's command")
        return run

    def _retry(self, failed: Run, title: str, last_step: int, **changes: Any) -> Run:
        run = self.reference(title, last_step, **changes)
        got_further = len(replicas.steps(run.recording)) > len(replicas.steps(failed.recording))
        if len(run.recording.ranks) != 1 or not (reached(run, last_step) or got_further):
            return failed
        self.keep_in_reference(**changes)
        return run

    def reference(self, title: str, last_step: int, **what_if: Any) -> Run:
        plan = self._replay("reference", last_step, {**self._in_reference, **what_if})
        return self._run(self._single, replace(plan, world_size=1), title)

    def rerun(self, title: str, last_step: int, **what_if: Any) -> Run:
        return self._run(self.options.command, self._replay("rerun", last_step, {**self._in_rerun, **what_if}), title)

    def crash_control(self, level: Any, last_step: int, seconds: float, one_rank: bool) -> Run:
        """The command with our observers off, as far as the step that it crashed in."""
        plan = replace(self._plan, crash_control=level, last_step=last_step, fixed_randomness=False)
        title = "running it unobserved" if level == "unobserved" else "running it without virtual GPUs"
        if not one_rank:
            return self._run(self.options.command, plan, title, seconds)
        plan = replace(plan, mode="reference", world_size=1, source=str(self._recorded.folder))
        return self._run(self._single, plan, title, seconds)

    def keep_in_reference(self, **what_if: Any) -> None:
        self._in_reference.update(what_if)

    def keep_in_rerun(self, **what_if: Any) -> None:
        self._in_rerun.update(what_if)

    def _replay(self, mode: Any, last_step: int, changes: dict[str, Any]) -> Plan:
        return replace(
            self._plan, mode=mode, source=str(self._recorded.folder), last_step=last_step, changes=Changes(**changes)
        )

    def _run(self, command: Command, plan: Plan, title: str, seconds: float | None = None) -> Run:
        run = self.runner.run(command, plan, title, seconds)
        if plan.mode == "record" and not plan.crash_control:
            self.tensor_names = ignoring.tensor_names(run.recording)
        return replace(run, recording=ignoring.without(run.recording, self.options.ignore))


def reached(run: Run, step: int) -> bool:
    """Whether a run got through a step on every rank."""
    return step in replicas.steps(run.recording) and all(rank.of(End) for rank in run.recording.ranks)


def last_line(run: Run) -> str:
    return run.output.strip().rpartition("\n")[2]
