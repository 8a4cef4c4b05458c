"""One check, from the command to the report."""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from samestep.analysis import doubts, ignoring, obstacles, replicas
from samestep.analysis.evidence import Evidence
from samestep.analysis.user_code import UserCode
from samestep.errors import UsageError
from samestep.findings import Report
from samestep.launch.run import STALLED, Run
from samestep.launch.runner import Runner
from samestep.pipeline import crashes, edits, kept
from samestep.pipeline.crashes import Trouble
from samestep.pipeline.gpu_failures import FailedOnGpus
from samestep.pipeline.lab import Laboratory
from samestep.pipeline.options import Options
from samestep.pipeline.reference import Search
from samestep.pipeline.report import build_report
from samestep.pipeline.runs import Runs
from samestep.recording import reader
from samestep.rules import judging
from samestep.rules.judging import Judgement
from samestep.rules.rule import Occasion


def run_check(
    options: Options,
    progress: Callable[[str], None] = lambda text: None,
    on_interrupt: Callable[[Report], None] | None = None,
) -> Report:
    runner = Runner(options.timeout, progress)
    try:
        report = _run_and_keep(runner, options, on_interrupt)
    except OSError as error:
        runner.discard()
        reason = f"samestep could not keep its recording: {error}"
        return Report("inconclusive", invocation=str(options.command), reason=reason)
    except BaseException:
        runner.discard()
        raise
    runner.clean_up(options.keep)
    return report


def _run_and_keep(runner: Runner, options: Options, on_interrupt: Callable[[Report], None] | None) -> Report:
    began, code = time.time_ns(), UserCode()
    check = Check(Runs(options, runner), code)
    try:
        report = check.run()
    except (KeyboardInterrupt, SystemExit):
        if on_interrupt:
            on_interrupt(check.so_far())
        raise
    files = sorted({file for _, run in runner.history for file in run.recording.user_files()})
    if edited := edits.edited_since(began, files):
        reason = f"{', '.join(edited)} changed during the check, so its runs may not be of one program. Run it again"
        return replace(
            report, verdict="inconclusive", reason=reason, findings=(), checked=(), rules=(), script_output=""
        )
    if options.keep:
        kept.save(runner, options, code.sources(files))
    return report


def judge_again(folder: Path, allow: frozenset[str], ignore: tuple[str, ...]) -> Report:
    """Goes through a check as before, but finds each of its runs in the folder that it kept."""
    runs = kept.KeptRuns(folder)
    options = replace(runs.options, allow=runs.options.allow | allow, ignore=(*runs.options.ignore, *ignore))
    check = Check(Runs(options, runs), UserCode(runs.source_lines))
    try:
        return check.run()
    except kept.NotKept as missing:
        return check.without_a_run(str(missing))


def _causes(report: Report) -> set[str]:
    return {finding.cause for finding in report.findings}


class Check:
    def __init__(self, runs: Runs, code: UserCode) -> None:
        self._runs = runs
        self._options = runs.options
        self._code = code
        self._evidence: Evidence | None = None  # as far as it has been gathered

    def run(self) -> Report:
        with np.errstate(all="ignore"):  # masks of -inf and NaNs are among the things that we measure
            try:
                return self._record()
            except FailedOnGpus as failure:
                return self._repeat_on_virtual_gpus(str(failure))

    def _repeat_on_virtual_gpus(self, failure: str) -> Report:
        """What went wrong on the GPUs before they failed may not show on the CPU, and must not pass for sound."""
        reason = f"{failure}, and what they had shown until then does not show on virtual GPUs. Try a smaller batch"
        on_gpus = self._evidence and self._unproved(self._unfinished(), Trouble(reason), failure)
        self._options, self._evidence = replace(self._options, device="cpu"), None
        self._runs = Runs(self._options, self._runs.launcher)
        self._runs.altered.append(f"{failure}, so the check was repeated on virtual GPUs")
        repeated = self._record()
        if on_gpus and repeated.verdict == "same" and _causes(on_gpus) - _causes(repeated):
            return on_gpus
        return repeated

    def so_far(self) -> Report:
        """For a check that was interrupted."""
        reason = "the check was interrupted, so this is only what was found so far"
        with np.errstate(all="ignore"):
            return replace(self._report(self._unfinished(), Trouble(reason)), reason=reason, folder="")

    def without_a_run(self, title: str) -> Report:
        """That run might have been a control, so no error is proved."""
        reason = f"this needs a run that the check did not make ({title}). Run the check again"
        with np.errstate(all="ignore"):
            return self._unproved(self._unfinished(), Trouble(reason), "a run is missing")

    def _unfinished(self) -> Evidence:
        evidence = self._evidence
        if evidence is None:
            folder = self._runs.recorded_in or self._runs.launcher.latest
            evidence = Evidence.of(ignoring.without(reader.read(folder), self._options.ignore))
        return replace(evidence, unfinished=True)

    def _record(self) -> Report:
        recorded = self._runs.record()
        missing = re.search(r"No module named '(torch|tensorflow)'", recorded.output)
        if missing and not recorded.recording.ranks:
            command = str(self._options.command)
            raise UsageError(f"{missing[1]} is not installed in the environment that runs {command!r}")
        evidence = Evidence.of(recorded.recording, stalled=recorded.problem == STALLED)
        evidence = replace(evidence, code=self._code, can_resume=bool(self._options.resume))
        trouble = Trouble(recorded.problem, recorded.output)
        if recorded.crashed and not evidence.agreement.mismatch:
            trouble = crashes.attribute(recorded, self._runs)
        self._evidence = evidence
        if trouble.ours:
            return self._unproved(evidence, trouble, "the run failed under samestep")
        nothing_to_replay = obstacles.in_recording(evidence.recording)
        if nothing_to_replay or recorded.timed_out or evidence.recording.notes("unsupported"):
            return self._report(evidence, replace(trouble, reason=trouble.reason or nothing_to_replay))
        return self._compare(evidence, trouble)

    def _compare(self, recorded: Evidence, trouble: Trouble) -> Report:
        agreement, runs = recorded.agreement, self._runs
        last_step = agreement.steps[0] if runs.is_a_survey(recorded.recording) else agreement.last_comparable_step
        search = Search(runs, recorded.recording, last_step, self._code)
        reference = search.first_that_runs(runs.reference_changes)
        baseline = reference.run.recording
        if baseline.ranks and runs.place(recorded.recording, baseline):
            runs.reference_changes = reference.changes.of_degrees
            return self._record()
        comparison = replace(recorded.comparison, baseline=baseline, baseline_changes=reference.changes)
        evidence = self._evidence = replace(recorded, reference=baseline, comparison=comparison)
        if other_model := obstacles.other_parameters(evidence):
            return build_report(runs, evidence, self._judge_other_model(evidence), Trouble(other_model))
        if runs.lacks_a_placement(evidence):
            unplaced = Trouble(obstacles.unplaced(bool(self._options.single)))
            return self._report(evidence, self._trouble_on_one_rank(reference.run, evidence) or unplaced)
        if not trouble.reason:
            trouble = self._trouble_on_one_rank(reference.run, evidence) or trouble
        for evidence in Laboratory(self._runs).investigate(self._evidence):
            self._evidence = evidence
        reason = trouble.reason or obstacles.in_comparison(evidence, bool(self._options.single))
        return self._report(evidence, replace(trouble, reason=reason or self._open_question(evidence)))

    def _trouble_on_one_rank(self, replayed: Run, evidence: Evidence) -> Trouble | None:
        if replayed.crashed:
            trouble = crashes.attribute(replayed, self._runs, source=evidence.recording)
        elif replayed.problem or not replicas.steps(replayed.recording):
            trouble = Trouble(replayed.problem or "it ended before its first step", replayed.output)
        else:
            return None
        if trouble.ours:
            return trouble
        advice = obstacles.try_single(bool(self._options.single))
        return replace(trouble, reason=f"the 1-rank run failed: {trouble.reason}{advice}")

    def _open_question(self, evidence: Evidence) -> str:
        explained = judging.explanations(evidence, self._options.allow)
        if not explained.open_gaps:
            return ""
        gap = explained.open_gaps[0]
        if doubt := doubts.doubt(evidence, gap):
            return f"step {gap.step} differs, but {doubt}{obstacles.try_single(bool(self._options.single))}"
        causes = ", ".join(finding.cause for finding in self._judge(evidence).findings if finding.allowed)
        return f"{causes} is allowed, but its effect could not be removed, so it may hide another fault"

    def _unproved(self, evidence: Evidence, trouble: Trouble, why: str) -> Report:
        """What has been seen is a warning at most, and nothing is in order."""
        errors = [finding for finding in self._judge(evidence).findings if finding.severity == "error"]
        warnings = tuple(replace(finding, severity="warning") for finding in errors)
        return build_report(self._runs, evidence, replace(judging.skip_all(why), findings=warnings), trouble)

    def _report(self, evidence: Evidence, trouble: Trouble) -> Report:
        return build_report(self._runs, evidence, self._judge(evidence), trouble)

    def _judge(self, evidence: Evidence) -> Judgement:
        if not 0 < evidence.world_size == evidence.recording.world_size:
            return judging.skip_all("not every rank reported")
        if evidence.recording.notes("unsupported"):
            return judging.skip_all("samestep cannot follow this script")
        if self._runs.lacks_a_placement(evidence):
            return self._judge_other_model(evidence)
        return judging.judge(evidence, self._options.allow)

    def _judge_other_model(self, evidence: Evidence) -> Judgement:
        judgement = judging.judge(evidence, self._options.allow, Occasion.OTHER_MODEL)
        return judging.skip_all("the ranks do not hold one device's model", besides=judgement)
