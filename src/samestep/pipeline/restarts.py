"""The two runs of --resume: one that goes on past a save, and one that starts from the files of that moment."""

import glob
import os
import re
from collections.abc import Callable
from dataclasses import replace

from samestep.analysis.restarts import Restart
from samestep.launch.command import Command
from samestep.launch.jobs import Job
from samestep.launch.run import Run
from samestep.pipeline.runs import Runs
from samestep.recording.events import Progress, Setting, Tally
from samestep.recording.plan import Plan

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


def on_the_ranks(runs: Runs) -> Restart:
    return _restart(runs, runs.plan, "", glob.escape)


def on_one_rank(runs: Runs, of_ranks: Restart) -> Restart:
    """Its epochs may have N times the steps, so it gets that many, and its checkpoints may have other numbers."""
    world_size = of_ranks.unbroken.world_size
    steps, last_step = world_size * runs.plan.steps, world_size * (of_ranks.first_step + 1)
    plan = replace(runs.plan, mode="reference", world_size=1, steps=steps, last_step=last_step)
    found = _restart(runs, plan, " on 1 rank", glob.escape)
    has_numbers = any(_with_any_number(name) != glob.escape(name) for name in _needed(runs))
    if has_numbers and not found.unbroken.everywhere(Progress):
        return _restart(runs, plan, " on 1 rank", _with_any_number)
    return found


def _with_any_number(path: str) -> str:
    return re.sub(r"\d+", "[0-9]*", glob.escape(path))


def _resume_command(runs: Runs) -> Command:
    assert runs.options.resume is not None
    return runs.options.resume


def _needed(runs: Runs) -> tuple[str, ...]:
    return named_files(runs.options.command, _resume_command(runs))


def _restart(runs: Runs, plan: Plan, where: str, as_pattern: Callable[[str], str]) -> Restart:
    names = _needed(runs)
    plan = replace(plan, restart="unbroken", from_step=1, needed_files=tuple(map(as_pattern, names)))
    unbroken = runs.run(Job(runs.options.command, plan), f"running past the first save{where}")
    if problem := _before_the_save(unbroken, names):
        return Restart(unbroken.recording, problem=problem)
    matched = {setting.name: setting.value for setting in unbroken.recording.everywhere(Setting)}
    words = _resume_command(runs).words
    for name, pattern in zip(names, plan.needed_files):
        words = tuple(word.replace(name, matched.get(pattern, name)) for word in words)
    plan = replace(plan, restart="resumed", source=unbroken.recording.folder.name)
    resumed = runs.run(Job(Command(words), plan), f"resuming from that save{where}")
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
        return f"on the way to {save}, {run.problem}: {run.last_line}"
    return f"no optimizer step followed {save}. Let the script save before its last step"


def _after_the_restart(unbroken: Run, resumed: Run) -> str:
    if not _all_trained(resumed):
        how = f"{resumed.problem}: {resumed.last_line}" if resumed.problem else "it ended without an optimizer step"
        return f"the resume command did not train ({how})"
    counts = len(resumed.recording.ranks), len(unbroken.recording.ranks)
    if counts[0] != counts[1]:
        return "the resume command ran {} rank(s), and the training command {}".format(*counts)
    return f"after the restart, {resumed.problem}: {resumed.last_line}" if resumed.problem else ""
