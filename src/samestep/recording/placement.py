"""Where each rank's plain tensors lie in one device's model. The parent works it out, and the plan carries it."""

import json
from dataclasses import asdict
from typing import Any, NamedTuple

from samestep.recording.events import Piece


class Place(NamedTuple):
    name: str  # on one device. Empty for a tensor that the rank holds and never uses
    piece: Piece | None = None


Places = dict[str, Place]  # by the rank's own name for a tensor


def as_text(by_rank: list[Places]) -> str:
    return json.dumps(
        [{own: [name, piece and asdict(piece)] for own, (name, piece) in places.items()} for places in by_rank]
    )


def of_rank(text: str, rank: int) -> Places:
    places = json.loads(text)[rank] if text else {}
    return {own: Place(name, piece and _piece(piece)) for own, (name, piece) in places.items()}


def _piece(fields: dict[str, Any]) -> Piece:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return Piece(**{key: frozen(value) for key, value in fields.items()})
