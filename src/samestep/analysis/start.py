"""Compares the weights that the ranks start from with those that one device starts from."""

from dataclasses import dataclass

from samestep.analysis import gradients, replicas
from samestep.analysis.layout import Layout
from samestep.recording.events import Origin, State
from samestep.recording.reader import Process

OTHER_WEIGHTS = 0.02  # well above what a cast to bfloat16 and back leaves
ROUNDING = 1e-5
RANDOM = {"drawn", "copied"}
# The ranks' origin, and one device's.
NOT_LOADED = {
    ("drawn", "loaded"),
    ("drawn", "copied"),
    ("drawn", "constant"),
    ("copied", "loaded"),
    ("constant", "loaded"),
    ("constant", "copied"),
}


@dataclass(frozen=True)
class Starts:
    """The weights whose first values differ, by what is known of why."""

    not_loaded: list[str]  # one device sets them, and the ranks keep what they were built with
    unclear: list[str]  # another random start does not account for them


def compare(ranks: list[Process], one: Process) -> Starts | None:
    """None if the first step was not recorded."""
    by_rank = [replicas.in_use(rank, 1) for rank in ranks]
    if not by_rank[0] or not replicas.in_use(one, 1):
        return None
    layout = Layout(by_rank)
    on_ranks, origins_alone = layout.whole(), _origins(one)
    origins = {name: origin for rank in reversed(ranks) for name, origin in _origins(rank).items()}
    found = Starts([], [])
    for name, alone in replicas.in_use(one, 1).items():
        theirs = layout.any_value(name)
        if alone.kind == "running-statistic" or theirs is None or theirs.whole_shape != alone.whole_shape:
            continue
        distance, size = gradients.norm(on_ranks[name] - alone.sketch), gradients.norm(alone.sketch)
        if not distance > ROUNDING * size:
            continue
        pair = origins.get(name), origins_alone.get(name)
        if pair in NOT_LOADED and distance > OTHER_WEIGHTS * size:
            found.not_loaded.append(name)
        elif not RANDOM.issuperset(pair):
            found.unclear.append(name)
    return found


def _origins(process: Process) -> dict[str, Origin]:
    return {name: origin for state in process.of(State, 1) for name, origin in state.origins.items()}
