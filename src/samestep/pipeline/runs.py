"""The runs that one check makes of the user's command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from samestep.analysis import collectives, efforts, ignoring, replicas, samples, survey
from samestep.analysis.evidence import Evidence
from samestep.analysis.split import Split
from samestep.experiments.experiment import Side
from samestep.launch.jobs import Job, Launcher
from samestep.launch.run import Run
from samestep.pipeline import gpu_failures, schedulers
from samestep.pipeline.options import Options
from samestep.recording import placement
from samestep.recording.events import AUTOCAST_OFF, FIRST_SEED, Draw, Setting, Skip, State
from samestep.recording.plan import NO_FLASH_ATTN, Changes, Plan, Precision
from samestep.recording.reader import Recording
from samestep.recording.store import STORE, Store

FURTHER_SECONDS = 60  # beyond the recording's own time, to get to an evaluation or a save
FULL_EPOCH_SECONDS = 90  # a whole epoch is only tried to clear our skip of a crash, so it gets little time


class Runs:
    def __init__(self, options: Options, launcher: Launcher) -> None:
        self.options = options
        self.launcher = launcher
        self.single = options.single or options.command  # the reference's command
        self.tensor_names: list[str] = []  # the ignored ones too
        self.altered: list[str] = []
        self.plan = Plan(
            world_size=options.ranks, device=options.device, steps=options.steps, from_step=options.from_step
        )
        self.recorded_in: Path | None = None
        self.reference_changes = Changes()  # that the reference is known to need
        self._is_always_fixed = False  # the ranks stay one model only with their randomness fixed
        self._recording_seconds = 0.0
        self._plans: dict[str, Plan] = {}  # that each recording was made with, by its folder's name
        self._unfiltered: dict[Path, Recording] = {}  # by folder

    def record(self, fixed_randomness: bool = False) -> Run:
        plan = replace(self.plan, fixed_randomness=fixed_randomness or self._is_always_fixed)
        run = self._record(plan, "recording the ranks' parts of the model" if plan.placement else "recording")
        if run.crashed and NO_FLASH_ATTN in run.output and not plan.lacks_flash_attn:
            plan = replace(plan, lacks_flash_attn=True)
            run = self._record(plan, "recording with a stand-in for flash_attn")
        if not plan.scheduler:
            run, plan = self._with_a_scheduler(run, plan)
        if half_types := run.recording.notes("half"):
            run, plan = self._in_float32(run, plan, half_types)
        if run.crashed and AUTOCAST_OFF in run.recording.notes("altered"):
            run, plan = self._with_what_autocast_gave(run, plan)
        trouble = run.problem or collectives.first_mismatch(run.recording)
        if trouble and not run.timed_out and run.recording.everywhere(Skip):
            # A script that counts its own batches can crash or hang only because we left some out.
            seconds = min(self.options.timeout, FULL_EPOCH_SECONDS)
            whole = self._record(replace(plan, shorten=False), "recording whole epochs", seconds)
            run = run if whole.timed_out else whole
        self.plan = replace(plan, fixed_randomness=False)
        self._plans[run.recording.folder.name] = plan
        self.recorded_in, self._recording_seconds = run.recording.folder, run.seconds
        return run

    def is_a_survey(self, ranks: Recording) -> bool:
        """Whether the recording serves only to place the ranks' tensors."""
        return not self.plan.placement and Split(self.unfiltered(ranks).ranks).needs_placing

    def lacks_a_placement(self, evidence: Evidence) -> bool:
        if evidence.one is not None and evidence.one.of(State):
            return self.is_a_survey(evidence.recording)
        return not self.plan.placement and Split(self.unfiltered(evidence.recording).ranks).may_need_placing

    def unfiltered(self, recording: Recording) -> Recording:
        """With the ignored tensors, which still show how the model is split."""
        return self._unfiltered.get(recording.folder, recording)

    def place(self, ranks: Recording, reference: Recording) -> bool:
        """Says whether the ranks are to be recorded again, now that it is known where their tensors lie."""
        ranks, one = self.unfiltered(ranks), self.unfiltered(reference).ranks[0]
        places = [] if self.plan.placement else survey.placement(ranks.ranks, one, Store(self.launcher.folder / STORE))
        if places:
            self.plan = replace(self.plan, placement=placement.as_text(places))
            # Megatron keeps its partners' dropout in step through the GPU's generator.
            has_dropout = any(draw.module for draw in ranks.everywhere(Draw))
            self._is_always_fixed = has_dropout and samples.has_gpu_generators(ranks.ranks)
        return bool(places)

    def record_as(self, plan: Plan, title: str) -> Run:
        """In the plan's own precision."""
        run = self._record(plan, title)
        if not plan.scheduler:
            run, plan = self._with_a_scheduler(run, plan)
        self._plans[run.recording.folder.name] = plan
        return run

    def record_further(self, awaited: tuple[str, ...], last_step: int) -> Run:
        plan = replace(self.plan, awaited=awaited, last_step=last_step, fixed_randomness=self._is_always_fixed)
        seconds = min(self.options.timeout, self._recording_seconds + FURTHER_SECONDS)
        run = self.launcher.run(Job(self.options.command, plan), "running on to the first evaluation or save", seconds)
        self._plans[run.recording.folder.name] = replace(self.plan, fixed_randomness=self._is_always_fixed)
        return self._accept(run)

    def _with_a_scheduler(self, first: Run, plan: Plan) -> tuple[Run, Plan]:
        best, chosen = first, plan.scheduler
        for scheduler in schedulers.worth_trying(first, self.options):
            run = self._record(replace(plan, scheduler=scheduler), "recording with a scheduler's variables")
            if schedulers.is_settled(run):
                best, chosen = run, scheduler
                break
            if scheduler == "job" and schedulers.missed_a_variable(first):  # it may train in one process
                best, chosen = run, scheduler
        if chosen:
            self.altered.append(schedulers.ALTERED[chosen])
        return best, replace(plan, scheduler=chosen)

    def _in_float32(self, in_half: Run, plan: Plan, half_types: list[str]) -> tuple[Run, Plan]:
        """A float16 run was let finish, since its overflows are faults that float32 would hide."""
        finished = "bfloat16" not in half_types
        ranks = in_half.recording
        has_fault = replicas.first_non_finite(ranks) or collectives.first_mismatch(ranks) or efforts.first_skip(ranks)
        if not (finished and has_fault):
            plan = replace(plan, precision="float32")
            run = self._record(plan, "recording in float32")
            if not run.crashed:
                if in_half.crashed:
                    self.altered.append(f"in its own float16 the script failed here, with {in_half.last_line!r}")
                return run, plan
        plan = replace(plan, precision="own")
        if finished:
            return in_half, plan
        return self._record(plan, "recording in half precision"), plan

    def _with_what_autocast_gave(self, failed: Run, plan: Plan) -> tuple[Run, Plan]:
        """A script may run only under autocast. Float32 is tried first, since it keeps the comparison sharp."""
        titles: dict[Precision, str] = {"float32": "recording in float32", "autocast": "recording under autocast"}
        for precision, title in titles.items():
            if precision == "float32" and plan.precision != "ask":
                continue  # it was tried already
            run = self._record(replace(plan, precision=precision), title)
            if not run.crashed:
                return run, replace(plan, precision=precision)
        return failed, plan

    def _record(self, plan: Plan, title: str, seconds: float | None = None) -> Run:
        alone = replace(plan, mode="reference", world_size=1, shorten=True, changes=self.reference_changes)
        reference = Job(self.single, alone)
        job = Job(self.options.command, plan, is_a_survey=not plan.placement and not plan.snapshot_steps)
        run = self.launcher.run(job, title, seconds, then=[reference])
        self.tensor_names = ignoring.tensor_names(run.recording)
        return self._accept(run)

    def replay_job(self, side: Side, source: Recording, steps: range, changes: Changes) -> Job:
        name = source.folder.name
        plan = replace(self._plans[name], source=name, start_step=steps.start, last_step=steps[-1], changes=changes)
        if side == "ranks":
            return Job(self.options.command, replace(plan, mode="rerun"), num_processes=len(source.ranks))
        seeds = [int(entry.value) for entry in source.ranks[0].of(Setting) if entry.name == FIRST_SEED]
        return Job(self.single, replace(plan, mode="reference", world_size=1, first_seed=next(iter(seeds), None)))

    def run(self, job: Job, title: str, then: Sequence[Job] = ()) -> Run:
        return self._accept(self.launcher.run(job, title, then=then))

    def crash_control(
        self, level: Literal["unobserved", "plain"], last_step: int, seconds: float, source: Recording | None
    ) -> Run:
        """The command with our observers off, as far as the step that it crashed in. With a source, on one rank."""
        job = Job(self.options.command, replace(self.plan, last_step=last_step))
        if source:
            job = self.replay_job("reference", source, range(1, last_step + 1), Changes())
        title = "running it unobserved" if level == "unobserved" else "running it without virtual GPUs"
        return self.launcher.run(replace(job, plan=replace(job.plan, crash_control=level)), title, seconds)

    def give_up_gpus(self, run: Run, how: str) -> None:
        """Ends this attempt, if the check may be repeated on virtual GPUs."""
        if self.options.device == "auto" and gpu_failures.used_gpus(run):
            raise gpu_failures.FailedOnGpus(how)

    def _accept(self, run: Run) -> Run:
        if how := gpu_failures.of_the_devices(run):
            self.give_up_gpus(run, how)
        self._unfiltered[run.recording.folder] = run.recording
        return replace(run, recording=ignoring.without(run.recording, self.options.ignore))
