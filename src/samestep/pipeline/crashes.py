"""Finds out whose a crash is, before the script is blamed for it."""

import errno
import re
from dataclasses import dataclass

from samestep.launch.run import Run
from samestep.pipeline import gpu_failures
from samestep.pipeline.runs import Runs
from samestep.recording.events import EMULATED, Skip
from samestep.recording.reader import Recording

NEEDS_A_GPU = re.compile(r"CUDA|[Tt]riton|libcuda|nvcc|NVIDIA|flash.attn")
MENTIONS_A_STAND_IN = re.compile(r"[Gg]loo|\bCPU\b|['\"]cpu['\"]|\bcuda\b|samestep")
NO_ROOM = re.compile(rf"OSError: \[Errno ({errno.ENOSPC}|{errno.EDQUOT}|{errno.EFBIG})\]")
# Unobserved, a script is faster. A run that lasts this much longer than the one that crashed has got past that point.
PATIENCE_FACTOR = 2
PATIENCE_SECONDS = 20
ERROR_LENGTH = 600  # the end of a traceback, without the frames that led to it
QUOTED_LENGTH = 120
REPORT = "This is a fault in samestep, and says nothing about the script: please report it"


@dataclass(frozen=True)
class Trouble:
    """Why a run, or the whole check, did not come to its end."""

    reason: str
    output: str = ""
    ours: bool = False


def attribute(run: Run, runs: Runs, source: Recording | None = None) -> Trouble:
    """`source` is the recording that the run replayed on one rank, if it did."""
    if how := gpu_failures.of_the_devices(run):
        return Trouble(f"{how}, which says nothing about the script. Use --device cpu or auto", run.output, ours=True)
    trouble = _attribute(run, runs, source)
    if trouble.ours and not NO_ROOM.search(run.last_line):
        runs.give_up_gpus(run, f"samestep failed on the GPUs, with {run.last_line[:QUOTED_LENGTH]!r}")
    return trouble


def _attribute(run: Run, runs: Runs, source: Recording | None) -> Trouble:
    one_rank = source is not None
    step = max((event.step for process in run.recording.processes for event in process.events[-1:]), default=1)
    seconds = min(runs.options.timeout, PATIENCE_FACTOR * run.seconds + PATIENCE_SECONDS)
    control = runs.crash_control("unobserved", step, seconds, source)
    if not control.crashed:
        return Trouble(_ours(run, control, step, one_rank), run.output, ours=True)
    # What it printed with no observer is the script's own.
    output = control.output
    problem = run.problem if control.last_line == run.last_line else control.problem
    if not one_rank and _placing_is_at_fault(control, runs, step, seconds):
        return Trouble(
            f"the run failed where samestep puts tensors on GPUs, and not without that. {REPORT}", output, True
        )
    # The ranks ran on the same stand-ins, so those are not what stops one rank.
    if one_rank or EMULATED not in control.recording.notes("altered"):
        needs_gpu = not one_rank and NEEDS_A_GPU.search(output[-ERROR_LENGTH:]) and not gpu_failures.used_gpus(run)
        return Trouble(
            _needs_a_gpu(problem) if needs_gpu else f"{problem}, and does so with samestep's observers off", output
        )
    return _with_virtual_gpus(control, runs.crash_control("plain", step, seconds, source), problem)


def _placing_is_at_fault(control: Run, runs: Runs, step: int, seconds: float) -> bool:
    """Ranks that share a GPU cannot run without it, so for them there is no telling."""
    can_tell = gpu_failures.used_gpus(control) and not gpu_failures.shared_gpus(control)
    return can_tell and not runs.crash_control("plain", step, seconds, None).crashed


def _ours(run: Run, control: Run, step: int, one_rank: bool) -> str:
    if NO_ROOM.search(run.last_line):
        return (
            f"the run failed before step {step}, since there was no room for samestep's recording. "
            "Lower --steps, or set TMPDIR to a larger disk"
        )
    if run.recording.everywhere(Skip):
        return (
            f"the run failed before step {step}, after samestep had skipped part of an epoch, and a whole epoch takes "
            "too long to tell whether the skip caused that. Use less data"
        )
    what = "samestep's replay on 1 rank" if one_rank else "the run under samestep's observers and alterations"
    how = f"runs on for {control.seconds:.0f} s" if control.timed_out else "gets past that point"
    return f"{what} failed before step {step}, and with the observers off the script {how}. {REPORT}"


def _with_virtual_gpus(control: Run, plain: Run, problem: str) -> Trouble:
    error = control.last_line
    if plain.crashed and plain.last_line == error:
        return Trouble(f"{problem}, and does so with samestep's observers and virtual GPUs off", control.output)
    if NEEDS_A_GPU.search(control.output[-ERROR_LENGTH:]):
        return Trouble(_needs_a_gpu("the run failed on samestep's virtual GPUs"), control.output, ours=True)
    # A script that starts one worker for each GPU ends well without any, and has shown nothing.
    started = bool(plain.recording.ranks) or not control.recording.ranks
    if (started and not plain.crashed) or MENTIONS_A_STAND_IN.search(error):
        reason = "the run failed on samestep's stand-ins for GPUs and NCCL, which are the likely cause"
        return Trouble(f"{reason}. One real GPU is enough for the check", control.output, ours=True)
    return Trouble(
        f"{problem}, also with samestep's observers off. It does not start without GPUs, "
        "so their emulation cannot be ruled out as the cause",
        control.output,
    )


def _needs_a_gpu(problem: str) -> str:
    return f"{problem}. It needs CUDA code that cannot be emulated; one real GPU is enough for the check"
