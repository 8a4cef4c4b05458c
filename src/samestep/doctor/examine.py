"""One visit of the doctor: the tests, the workarounds, and the report."""

import os
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from samestep.doctor.cures import WORKAROUNDS, Cure
from samestep.doctor.messages import Survey
from samestep.doctor.report import report
from samestep.doctor.stages import Transcript, run_stage
from samestep.doctor.visit import Visit
from samestep.findings import Report
from samestep.recording.plan import ON_LOOPBACK, rank_environment

DEADLINE_SECONDS = 15.0
ON_THIS_MACHINE = {**ON_LOOPBACK, "OMP_NUM_THREADS": "1"}


def under_launcher() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ


def examine(
    frameworks: Collection[str], deadline: float = DEADLINE_SECONDS, progress: Callable[[str], None] = lambda text: None
) -> Report:
    transcripts = {}
    cure = None
    with tempfile.TemporaryDirectory(prefix="samestep-") as name:
        folder = Path(name)
        if "torch" in frameworks:
            transcripts["torch"], cure = _through_torch(folder, deadline, progress)
        if "tensorflow" in frameworks:
            progress("testing through TensorFlow")
            (folder / "tensorflow").mkdir()
            transcripts["tensorflow"] = run_stage(folder / "tensorflow", "tensorflow", ["all"], [{}], deadline)
    return report(Visit(transcripts, cure, across_machines="torch" in frameworks and under_launcher()))


def _through_torch(folder: Path, deadline: float, progress: Callable[[str], None]) -> tuple[Transcript, Cure | None]:
    """What both stages found, and what cures a transport that failed."""
    progress("testing ops and copies")
    computing = run_stage(folder, "torch", ["compute", "env" if under_launcher() else "none"], [{}], deadline)
    if not (surveys := computing.of(Survey)):
        return computing, None
    num_gpus = surveys[0].num_gpus
    progress("testing collectives")
    talking = _communicate(folder, num_gpus, {}, deadline)
    cure = None
    if num_gpus and not talking.collectives_work:
        cure = _find_cure(folder, num_gpus, deadline, progress)
    stuck = list(computing.stuck)
    if not talking.crashed:  # a crash leaves its peers waiting
        stuck += talking.stuck
    output = computing.output if computing.crashed else talking.output
    return Transcript(talking.messages, stuck, computing.crashed + talking.crashed, output), cure


def _communicate(folder: Path, num_gpus: int, settings: dict[str, str], deadline: float) -> Transcript:
    if under_launcher():
        return run_stage(folder, "torch", ["communicate", "env"], [{}], deadline)
    world_size = max(2, num_gpus)
    environments = [{**rank_environment(rank, world_size), **ON_THIS_MACHINE, **settings} for rank in range(world_size)]
    return run_stage(folder, "torch", ["communicate", str(folder / "store")], environments, deadline)


def _find_cure(folder: Path, num_gpus: int, deadline: float, progress: Callable[[str], None]) -> Cure:
    if under_launcher():  # the machines could not agree on a retry over a transport that has just failed
        return Cure(searched=False)
    for index, workaround in enumerate(WORKAROUNDS):
        progress(f"trying {workaround}")
        retry = folder / str(index)
        retry.mkdir()
        if _communicate(retry, num_gpus, workaround.settings, deadline).collectives_work:
            return Cure(searched=True, found=workaround)
    return Cure(searched=True)
