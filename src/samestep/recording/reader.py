"""Reads a run's folder, while it is being written or afterwards."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from samestep.recording import codec, migrations
from samestep.recording.events import (
    DEVICE,
    FORMAT_VERSION,
    Backward,
    EpochEnd,
    Evaluate,
    Event,
    Fetch,
    Note,
    Setting,
    Site,
    Start,
    Update,
)

E = TypeVar("E", bound=Event)


class Process:
    """The events of one process, in order and by type."""

    def __init__(self, events: Iterable[Event] = (), name: str = "") -> None:
        self.name = name  # of its file
        self.events: list[Event] = []
        self._index: dict[tuple[type, int | None], list[Any]] = defaultdict(list)
        for event in events:
            self.add(event)

    def add(self, event: Event) -> None:
        self.events.append(event)
        self._index[type(event), None].append(event)
        self._index[type(event), event.step].append(event)

    @property
    def machine(self) -> dict[str, str]:
        """A script may first ask for a GPU long after it has started."""
        return {**self.start.machine, **{entry.name: entry.value for entry in self.of(Setting) if entry.name == DEVICE}}

    def of(self, kind: type[E], step: int | None = None) -> list[E]:
        return self._index.get((kind, step), [])

    def last(self, kind: type[E], step: int | None = None) -> E | None:
        found = self.of(kind, step)
        return found[-1] if found else None

    @property
    def start(self) -> Start:
        return self.of(Start)[-1]

    def training_passes(self) -> list[str]:
        """Keys of the passes over a loader that fed a backward pass, as opposed to evaluating or peeking.

        They come in the order that they began in, so a loader that is read inside the step follows the loop's own.
        """
        keys: set[str] = set()
        waiting: list[str] = []
        num_fetches: Counter[str] = Counter()
        ended: set[str] = set()
        for event in self.events:
            if isinstance(event, Fetch):
                waiting.append(event.key)
                num_fetches[event.key] += 1
            elif isinstance(event, EpochEnd):
                ended.add(event.key)
            elif isinstance(event, Evaluate):
                waiting = [key for key in waiting if key != event.key]
            elif isinstance(event, Backward) and waiting:
                # The latest batch trained; so did those of a second loader that is read alongside.
                keys.update(key for key in waiting if num_fetches[key] > 1 and key not in ended)
                keys.add(waiting[-1])
                waiting = []
        return [key for key in num_fetches if key in keys]


@dataclass
class Recording:
    """One run: its ranks in order, and every process that reported, launchers included."""

    folder: Path = Path()
    processes: list[Process] = field(default_factory=list)

    @property
    def ranks(self) -> list[Process]:
        started = [process for process in self.processes if process.of(Start)]
        grouped = [process for process in started if process.start.backend]
        # A launcher may build a model too: the process that did most for a rank speaks for it.
        by_effort = sorted(grouped or started, key=lambda process: (len(process.of(Update)), len(process.events)))
        by_rank = {process.start.rank: process for process in by_effort}
        return [by_rank[rank] for rank in sorted(by_rank)]

    @property
    def world_size(self) -> int:
        return max((rank.start.world_size for rank in self.ranks), default=0)

    def everywhere(self, kind: type[E]) -> list[E]:
        return [event for process in self.processes for event in process.of(kind)]

    def user_files(self) -> set[str]:
        """Those that ran."""
        sites = (getattr(event, "site", None) for process in self.processes for event in process.events)
        return {site.file for site in sites if isinstance(site, Site) and site.file}

    def notes(self, kind: str) -> list[str]:
        return list(dict.fromkeys(note.text for note in self.everywhere(Note) if note.kind == kind))


class Follower:
    """Keeps a Recording up to date with a folder. A half-written line waits for the next poll."""

    def __init__(self, folder: Path) -> None:
        self.recording = Recording(folder)
        self.version = FORMAT_VERSION
        self._files: dict[Path, tuple[Process, int]] = {}

    def poll(self) -> bool:
        """Whether anything new was read."""
        return any([self._read(path) for path in sorted(self.recording.folder.glob("*.jsonl"))])

    def _read(self, path: Path) -> bool:
        if path not in self._files:
            self._files[path] = Process(name=path.name), 0
            self.recording.processes.append(self._files[path][0])
        process, start = self._files[path]
        if path.stat().st_size == start:
            return False
        position = start
        with path.open("rb") as lines, path.with_suffix(".arrays").open("rb") as arrays:
            lines.seek(start)
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                if position:
                    process.add(codec.decode(line, lambda offset, size: os.pread(arrays.fileno(), size, offset)))
                else:
                    self.version = _version(path, line)
                position += len(line)
        self._files[path] = process, position
        return position > start


def _version(path: Path, header: bytes) -> int:
    version = json.loads(header)["format"]
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} has format {version}, and this samestep reads up to {FORMAT_VERSION}")
    return version


def read(folder: Path) -> Recording:
    follower = Follower(folder)
    follower.poll()
    if follower.version == FORMAT_VERSION:
        return follower.recording
    old = follower.recording
    upgraded = migrations.place_rows([rank.events for rank in old.ranks])
    by_process = {process: Process(events, process.name) for process, events in zip(old.ranks, upgraded)}
    return Recording(folder, [by_process.get(process, process) for process in old.processes])
