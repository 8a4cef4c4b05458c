"""One replay, from the snapshot's folder to the report."""

import os
import shlex
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from samestep.analysis.evidence import Evidence
from samestep.analysis.user_code import UserCode
from samestep.errors import UsageError
from samestep.findings import Report, verdict
from samestep.launch.command import parse
from samestep.launch.run import Run
from samestep.launch.runner import Runner
from samestep.pipeline import overview
from samestep.pipeline.gpu_failures import FailedOnGpus
from samestep.pipeline.options import DEFAULT_TIMEOUT, Options
from samestep.pipeline.reference import Search
from samestep.pipeline.runs import Runs
from samestep.recording.cluster import LAUNCHERS
from samestep.recording.events import Backward
from samestep.recording.plan import Changes
from samestep.recording.snapshot_folder import NON_FINITE
from samestep.replaying import answers
from samestep.replaying.answers import Answer
from samestep.replaying.snapshot import Snapshot

STRANGERS = (
    "{} was not written by you on this machine, or has been changed. A replay would run `{}` and load the "
    "snapshot's pickles, which can run any code. If you trust it, add --trust"
)
LACKS_SHARDS = (
    "{} lacks some ranks' shards of the weights. If other machines have parts of it, copy them into it. "
    "A rank whose own shards and loss were finite keeps none"
)


def replay(
    folder: str | os.PathLike[str],
    *,
    command: str | None = None,
    trust: bool = False,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    progress: Callable[[str], None] = lambda text: None,
) -> Report:
    """Runs the step that `watch` kept, as `samestep replay` does. `command` takes the recorded one's place.

    Raises UsageError where the command line would exit with 2.
    """
    snapshot = Snapshot.open(Path(folder))
    if not (trust or snapshot.is_own):
        raise UsageError(STRANGERS.format(folder, shlex.join(snapshot.first.command).encode("unicode_escape").decode()))
    if snapshot.first.sharded and not snapshot.has_every_shard:
        raise UsageError(LACKS_SHARDS.format(folder))
    here = Path.cwd()
    os.chdir(here if command else snapshot.working_folder())
    try:
        options = Options(parse(command or snapshot.command().words, LAUNCHERS), device=device, timeout=timeout)
        progress(f"running `{options.command}` in {Path.cwd()}")
        return _in_a_private_folder(snapshot, options, progress)
    finally:
        os.chdir(here)


def _in_a_private_folder(snapshot: Snapshot, options: Options, progress: Callable[[str], None]) -> Report:
    runner = Runner(options.timeout, progress)
    try:
        with np.errstate(all="ignore"):
            try:
                report = _replay(snapshot, Runs(options, runner))
            except FailedOnGpus as failure:
                runs = Runs(replace(options, device="cpu"), runner)
                runs.altered.append(f"{failure}, so the replay was repeated on virtual GPUs")
                report = _replay(snapshot, runs)
    except BaseException:
        runner.discard()
        raise
    runner.clean_up(keep=False)
    return report


def _replay(snapshot: Snapshot, runs: Runs) -> Report:
    step = snapshot.first.first_step
    plan = snapshot.plan(runs.plan)
    if snapshot.first.cause == NON_FINITE:
        plan = replace(plan, changes=Changes(trace_step=step))
    run = runs.record_as(plan, "replaying the step")
    same_precision = True
    if run.crashed and not _got_to_the_loss(run, step):
        in_float32 = runs.record_as(replace(plan, precision="float32"), "replaying the step in float32")
        if _got_to_the_loss(in_float32, step):
            run, same_precision = in_float32, False
    evidence = replace(Evidence.of(run.recording), code=UserCode())
    if refusals := run.recording.notes("unsupported"):
        answer = Answer("unknown", reason=refusals[0])
    elif not _got_to_the_loss(run, step):
        answer = Answer("unknown", reason=f"the script did not get to the step: {run.problem or 'it ended first'}")
    elif snapshot.first.cause == NON_FINITE and answers.nan_repeats(evidence, snapshot):
        evidence = _with_one_device(evidence, snapshot, runs)
        answer = answers.for_a_nan(evidence, snapshot)
    elif run.problem:
        answer = Answer("unknown", reason=f"the step did not finish: {run.problem}")
    else:
        repeated = snapshot.first.cause != NON_FINITE and answers.for_another_fault(evidence, snapshot)
        answer = repeated or answers.when_it_does_not_repeat(evidence, snapshot, same_precision)
    return _report(snapshot, runs, evidence, answer, run.output if answer.reason and run.problem else "")


def _got_to_the_loss(run: Run, step: int) -> bool:
    ranks = run.recording.ranks
    return 0 < len(ranks) == run.recording.world_size and all(rank.of(Backward, step) for rank in ranks)


def _with_one_device(evidence: Evidence, snapshot: Snapshot, runs: Runs) -> Evidence:
    if snapshot.first.world_size == 1 or not snapshot.has_every_rank:
        return evidence
    step = snapshot.first.first_step
    search = Search(runs, evidence.recording, step, evidence.code)
    reference = search.first_that_runs(Changes(trace_step=step)).run.recording
    return replace(evidence, reference=reference, comparison=replace(evidence.comparison, baseline=reference))


def _report(snapshot: Snapshot, runs: Runs, evidence: Evidence, answer: Answer, output: str) -> Report:
    first, command = snapshot.first, runs.options.command
    return Report(
        verdict(answer.findings, answer.reason),
        "replay",
        str(snapshot.folder),
        summary=f"replayed step {first.step} of `{command}` on {len(snapshot.parts)} rank(s)",
        steps_compared=0 if answer.reason else 1,
        findings=answer.findings,
        reason=answer.reason,
        script_output=output,
        not_checked=tuple(evidence.recording.notes("unchecked")),
        altered=(*overview.altered(evidence), *runs.altered, runs.launcher.describe_protection()),
        machines=tuple({"rank": str(rank.start.rank), **rank.machine} for rank in evidence.ranks),
        figures={"repeats": answer.repeats, "path": list(answer.path), "path_end": answer.path_end},
        folder=str(runs.launcher.folder),
    )
