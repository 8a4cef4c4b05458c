"""A restarted run does not go on as the unbroken one does."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from samestep.analysis import restarts
from samestep.analysis.evidence import Evidence
from samestep.analysis.restarts import Kind, Lost, Restart
from samestep.experiments import reach
from samestep.experiments.experiment import Experiment, Lab, Stage, in_doubt
from samestep.findings import Finding, Severity, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.recording.events import Landmark, Saved, Site
from samestep.recording.reader import Recording
from samestep.rules.phrases import rank_list, subjects
from samestep.rules.rule import NO_REFERENCE, Rule

TOPIC = "a restart"
LOST: dict[Kind, str] = {
    "weights": "weights",
    "optimizer": "the optimizer's state",
    "schedule": "the schedule",
    "samples": "its place in the data",
    "generators": "the random generators",
    "buffers": "buffers",
    "saved": "state that goes into the next checkpoint",
    "other": "something that the update depends on",
}
ADVICE: dict[Kind, str] = {
    "weights": "save every model, averages too, and load each on every rank before training goes on",
    "optimizer": "load the optimizer's state on every rank. If the ranks share it out, save each rank's part",
    "schedule": "save the scheduler and the count of steps, and load them on every rank",
    "samples": "save the epoch, the batches read in it and any generator that shuffles, and restore each rank's own",
    "generators": "save each rank's generators, and restore each on its own rank just before training goes on",
    "buffers": "save them with the weights, and load them on every rank",
    "saved": "load all that the checkpoint holds",
    "other": "look for state outside the models and the optimizer's own, such as a wrapped optimizer's or a counter",
}


@dataclass(frozen=True)
class Restarts:
    on_ranks: Restart
    alone: Restart | None = None  # made only if the ranks lost something


def _perform(evidence: Evidence, lab: Lab) -> tuple[Evidence, Restarts | None]:
    if not evidence.follows_outputs:
        return in_doubt(evidence, "--resume checks PyTorch scripts only"), None
    on_ranks = lab.restart()
    if on_ranks.problem:
        return in_doubt(evidence, f"the restart could not be checked: {on_ranks.problem}"), Restarts(on_ranks)
    if not restarts.lost_state(on_ranks):
        return evidence, Restarts(on_ranks)
    alone = lab.restart_on_one_rank(on_ranks)
    if alone.problem:
        evidence = in_doubt(evidence, f"the restart differs, and could not be tried on one rank: {alone.problem}")
    return evidence, Restarts(on_ranks, alone)


RESTART = Experiment(Stage.RESTART, lambda evidence: evidence.can_resume, _perform)


def check(evidence: Evidence) -> Iterator[Result]:
    found = RESTART.result(evidence)
    if not evidence.can_resume:
        saves = bool(reach.furthest(evidence).recording.everywhere(Saved)) or reach.may_save(evidence)
        yield Skipped(TOPIC, "give its command with --resume") if saves else Passed()
    elif found is None or found.on_ranks.problem:
        yield Skipped(TOPIC, "it could not be run" if evidence.compared else NO_REFERENCE)
    elif lost := list(restarts.lost_state(found.on_ranks).values()):
        yield _judge(found, lost, evidence.world_size)
        yield Skipped("the rest of a restart", "what it loses first may hide more")
    else:
        yield Passed(TOPIC, f"{found.on_ranks.num_steps} steps from step {found.on_ranks.first_step}")


def _judge(found: Restarts, lost: list[Lost], world_size: int) -> Finding:
    """What one device loses too is no fault of the ranks."""
    if found.alone is None or found.alone.problem:
        own = [loss for loss in lost if len(loss.ranks) < world_size]
        return _finding(found.on_ranks, own or lost, "error" if own else "warning", "")
    alone = restarts.lost_state(found.alone)
    own = [loss for loss in lost if _is_the_ranks_own(loss, alone, world_size)]
    if not own:
        too = " and ".join(LOST[kind] for kind in alone)
        return _finding(found.on_ranks, lost, "warning", f"a restart on one device differs too: it loses {too}")
    shared = " and ".join(LOST[loss.kind] for loss in lost if loss.kind in alone)
    note = f"it also loses {shared}, as one device does" if shared else "a restart on one device keeps it"
    return _finding(found.on_ranks, own, "error", note)


def _is_the_ranks_own(lost: Lost, alone: Collection[Kind], world_size: int) -> bool:
    spares_a_rank = len(lost.ranks) < world_size and lost.kind != "saved"  # one rank saves for all
    return lost.kind not in alone and (spares_a_rank or not restarts.could_hide(alone, lost.kind))


def _finding(restart: Restart, lost: list[Lost], severity: Severity, on_one_device: str) -> Finding:
    first = lost[0]
    what = ", and ".join(f"{LOST[entry.kind]} on {rank_list(entry.ranks)}" for entry in lost)
    of_optimizer = _line(restart.resumed, "load-optimizer") if first.kind == "optimizer" else None
    return Finding(
        RULE.cause,
        f"a restart from the save after step {restart.first_step - 1} loses {what}",
        severity,
        step=restart.first_step + first.turn,
        ranks=tuple(sorted({rank for entry in lost for rank in entry.ranks})),
        subjects=subjects(name for entry in lost for name in entry.subjects),
        locations=at(
            (of_optimizer, _who(restart.resumed, "load-optimizer", "loads the optimizer's state")),
            (_line(restart.resumed, "load"), _who(restart.resumed, "load", "reads the checkpoint")),
            (_line(restart.unbroken, "save"), _who(restart.unbroken, "save", "saves")),
        ),
        notes=tuple(filter(None, [*(entry.detail for entry in lost), on_one_device])),
        help=ADVICE[first.kind],
        variant=first.kind,
    )


def _line(run: Recording, kind: str) -> Site | None:
    return next((mark.site for mark in reversed(run.everywhere(Landmark)) if mark.kind == kind), None)


def _who(run: Recording, kind: str, deed: str) -> str:
    ranks = [index for index, rank in enumerate(run.ranks) if any(mark.kind == kind for mark in rank.of(Landmark))]
    return f"{deed}, on {rank_list(ranks)} only" if 0 < len(ranks) < len(run.ranks) else deed


RULE: Rule = Rule("resume-differs", 245, TOPIC, check, experiments=(RESTART,))
