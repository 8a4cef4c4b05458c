"""Makes the runs that the rules' experiments ask for, each from the snapshot of its first step where that is sound.

A script that starts from a snapshot still believes that it is at its first step, so whatever it computes from its own
counters is different. Such a start is used only after it has reproduced a run that walked there.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from samestep.analysis import replicas, reproduction
from samestep.analysis.comparison import Comparison
from samestep.analysis.evidence import Evidence
from samestep.analysis.restarts import Restart
from samestep.experiments.experiment import Crash, Explanations, Side, Stage, Trial, TrialRun
from samestep.launch.jobs import Job
from samestep.pipeline import restarts
from samestep.pipeline.reference import Search
from samestep.pipeline.runs import Runs
from samestep.recording.events import Op, Recomputed
from samestep.recording.plan import Changes
from samestep.recording.reader import Recording
from samestep.rules import judging, registry

WORTH_A_CONTROL = 20  # steps. Walking through fewer costs about as much as starting one more run


class Laboratory:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._reproduced: dict[tuple[Side, range], bool] = {}

    def investigate(self, evidence: Evidence, first: Stage = Stage.FIRST_NAN) -> Iterator[Evidence]:
        """Yields the evidence after each experiment that applies. Most correct scripts need none."""
        for experiment in registry.experiments():
            if experiment.stage < first or (experiment.needs_open_gap and not self.explanations(evidence).open_gaps):
                continue
            if not experiment.applies(evidence):
                continue
            was_traced = evidence.divergence is not None
            evidence = experiment.with_result(*experiment.perform(evidence, self))
            yield evidence
            if was_traced and evidence.divergence is None:  # the traced step turned out to be no gap
                yield from self.investigate(evidence, first=Stage.TRACE)
                return

    def explanations(self, evidence: Evidence) -> Explanations:
        return judging.explanations(evidence, self._runs.options.allow)

    def run(self, evidence: Evidence, trial: Trial, then: Sequence[Trial] = ()) -> TrialRun:
        comparison, key = evidence.comparison, (trial.side, trial.steps)
        upcoming = [self._job(comparison, other, from_snapshot=False) for other in then]

        def run(trial: Trial, from_snapshot: bool, then: Sequence[Job]) -> TrialRun:
            finished = self._runs.run(self._job(comparison, trial, from_snapshot), trial.title, then)
            return TrialRun(trial, finished.recording, finished.timed_out)

        control = None if key in self._reproduced else _control_for(trial)
        if control:
            again = [] if control is trial else [self._job(comparison, trial, from_snapshot=True)]
            found = run(control, True, upcoming + again)
            walked = comparison.candidate if trial.side == "ranks" else comparison.baseline
            self._reproduced[key] = reproduction.is_faithful(found.recording, walked, trial.steps)
            if control is trial and self._reproduced[key]:
                return found
        return run(trial, self._reproduced.get(key, False), upcoming)

    def _job(self, comparison: Comparison, trial: Trial, from_snapshot: bool) -> Job:
        kept = comparison.candidate_changes if trial.side == "ranks" else comparison.baseline_changes
        steps = trial.steps if from_snapshot else range(1, trial.steps.stop)
        return self._runs.replay_job(trial.side, comparison.source, steps, kept | trial.changes)

    def compare_with_fixed_randomness(self, evidence: Evidence) -> Comparison | None:
        old, last_step = evidence.comparison, evidence.compared[-1].step
        ranks = self._runs.record(fixed_randomness=True)
        if ranks.problem:
            return None
        reference = Search(self._runs, ranks.recording, last_step, evidence.code).first_that_runs(old.baseline_changes)
        if not replicas.reached(reference.run.recording, last_step):
            return None
        self._reproduced.clear()
        return replace(
            old,
            source=ranks.recording,
            candidate=ranks.recording,
            baseline=reference.run.recording,
            baseline_changes=reference.changes,
            fixed_randomness=True,
        )

    def compare_further(self, evidence: Evidence, awaited: tuple[str, ...], last_step: int) -> Evidence | Crash | None:
        ranks = self._runs.record_further(awaited, last_step)
        if ranks.crashed:
            return Crash(ranks.problem, ranks.last_line)
        later = Evidence.of(ranks.recording)
        agreement, passed = later.agreement, max(evidence.agreement.steps)
        events = (event for rank in later.ranks for event in rank.events if type(event).__name__ in awaited)
        if ranks.problem or not any(event.step > passed for event in events) or not agreement.steps:
            return None
        last_step = agreement.last_comparable_step
        changes = replace(evidence.comparison.baseline_changes, gradient_factor=1.0)
        found = Search(self._runs, ranks.recording, last_step, evidence.code).first_that_runs(changes)
        comparison = replace(later.comparison, baseline=found.run.recording, baseline_changes=found.changes)
        later = replace(later, reference=found.run.recording, comparison=comparison, code=evidence.code)
        return later if later.compared else None

    def restart(self) -> Restart:
        return restarts.on_the_ranks(self._runs)

    def restart_on_one_rank(self, of_ranks: Restart) -> Restart:
        return restarts.on_one_rank(self._runs, of_ranks)

    def has_errors(self, evidence: Evidence) -> bool:
        return any(
            finding.severity == "error" for finding in judging.judge(evidence, self._runs.options.allow).findings
        )

    def recompute(self, traced: Recording) -> tuple[Recomputed, ...]:
        jobs = [f"{index}:{op.stored}" for index, rank in enumerate(traced.ranks) for op in rank.of(Op) if op.stored]
        if not jobs:
            return ()
        return tuple(self._runs.launcher.run_helper("samestep.probes.torch.recompute", *jobs).everywhere(Recomputed))


def _control_for(trial: Trial) -> Trial | None:
    """The run that shows whether a snapshot will do for a trial, if it is worth finding out."""
    if trial.steps.start == 1:
        return None
    if trial.changes.only_observe:
        return trial
    if trial.steps.start > WORTH_A_CONTROL:
        return replace(trial, title=f"starting from the snapshot of step {trial.steps.start}", changes=Changes())
    return None
