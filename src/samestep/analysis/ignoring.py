"""Hides the tensors that the user has asked us to look past."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import cache
from typing import TypeVar

from samestep.recording import names
from samestep.recording.events import Event, Progress, Saved, State, Update
from samestep.recording.reader import Process, Recording

T = TypeVar("T")


@cache
def matches(name: str, pattern: str) -> bool:
    """A name is `Model:path`. The pattern may leave out the model, and may name a module that holds the tensor."""
    spellings = names.path_of(name) or name, names.dotted(name)
    return any(fnmatchcase(text, pattern) or fnmatchcase(text, f"{pattern}.*") for text in spellings)


def tensor_names(recording: Recording) -> list[str]:
    held = [name for state in recording.everywhere(State) for name in state.values]
    paths = set(map(names.path_of, held))
    saved = [key for save in recording.everywhere(Saved) for key in save.tensors if key not in paths]
    return list(dict.fromkeys(held + saved))


def without(recording: Recording, patterns: Collection[str]) -> Recording:
    def kept(by_name: Mapping[str, T]) -> dict[str, T]:
        return {name: item for name, item in by_name.items() if not any(matches(name, entry) for entry in patterns)}

    def filtered(event: Event) -> Event:
        if isinstance(event, State):
            return replace(event, values=kept(event.values))
        if isinstance(event, Saved):
            return replace(event, tensors=kept(event.tensors))
        if isinstance(event, Progress):
            return replace(event, tensors=kept(event.tensors), slots=kept(event.slots))
        if isinstance(event, Update):
            return replace(
                event,
                gradients=kept(event.gradients),
                unclipped=kept(event.unclipped),
                parts=tuple(map(kept, event.parts)),
                copies=tuple(map(kept, event.copies)),
                stale=tuple(kept(dict.fromkeys(event.stale))),
                optimizer_state=kept(event.optimizer_state),
            )
        return event

    if not patterns:
        return recording
    return Recording(recording.folder, [Process(map(filtered, process.events)) for process in recording.processes])
