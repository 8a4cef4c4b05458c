"""Records what each random op returned. In a graph the op gets a tap, which also works inside `cond` and `while`."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from samestep.probes.patch import Original, Patch
from samestep.probes.tensorflow import compat
from samestep.probes.tensorflow.arrays import blob_of, to_array, to_tensor
from samestep.probes.tensorflow.observe.variables import Variables
from samestep.probes.tensorflow.places import Place, Places
from samestep.probes.tensorflow.recorder import Recorder
from samestep.recording.events import Draw, Match

if TYPE_CHECKING:
    from samestep.probes.tensorflow.alter.replay import Replay

SEED_SIZE = 2  # integers drawn so few at a time are a seed or a choice; more of them pick samples


@dataclass
class Tap:
    """A random op of a graph. Its rank and key are filled in while a run that trains uses it."""

    place: Place
    op: Any = None
    rank: int | None = None
    key: str = ""


class Draws:
    def __init__(self, recorder: Recorder, places: Places, variables: Variables, replay: "Replay | None") -> None:
        self.taps: list[Tap] = []
        self._recorder = recorder
        self._session = recorder.session
        self._places = places
        self._variables = variables
        self._replay = replay
        self._shared_values: dict[tuple[str, int], Any] = {}
        recorder.session.at_step_end.append(self._shared_values.clear)

    def patches(self) -> list[Patch]:
        return [Patch(*where, self._draw, serves="one kind of random draw") for where in compat.RANDOM_OPS]

    def _draw(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        if self._variables.creating:  # initial values are replayed by other means
            return original(*args, **kwargs)
        if compat.in_session_graph():
            return self._tapped(original(*args, **kwargs))
        rank = compat.replica()
        if not (self._recorder.in_eager_run and tf.executing_eagerly() and self._session.observing) or rank is None:
            return original(*args, **kwargs)
        place = self._places.here()
        if place.by_keras:
            self._session.note("library", "keras-random")
        with self._session.mute():
            tensor = original(*args, **kwargs)
            return to_tensor(self._record(rank, place.key, place, to_array(tensor)), tensor)

    def _tapped(self, tensor: Any) -> Any:
        tap = Tap(self._places.here())
        result = tf.numpy_function(partial(self._on_tap, tap), [tensor], tensor.dtype, name="samestep_draw")
        result.set_shape(tensor.shape)
        tap.op = result.op
        self.taps.append(tap)
        return result

    def _on_tap(self, tap: Tap, array: np.ndarray) -> np.ndarray:
        if tap.rank is None:
            return array
        return self._record(tap.rank, tap.key, tap.place, to_array(array).copy()).astype(array.dtype)

    def _record(self, rank: int, key: str, place: Place, array: np.ndarray) -> np.ndarray:
        session = self._session
        index = self._recorder.count(Draw, key, rank)
        match: Match = ""
        if self._replay:
            array, match = self._replay.draw(rank, key, index, array)
        else:
            if session.plan.fixed_randomness and array.size and (array.dtype.kind == "f" or array.size <= SEED_SIZE):
                # One value for all ranks. The largest keeps every unit, if it is a dropout mask.
                array = np.full_like(array, self._shared_values.setdefault((key, index), array.max()))
            session.store.put(array)
        kind: Any = "dropout" if place.purpose == "dropout" else "noise"
        constant = not array.size or bool((array == array.flat[0]).all())
        module = place.layer or "a random op"
        self._recorder.add(
            rank, Draw(session.step, key, blob_of(array), place.site, kind, module, constant, match=match)
        )
        return array
