"""Finds the objects of a class that exist in this process."""

import gc
from itertools import chain, compress, repeat, starmap
from typing import Any


def instances_of(*classes: type) -> list[Any]:
    """No Python code runs, and so no other thread, while the list of all objects is held.

    That list includes any tuple that another thread is still filling, and such a thread would die of a SystemError.
    """
    everything: list[Any] = []
    # Three lazy steps, which one call of `list` runs without returning to Python.
    fill = map(everything.extend, starmap(gc.get_objects, [()]))
    select = compress(everything, map(issubclass, map(type, everything), repeat(classes)))
    release = starmap(everything.clear, [()])
    _, *found, _ = list(chain(fill, select, release))
    return found
