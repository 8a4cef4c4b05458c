"""A kept folder's manifest: what was asked, what each run was, and the source. With it a check can be judged again."""

import json
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from samestep.errors import UsageError
from samestep.launch.command import Command
from samestep.launch.jobs import Job
from samestep.launch.run import Run
from samestep.launch.runner import Runner
from samestep.pipeline.options import Options
from samestep.recording import reader
from samestep.recording.plan import Plan
from samestep.recording.reader import Process, Recording

MANIFEST = "manifest.json"
VERSION = 1


class NotKept(Exception):
    """Its message is the title of the run."""


def save(runner: Runner, options: Options, sources: dict[str, list[str]]) -> None:
    manifest = {
        "format": VERSION,
        "options": {**asdict(options), "allow": sorted(options.allow)},
        "protection": runner.describe_protection(),
        "runs": [_describe(job, run) for job, run in runner.history],
        "sources": sources,
    }
    (runner.folder / MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")


def _describe(job: Job, run: Run) -> dict[str, Any]:
    return {
        "command": job.command.words,
        "plan": asdict(job.plan),
        "folder": run.recording.folder.name,
        # A process may write more between the end of its run and its own.
        "num_events": {process.name: len(process.events) for process in run.recording.processes},
        "ending": {field.name: getattr(run, field.name) for field in fields(run) if field.name != "recording"},
    }


class KeptRuns:
    """A Launcher that starts nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder = self.latest = folder.resolve()
        try:
            manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
            if manifest["format"] > VERSION:
                raise ValueError(f"it has format {manifest['format']}, and this samestep reads up to {VERSION}")
            self.options = _options(manifest["options"])
            self._runs = [(_job(entry), entry) for entry in manifest["runs"]]
            self._sources: dict[str, list[str]] = manifest["sources"]
            self._protection: str = manifest["protection"]
        except (FileNotFoundError, NotADirectoryError):
            raise UsageError(
                f"{folder} has no {MANIFEST}. Give the folder that `samestep check --keep` names"
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"cannot read {folder / MANIFEST}: {error}") from None

    def run(self, job: Job, title: str, timeout: float | None = None, then: Sequence[Job] = ()) -> Run:
        index = next((index for index, (made, _) in enumerate(self._runs) if made == job), None)
        if index is None:
            raise NotKept(title)
        _, entry = self._runs.pop(index)
        self.latest = self.folder / entry["folder"]
        return Run(_as_it_was_read(self.latest, entry["num_events"]), **entry["ending"])

    def run_helper(self, module: str, *arguments: str) -> Recording:
        return self.run(Job(Command((module, *arguments)), Plan()), module).recording

    def describe_protection(self) -> str:
        return self._protection

    def source_lines(self, file: str) -> list[str]:
        return self._sources.get(file, [])


def _options(saved: dict[str, Any]) -> Options:
    options = Options(**{**saved, "command": Command(tuple(saved["command"]["words"]))})
    single, resume = (saved.get(name) and Command(tuple(saved[name]["words"])) for name in ("single", "resume"))
    return replace(
        options, single=single, resume=resume, allow=frozenset(saved["allow"]), ignore=tuple(saved["ignore"])
    )


def _job(entry: dict[str, Any]) -> Job:
    return Job(Command(tuple(entry["command"])), Plan.from_fields(entry["plan"]))


def _as_it_was_read(folder: Path, num_events: dict[str, int]) -> Recording:
    try:
        found = {process.name: process.events for process in reader.read(folder).processes}
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read the run in {folder}: {error}") from None
    if cut_off := [name for name, count in num_events.items() if len(found.get(name, ())) < count]:
        raise UsageError(f"{folder / cut_off[0]} is missing or cut off, so the check cannot be judged again")
    return Recording(folder, [Process(found.get(name, [])[:count], name) for name, count in num_events.items()])
