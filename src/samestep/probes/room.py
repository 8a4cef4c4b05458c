"""Refuses a check that will not fit, before it fills the disk or the memory."""

import shutil
from collections.abc import Sequence

import psutil

from samestep.probes.session import Session
from samestep.recording.sketch import WIDTH

GB = 1e9
GRADIENT_BYTES = 32 << 20  # of each step's gradients are stored, the small tensors first
BLOCK_BYTES = 4096  # a stored tensor is a file
ENTRY_BYTES = 250  # the text beside each sketch
# How often a step mentions a tensor on each rank and in the reference: before and after, and three forms of gradient.
ENTRIES, ENTRIES_IF_TRAINED = 2, 5


def disk_needed(tensors: Sequence[tuple[int, bool]], num_steps: int, num_ranks: int) -> int:
    """Each tensor is given as its bytes, and whether it changes at every step."""
    total = of_gradients = 0
    for size, trained in tensors:
        stored = -(-size // BLOCK_BYTES) * BLOCK_BYTES
        described = (min(size, 4 * WIDTH) + ENTRY_BYTES) * (ENTRIES_IF_TRAINED if trained else ENTRIES)
        total += stored + num_steps * (stored * trained + described * (num_ranks + 1))
        of_gradients += stored * trained
    return total + num_steps * min(of_gradients, GRADIENT_BYTES)


def require_room(session: Session, model: str, tensors: Sequence[tuple[int, bool]], copies_in_memory: int) -> None:
    trained = sum(size for size, changes in tensors if changes)
    disk = disk_needed(tensors, session.plan.steps + 3, session.num_devices)
    memory = 3 * trained * copies_in_memory  # gradients and two optimizer moments are still to come
    free_disk, free_memory = shutil.disk_usage(session.store.folder).free, psutil.virtual_memory().available
    if disk > free_disk:
        session.refuse(
            f"recording {session.plan.steps} steps of {model} needs about {disk / GB:.1f} GB in "
            f"{session.store.folder.parent.parent}, which has {free_disk / GB:.1f} GB free. "
            "Lower --steps, or set TMPDIR to a larger disk"
        )
    if memory > free_memory and session.rank == 0:
        session.refuse(
            f"training {model} on {session.num_devices} ranks needs at least {memory / GB:.1f} GB more memory, and "
            f"{free_memory / GB:.1f} GB is available. Use fewer ranks, or a smaller size of the same model"
        )
    if disk > GB:
        session.note("estimate", f"{model} needs about {disk / GB:.1f} GB of disk and {memory / GB:.1f} GB of memory")
