"""`check` and `judge` for Python programs."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from samestep.findings import Report
from samestep.launch.command import parse
from samestep.pipeline.check import judge_again, run_check
from samestep.pipeline.options import DEFAULT_STEPS, DEFAULT_TIMEOUT, Options, project_settings
from samestep.recording.cluster import LAUNCHERS

CommandLine = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def check(
    command: CommandLine,
    *,
    n: int | None = None,
    steps: int = DEFAULT_STEPS,
    from_step: int = 1,
    single: CommandLine | None = None,
    resume: CommandLine | None = None,
    allow: Iterable[str] = (),
    ignore: Iterable[str] = (),
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
    keep: bool = False,
    progress: Callable[[str], None] = lambda text: None,
    on_interrupt: Callable[[Report], None] | None = None,
) -> Report:
    """Checks a training command, as `samestep check` does. A string is split as a shell would split it.

    Raises UsageError where the command line would exit with 2. If the check is interrupted, `on_interrupt` is given
    what was found so far, before the exception goes on.
    """
    project = project_settings()
    options = Options(
        parse(command, LAUNCHERS),
        ranks=n,
        steps=steps,
        from_step=from_step,
        single=None if single is None else parse(single, LAUNCHERS),
        allow=frozenset([*_listed(allow), *project.get("allow", [])]),
        ignore=(*_listed(ignore), *project.get("ignore", [])),
        device=device,
        timeout=timeout,
        keep=keep,
        resume=None if resume is None else parse(resume, LAUNCHERS),
    )
    return run_check(options, progress, on_interrupt)


def judge(folder: str | os.PathLike[str], *, allow: Iterable[str] = (), ignore: Iterable[str] = ()) -> Report:
    """Judges a check again from the folder that `keep=True` left, as `samestep judge` does. Nothing is run.

    `allow` and `ignore` are added to the check's own. Raises UsageError if the folder holds no whole check.
    """
    return judge_again(Path(folder), frozenset(_listed(allow)), tuple(_listed(ignore)))


def _listed(words: Iterable[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)
