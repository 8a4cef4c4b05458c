"""Tells when a run failed on real GPUs for a reason that virtual ones do not have."""

import re

from samestep.launch.run import STALLED, Run
from samestep.recording.events import DEVICE, NO_SUCH_GPU, SHARED_GPUS, Setting

OUT_OF_MEMORY = re.compile(r"(CUDA|HIP|Cuda)\b.{0,40}out of memory|OutOfMemoryError|_ALLOC_FAILED|OOM when allocating")
OF_SHARING = re.compile(r"NCCL|nccl|invalid device ordinal|Invalid device id|busy or unavailable")
ERROR_LENGTH = 3000  # torch follows the error with a long piece of advice
NO_MEMORY = "the GPUs ran out of memory"


class FailedOnGpus(Exception):
    """Its message says how."""


def used_gpus(run: Run) -> bool:
    named = any(entry.name == DEVICE for entry in run.recording.everywhere(Setting))
    return (
        named
        or run.problem == NO_SUCH_GPU
        or any("cuda" in rank.machine.get("device", "") for rank in run.recording.ranks)
    )


def shared_gpus(run: Run) -> bool:
    return SHARED_GPUS in run.recording.notes("unchecked")


def of_the_devices(run: Run) -> str:
    """The reference holds all ranks' samples in float32, and ranks may share a GPU. Neither is the script's doing."""
    if not run.problem or not used_gpus(run):
        return ""
    if run.problem == NO_SUCH_GPU:
        return NO_SUCH_GPU
    error = run.output[-ERROR_LENGTH:] if run.crashed else ""
    if OUT_OF_MEMORY.search(error):
        return NO_MEMORY
    if shared_gpus(run) and (run.problem == STALLED or OF_SHARING.search(error)):
        return "the ranks failed while they shared a GPU"
    return ""
