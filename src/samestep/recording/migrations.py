"""Brings the events of an older format up to the current one.

Formats 1 and 2 marked a value as `sharded`, which always meant that the ranks held its rows in turn. Format 3 adds
the `piece`.
"""

from dataclasses import replace

from samestep.recording.events import Event, Piece, State, Update, Value


def place_rows(by_rank: list[list[Event]]) -> list[list[Event]]:
    shapes = [
        {name: value.blob.shape for event in events for name, value in _values(event).items()} for events in by_rank
    ]

    def placed(rank: int, name: str, value: Value) -> Value:
        if not value.sharded:
            return value
        rows = [known[name][0] if name in known else 0 for known in shapes]
        other_axes = value.blob.shape[1:]
        return replace(value, piece=Piece((sum(rows), *other_axes), (sum(rows[:rank]), *(0 for _ in other_axes))))

    def upgraded(rank: int, event: Event) -> Event:
        values = {name: placed(rank, name, value) for name, value in _values(event).items()}
        if isinstance(event, State):
            return replace(event, values=values)
        if isinstance(event, Update):
            return replace(event, gradients=values)
        return event

    return [[upgraded(rank, event) for event in events] for rank, events in enumerate(by_rank)]


def _values(event: Event) -> dict[str, Value]:
    if isinstance(event, State):
        return event.values
    return event.gradients if isinstance(event, Update) else {}
