"""Runs workers under a deadline, and gathers what they said."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from samestep.doctor.messages import Attempt, Done, Finished, Message, Trying, decode

M = TypeVar("M", bound=Message)

START_SECONDS = 120  # for the framework to load, the other machines to turn up, and NCCL to connect
POLL_SECONDS = 0.05
OUTPUT_LINES = 20
STARTING = Trying(0, Attempt("start", "starting", ""))


@dataclass(frozen=True)
class Transcript:
    """What some workers said, and how those ended that did not finish."""

    messages: list[Message]
    stuck: list[Trying] = field(default_factory=list)  # what each worker that made no progress was trying
    crashed: list[Trying] = field(default_factory=list)
    output: str = ""

    def of(self, kind: type[M]) -> list[M]:
        return [message for message in self.messages if isinstance(message, kind)]

    @property
    def failures(self) -> list[Done]:
        return [done for done in self.of(Done) if done.problems]

    @property
    def collectives_work(self) -> bool:
        wrong = any(done.trial.kind == "collective" and done.repeated for done in self.failures)
        return not (wrong or self.stuck or self.crashed)


def run_stage(
    folder: Path, framework: str, arguments: list[str], environments: list[dict[str, str]], deadline: float
) -> Transcript:
    """One worker for each environment. A worker's file is appended to, so it holds its earlier stages too.

    The first of the arguments is the stage.
    """
    paths = [folder / f"worker-{index}.jsonl" for index in range(len(environments))]
    with (folder / "output.log").open("w+") as log:
        workers = []
        try:
            for path, environment in zip(paths, environments):
                path.touch()
                argv = [sys.executable, "-m", f"samestep.doctor.{framework}.worker", str(path), *arguments]
                workers.append(
                    subprocess.Popen(argv, env={**os.environ, **environment}, cwd=folder, stdout=log, stderr=log)
                )
            _wait(workers, paths, deadline)
            statuses = [worker.poll() for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        log.seek(0)
        output = "".join(log.readlines()[-OUTPUT_LINES:])
    return _transcript(arguments[0], paths, statuses, output)


def _transcript(stage: str, paths: list[Path], statuses: list[int | None], output: str) -> Transcript:
    transcript = Transcript([], output=output)
    for path, status in zip(paths, statuses):
        messages = _read(path)
        transcript.messages.extend(messages)
        if messages and isinstance(messages[-1], Finished) and messages[-1].stage == stage:
            continue
        last = next((message for message in reversed(messages) if isinstance(message, Trying)), STARTING)
        if status is None:
            transcript.stuck.append(last)
        else:
            transcript.crashed.append(last)
    return transcript


def _wait(workers: list[subprocess.Popen[bytes]], paths: list[Path], deadline: float) -> None:
    """Until all have ended, one has failed, or none has said anything for too long."""
    first_sizes = sizes = _sizes(paths)
    last_news = time.monotonic()
    while any(worker.poll() is None for worker in workers) and not any(worker.returncode for worker in workers):
        time.sleep(POLL_SECONDS)
        if (now := _sizes(paths)) != sizes:
            sizes = now
            last_news = time.monotonic()
        starting = any(size == first or _is_connecting(path) for size, first, path in zip(sizes, first_sizes, paths))
        patience = max(START_SECONDS, deadline) if starting else deadline
        if time.monotonic() - last_news > patience:
            return


def _sizes(paths: list[Path]) -> list[int]:
    return [path.stat().st_size for path in paths]


def _is_connecting(path: Path) -> bool:
    return any(isinstance(last, Trying) and last.connects for last in _read(path)[-1:])


def _read(path: Path) -> list[Message]:
    return [decode(line) for line in path.read_text().splitlines(keepends=True) if line.endswith("\n")]
