"""How a job for several machines is laid out on this one."""

import os
from typing import NamedTuple

import psutil

from samestep.probes.session import Session
from samestep.recording.plan import WORLD_VARIABLE

RANKS_PER_CORE = 2
BYTES_PER_RANK = 2 << 30
MIN_NODES = 2  # with fewer, a local rank would pass for a global one


class Nodes(NamedTuple):
    number: int
    ranks_each: int

    @property
    def world_size(self) -> int:
        return self.number * self.ranks_each

    def __str__(self) -> str:
        return f"{self.number} machines with {self.ranks_each} rank{'s' if self.ranks_each > 1 else ''} each"


def capacity() -> int:
    """How many ranks this machine can hold."""
    return min(RANKS_PER_CORE * (os.cpu_count() or 1), psutil.virtual_memory().total // BYTES_PER_RANK)


def fitted(asked: Nodes, world_size: int | None, room: int) -> Nodes:
    """`world_size` is the number of ranks that the check must have, if it has one."""
    if asked.number == 1 or world_size == 1:
        return Nodes(1, world_size or asked.ranks_each)
    if world_size == asked.world_size or (world_size is None and asked.world_size <= room):
        return asked
    if world_size is None:
        return Nodes(MIN_NODES, max(1, min(asked.ranks_each, room // MIN_NODES)))
    count = next(count for count in range(MIN_NODES, world_size + 1) if world_size % count == 0)
    return Nodes(count, world_size // count)


def decide(session: Session, asked: Nodes) -> Nodes:
    """A launcher's own count stands unless the plan has one, or this machine is too small for all its nodes."""
    layout = fitted(asked, session.plan.world_size, capacity())
    os.environ[WORLD_VARIABLE] = str(layout.world_size)
    if layout.number > 1:
        scaled = "" if layout == asked else f", scaled down from {asked}"
        scaled = scaled if layout.world_size <= asked.world_size else f", in place of {asked}"
        session.note("altered", f"{layout} were emulated on this one{scaled}")
        session.note("unchecked", "what differs between machines, such as their files (all nodes shared this one)")
    return layout
