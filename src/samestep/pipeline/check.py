"""One check, from the command to the report."""

import re
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from samestep.analysis import doubts, ignoring, obstacles, overview, replicas
from samestep.analysis.evidence import Evidence
from samestep.errors import UsageError
from samestep.findings import Finding, Report, verdict
from samestep.launch.runner import Runner
from samestep.launch.supervisor import STALLED, Run
from samestep.pipeline import crashes, edits
from samestep.pipeline.crashes import Crash
from samestep.pipeline.diagnose import diagnose
from samestep.pipeline.options import Options
from samestep.pipeline.runs import Runs
from samestep.recording import reader
from samestep.recording.reader import Recording
from samestep.rules import registry


def run_check(
    options: Options,
    progress: Callable[[str], None] = lambda text: None,
    on_interrupt: Callable[[Report], None] | None = None,
) -> Report:
    runner = Runner(options.timeout, progress)
    check = _Check(Runs(options, runner))
    try:
        with np.errstate(all="ignore"):  # masks of -inf and NaNs are among the things that we measure
            report = check.run(on_interrupt)
    except OSError as error:
        runner.discard()
        return Report(
            "inconclusive", invocation=str(options.command), reason=f"samestep could not keep its recording: {error}"
        )
    except BaseException:
        runner.discard()
        raise
    runner.clean_up(options.keep)
    return report


class _Check:
    def __init__(self, runs: Runs) -> None:
        self._runs, self._options = runs, runs.options
        self._evidence: Evidence | None = None  # as far as it has been gathered

    def run(self, on_interrupt: Callable[[Report], None] | None) -> Report:
        began = time.time_ns()
        try:
            report = self._run()
        except (KeyboardInterrupt, SystemExit):
            if on_interrupt:
                on_interrupt(self._so_far())
            raise
        edited = edits.edited_since(began, self._evidence.ranks) if self._evidence else []
        if not edited:
            return report
        reason = f"{', '.join(edited)} changed during the check, so its runs may not be of one program. Run it again"
        return replace(report, verdict="inconclusive", reason=reason, findings=(), checked=(), script_output="")

    def _so_far(self) -> Report:
        evidence = self._evidence
        if evidence is None:
            evidence = Evidence(ignoring.without(reader.read(self._runs.runner.latest), self._options.ignore))
        evidence = replace(evidence, interrupted=True)
        report = _report(self._runs, evidence, self._findings(evidence), "the check was interrupted", "")
        return replace(report, reason="the check was interrupted, so this is only what was found so far", folder="")

    def _findings(self, evidence: Evidence) -> tuple[Finding, ...]:
        ranks = evidence.ranks
        complete = ranks.ranks and len(ranks.ranks) == ranks.world_size and not ranks.notes("unsupported")
        return registry.judge(evidence, self._options.allow) if complete else ()

    def _run(self) -> Report:
        runs, options = self._runs, self._options
        recorded = runs.record()
        missing = re.search(r"No module named '(torch|tensorflow)'", recorded.output)
        if missing and not recorded.recording.ranks:
            raise UsageError(f"{missing[1]} is not installed in the environment that runs {str(options.command)!r}")
        evidence = self._evidence = Evidence(recorded.recording, stalled=recorded.problem == STALLED)
        trouble = Crash(recorded.problem, recorded.output)
        if recorded.crashed and not evidence.mismatch:
            trouble = crashes.attribute(recorded, runs)
        if trouble.ours:
            unproved = tuple(replace(f, severity="warning") for f in self._findings(evidence) if f.severity == "error")
            return replace(_report(runs, evidence, unproved, trouble.reason, trouble.output), checked=())
        nothing_to_replay = obstacles.in_recording(evidence.ranks)
        if nothing_to_replay or recorded.timed_out or evidence.ranks.notes("unsupported"):
            return _report(
                runs, evidence, self._findings(evidence), trouble.reason or nothing_to_replay, trouble.output
            )
        return self._compare(evidence, trouble)

    def _compare(self, evidence: Evidence, trouble: Crash) -> Report:
        runs, options = self._runs, self._options
        last_step = int(min(replicas.steps(evidence.ranks)[-1], evidence.finite_until, evidence.sound_until))
        replayed = runs.first_reference(last_step)
        evidence = self._evidence = replace(evidence, reference=replayed.recording, dealt=runs.dealt)
        if other_model := obstacles.other_parameters(evidence):
            # Ranks that split a model rightly differ in all but their data's encoding.
            findings = registry.judge(replace(evidence, compared_ranks=Recording()), options.allow, ["dataset-differs"])
            return _report(runs, Evidence(evidence.ranks), findings, other_model, "")
        if not trouble.reason:
            trouble = self._replay_trouble(replayed) or trouble
        for evidence in diagnose(self._evidence, runs):
            self._evidence = evidence
        reason = trouble.reason or obstacles.in_comparison(evidence, bool(options.single))
        reason = reason or _open_question(evidence, options)
        return _report(runs, evidence, self._findings(evidence), reason, trouble.output)

    def _replay_trouble(self, replayed: Run) -> Crash | None:
        problem = replayed.problem or ("" if replicas.steps(replayed.recording) else "it ended before its first step")
        if not problem:
            return None
        crash = Crash(problem, replayed.output)
        if replayed.crashed:
            crash = crashes.attribute(replayed, self._runs, one_rank=True)
        if crash.ours:
            return crash
        advice = obstacles.try_single(bool(self._options.single))
        return replace(crash, reason=f"the 1-rank run failed: {crash.reason}{advice}")


def _open_question(evidence: Evidence, options: Options) -> str:
    explained, still_open = registry.explanations(evidence, options.allow)
    if not still_open:
        return ""
    if doubt := doubts.doubt(evidence, still_open[0]):
        return f"step {still_open[0].step} differs, but {doubt}{obstacles.try_single(bool(options.single))}"
    causes = ", ".join(finding.cause for finding in explained)
    return f"{causes} is allowed, but its effect could not be removed, so it may hide another fault"


def _report(runs: Runs, evidence: Evidence, findings: tuple[Finding, ...], reason: str, output: str) -> Report:
    causes = {finding.cause for finding in findings if finding.severity != "note" or finding.allowed}
    patterns, plain = runs.options.ignore, registry.plain_names(evidence.ranks)
    hidden = {entry: [name for name in runs.tensor_names if ignoring.matches(name, entry)] for entry in patterns}
    ignored = [plain(name) for names in hidden.values() for name in names]
    ignored += [f"nothing that matches {entry!r}" for entry, names in hidden.items() if not names]
    has_ranks = bool(evidence.ranks.ranks)
    # A hang explains why the run ended, and why nothing followed it.
    explained = verdict(findings, reason) == "different" and (evidence.mismatch or evidence.stalled or not output)
    return Report(
        verdict(findings, reason),
        invocation=str(runs.options.command),
        summary=overview.summary(evidence),
        steps_compared=len(evidence.comparisons) if has_ranks else 0,
        findings=findings,
        reason="" if explained else reason,
        script_output=output if reason and not explained else "",
        checked=tuple(overview.checked(evidence, causes)) if has_ranks else (),
        not_checked=tuple(overview.not_checked(evidence)),
        altered=(*overview.altered(evidence), *runs.altered, runs.runner.describe_protection()),
        changes=tuple(overview.changes(evidence)) if has_ranks else (),
        machines=tuple({"rank": str(rank.start.rank), **rank.start.machine} for rank in evidence.ranks.ranks),
        figures=overview.figures(evidence),
        folder=str(runs.runner.folder),
        ignored=tuple(dict.fromkeys(ignored)),
    )
