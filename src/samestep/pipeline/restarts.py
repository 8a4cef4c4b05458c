"""The two runs of --resume: one that goes on past a save, and one that starts from the files of that moment."""

import os
import re
from dataclasses import replace

from samestep.analysis.restarts import Restart
from samestep.launch.command import Command
from samestep.launch.jobs import Job
from samestep.launch.supervisor import Run
from samestep.pipeline.runs import Runs, last_line
from samestep.recording.events import Progress, Tally

# With a folder, a suffix, or a number at its end, as in out/last, last.pt and checkpoint-500.
LOOKS_LIKE_A_PATH = re.compile(r"[^-].*(/|\.[A-Za-z]\w*$|[A-Za-z]{2}[-_]\d+$)|/")


def named_files(command: Command, resume: Command) -> tuple[str, ...]:
    """What only the resume command names. The save to start from is the first that has written all of it."""

    def values(words: tuple[str, ...]) -> list[str]:
        return [re.sub(r"^[\w.+-]+=", "", word) for word in words]

    new = [value for value in values(resume.words) if value not in values(command.words)]
    paths = [value for value in new if LOOKS_LIKE_A_PATH.match(value)]
    sources = (".py", ".sh", ".yaml", ".yml", ".toml", ".json")  # the user's own, and no checkpoint
    paths = [path for path in paths if not (path.endswith(sources) and os.path.exists(path))]
    return tuple(path.removeprefix(os.getcwd() + os.sep) for path in paths)


def restart(runs: Runs, world_size: int, on_one_rank: bool) -> Restart:
    options = runs.options
    assert options.resume is not None
    plan = replace(
        runs.plan, restart="unbroken", from_step=1, needed_files=named_files(options.command, options.resume)
    )
    where = ""
    if on_one_rank:
        # Its epochs may have that many times the steps, and some losses show only when one ends.
        plan, where = replace(plan, mode="reference", world_size=1, steps=plan.steps * world_size), " on 1 rank"
    unbroken = runs.run(Job(options.command, plan), f"running past the first save{where}")
    if problem := _before_the_save(unbroken, plan.needed_files):
        return Restart(unbroken.recording, problem=problem)
    plan = replace(plan, restart="resumed", source=unbroken.recording.folder.name)
    resumed = runs.run(Job(options.resume, plan), f"resuming from that save{where}")
    return Restart(unbroken.recording, resumed.recording, _after_the_restart(unbroken, resumed))


def _all_trained(run: Run) -> bool:
    ranks = run.recording.ranks
    return bool(ranks) and len(ranks) == run.recording.world_size and all(rank.of(Progress) for rank in ranks)


def _before_the_save(run: Run, needed_files: tuple[str, ...]) -> str:
    if _all_trained(run):
        return ""
    save = f"a save that wrote {', '.join(needed_files)}" if needed_files else "a save"
    if run.timed_out:
        step = max((tally.step for tally in run.recording.everywhere(Tally)), default=0)
        return f"the time ran out near step {step}, before {save}. Let the script save sooner, or raise --timeout"
    if run.problem:
        return f"on the way to {save}, {run.problem}: {last_line(run)}"
    return f"no optimizer step followed {save}. Let the script save before its last step"


def _after_the_restart(unbroken: Run, resumed: Run) -> str:
    if not _all_trained(resumed):
        how = f"{resumed.problem}: {last_line(resumed)}" if resumed.problem else "it ended without an optimizer step"
        return f"the resume command did not train ({how})"
    counts = len(resumed.recording.ranks), len(unbroken.recording.ranks)
    if counts[0] != counts[1]:
        return "the resume command ran {} rank(s), and the training command {}".format(*counts)
    return f"after the restart, {resumed.problem}: {last_line(resumed)}" if resumed.problem else ""
