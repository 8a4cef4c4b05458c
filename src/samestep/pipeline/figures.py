"""The data behind a check's charts, as the JSON report holds it."""

import math
from typing import Any

from samestep.analysis import gradients, samples
from samestep.analysis.evidence import Evidence
from samestep.analysis.gradients import Gap
from samestep.recording import names
from samestep.recording.events import Backward, Update
from samestep.recording.reader import Process

MAX_LAYERS = 40
MAX_SAMPLES_SHOWN = 16
DIGITS_SHOWN = 4  # of a sample's digest


def figures(evidence: Evidence) -> dict[str, Any]:
    steps = evidence.agreement.steps
    if not steps:
        return {}
    runs = {f"rank {index}": rank for index, rank in enumerate(evidence.ranks)}
    if evidence.one:
        runs["one device"] = evidence.one
    curves = {}
    for title, measure in (("loss", _loss), ("gradient norm before the reduction", _local_norm)):
        series = {name: [measure(run, step) for step in steps] for name, run in runs.items()}
        curves[title] = {"x": steps, "axis": "step", "series": series}
    return {
        "curves": curves,
        "layers": _layers(evidence.compared),
        "samples": {f"rank {index}": _first_samples(entry) for index, entry in enumerate(evidence.first_epoch)},
    }


def _loss(process: Process, step: int) -> float | None:
    values = [event.loss for event in process.of(Backward, step) if event.loss is not None]
    return sum(values) if values else None


def _local_norm(process: Process, step: int) -> float | None:
    update = process.last(Update, step)
    return gradients.whole_norm(gradients.computed(update)) if update else None


def _first_samples(entry: samples.Pass) -> list[int] | list[str]:
    if entry.order:
        return entry.order.indices[:MAX_SAMPLES_SHOWN].tolist()
    return [sample[:DIGITS_SHOWN] for sample in entry.samples[:MAX_SAMPLES_SHOWN]]


def _layers(compared: list[Gap]) -> dict[str, Any]:
    """Difference over tolerance, by tensor and step. Neighbours share a row, which shows their worst."""
    excesses = [gap.tolerance.excess(gap.observed, gap.expected) for gap in compared]
    tensors = list(dict.fromkeys(name for gap in compared for name in gap.expected))
    per_row = max(1, math.ceil(len(tensors) / MAX_LAYERS))
    rows = []
    for start in range(0, len(tensors), per_row):
        group = tensors[start : start + per_row]
        others = f" and {len(group) - 1} more" if len(group) > 1 else ""
        rows.append({"name": names.path_of(group[0]) + others, "ratios": [_worst(step, group) for step in excesses]})
    return {"steps": [gap.step for gap in compared], "rows": rows}


def _worst(excess: dict[str, float], group: list[str]) -> float | None:
    ratios = [excess[name] for name in group if name in excess]
    return float(f"{max(ratios):.2g}") if ratios else None
