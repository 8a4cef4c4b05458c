"""The parts of a report that are no finding: what was checked, what N devices change, and the figures to draw."""

import math
from typing import Any

from samestep.analysis import gradients, replicas, samples, schedules
from samestep.analysis.evidence import Evidence
from samestep.recording.events import FLOAT32_EPSILON, Backward, Collective, Draw, Input, Skip, Update

MAX_LAYERS = 40
MAX_SAMPLES_SHOWN = 16


def summary(evidence: Evidence) -> str:
    if not evidence.ranks.ranks:
        return ""
    start, count = evidence.first.start, len(replicas.steps(evidence.ranks))
    setting = ", ".join(filter(None, (start.machine.get("device"), start.backend)))
    who = f"{evidence.world_size} ranks" if evidence.world_size > 1 else "1 process"
    replayed = ", replayed them on 1 rank" if evidence.one and evidence.one.of(Update) else ""
    return f"recorded {count} step{'' if count == 1 else 's'} on {who} ({setting}){replayed}"


def checked(evidence: Evidence, causes: set[str]) -> list[str]:
    """What was looked at and found in order."""
    several, stepped = evidence.world_size > 1, bool(replicas.steps(evidence.ranks))
    agree = bool(evidence.comparisons) and not evidence.gaps and not evidence.what_ifs
    topics = {
        "initial weights": (several and stepped, {"init-differs"}),
        "replicas": (several and stepped and not evidence.drift, set()),
        "buffers": (bool(evidence.comparisons) and not evidence.drift, {"state-not-synced", "batch-statistics"}),
        "learning rate": (several and stepped, {"hyperparameter-differs", "schedule-differs"}),
        "collectives": (
            several and bool(evidence.ranks.everywhere(Collective)),
            {"collective-mismatch", "collective-corrupt", "transport-hang"},
        ),
        "sharding": (
            several and bool(samples.first_epoch(evidence.ranks.ranks)),
            {"data-duplicated", "data-lost", "dataset-differs"},
        ),
        "epoch order": (stepped and samples.two_epochs(evidence.first) is not None, {"data-order-repeats"}),
        "random draws": (
            bool(evidence.ranks.everywhere(Draw)) and not samples.gpu_seeds_differ(evidence.ranks.ranks),
            {"rng-shared"},
        ),
    }
    found = [topic for topic, (seen, against) in topics.items() if seen and not against & causes]
    if agree:
        worst = max(gap.size for gap in evidence.comparisons)
        found.insert(
            0,
            "updates against one device"
            if evidence.made_good
            else f"gradients against one device (within {worst:.1g})",
        )
    return found


def not_checked(evidence: Evidence) -> list[str]:
    if not evidence.ranks.ranks:
        return []
    found, known = [*evidence.ranks.notes("unchecked"), *evidence.unchecked], replicas.steps(evidence.ranks)
    if evidence.first.start.machine.get("device") == "cpu":
        found.append("GPU kernels and NCCL (no GPU used)")
    if samples.two_epochs(evidence.first) is None:
        why = "only one epoch seen" if evidence.first.training_passes() else "only a DataLoader can be followed"
        found.append(f"epoch order and the end of an epoch ({why})")
    if known and evidence.sound_until <= known[-1]:
        found.append(f"steps from {evidence.sound_until:.0f} on (the ranks had parted)")
    elif known and evidence.comparisons and evidence.comparisons[-1].step < known[-1]:
        found.append(f"steps after {evidence.comparisons[-1].step} against one device")
    if any(gap.tolerance.epsilon > FLOAT32_EPSILON for gap in evidence.comparisons):
        found.append("differences below the rounding of half-precision weights or reductions")
    if any(update.draws for update in evidence.first.of(Update)):
        found.append("the update against one device's (the optimizer draws random numbers)")
    if any(update.reduces for update in evidence.first.of(Update)):
        found.append("a wrong scale that leaves the update as it is (the optimizer reduces the gradients itself)")
    if evidence.ranks.everywhere(Draw) and samples.gpu_seeds_differ(evidence.ranks.ranks):
        found.append("noise that ranks share (their GPU seeds differ, and virtual GPUs draw from the CPU's generator)")
    if evidence.world_size > 1 and evidence.batch_sizes is None and schedules.first_difference(evidence):
        found.append("the learning rate against one device's (it differs, but the global batch is not known)")
    return found


def altered(evidence: Evidence) -> list[str]:
    reference = evidence.compared_reference or evidence.reference
    runs = [run for run in (evidence.ranks, reference, evidence.compared_ranks) if run]
    found = [text for kind in ("altered", "widened") for run in runs for text in run.notes(kind)]
    training = set(evidence.first.training_passes()) if evidence.ranks.ranks else set()
    skips = evidence.first.of(Skip) if evidence.ranks.ranks else []
    if skip := next((skip for skip in skips if skip.key in training), None):
        found.append(f"{skip.num_batches} batches in the middle of an epoch were skipped, to reach its end")
    if any(skip.key not in training for skip in skips):
        found.append("a long evaluation was cut short")
    if evidence.dealt:
        found.append("the reference accumulated the ranks' micro-batches one by one")
    replaced = [entry for entry in evidence.one.of(Input) if entry.match == "substituted"] if evidence.one else []
    if replaced:
        found.append(
            f"the reference was handed the ranks' tensors at {replaced[0].site}, "
            "so work before that line was not compared"
        )
    return list(dict.fromkeys(found))


def changes(evidence: Evidence) -> list[str]:
    found = []
    if growth := _batch_growth(evidence):
        found.append(growth)
    factor = schedules.rate_factor(evidence) if evidence.one else 1
    if not math.isclose(factor, 1, rel_tol=1e-6):
        found.append(f"learning rate x{factor:.4g}")
    elif found:
        found.append("learning rate unchanged")
    if evidence.one and schedules.first_bend(evidence):
        found.append("the schedule runs at another pace")
    epoch = samples.first_epoch(evidence.ranks.ranks)[:1] if evidence.one else []
    own = samples.find_pass(evidence.one, epoch[0].epoch.key) if evidence.one and epoch else None
    if own and own.order and epoch[0].order and own.order.num_batches != epoch[0].order.num_batches:
        found.append(f"batches per epoch {own.order.num_batches} -> {epoch[0].order.num_batches}")
    return found


def _batch_growth(evidence: Evidence) -> str:
    sizes = evidence.global_batches
    if sizes is None or sizes[0] == sizes[1]:
        return ""
    rewritten = evidence.reference is not None and evidence.reference.notes("widened")
    if not rewritten or samples.first_epoch(evidence.ranks.ranks):
        return f"global batch {sizes[1]} -> {sizes[0]}"
    # With no loader the size is rewritten early, so we never see how often one device would accumulate its own.
    rows = [sum(samples.first_step_rows(rank)[:1]) for rank in evidence.ranks.ranks]
    return f"samples in each forward pass {rows[0]} -> {sum(rows)} over all ranks"


def figures(evidence: Evidence) -> dict[str, Any]:
    known = replicas.steps(evidence.ranks)
    if not known:
        return {}
    runs = {f"rank {index}": rank for index, rank in enumerate(evidence.ranks.ranks)}
    runs.update({"one device": evidence.one} if evidence.one else {})

    def loss(process: Any, step: int) -> float | None:
        values = [event.loss for event in process.of(Backward, step) if event.loss is not None]
        return sum(values) if values else None

    def local_norm(process: Any, step: int) -> float | None:
        update = process.last(Update, step)
        return gradients.whole_norm(gradients.computed(update)) if update else None

    return {
        "curves": {
            title: {
                "x": known,
                "axis": "step",
                "series": {name: [measure(run, step) for step in known] for name, run in runs.items()},
            }
            for title, measure in (("loss", loss), ("gradient norm before the reduction", local_norm))
        },
        "layers": _layers(evidence),
        "samples": {
            f"rank {index}": (
                entry.order.indices[:MAX_SAMPLES_SHOWN].tolist()
                if entry.order
                else [s[:4] for s in entry.samples[:MAX_SAMPLES_SHOWN]]
            )
            for index, entry in enumerate(samples.first_epoch(evidence.ranks.ranks))
        },
    }


def _layers(evidence: Evidence) -> dict[str, Any]:
    """Difference over tolerance, by tensor and step. Neighbours share a row, which shows their worst."""
    found = [gap.tolerance.excess(gap.observed, gap.expected) for gap in evidence.comparisons]
    names = list(dict.fromkeys(name for gap in evidence.comparisons for name in gap.expected))
    size = -(-len(names) // MAX_LAYERS) or 1
    rows = []
    for group in (names[start : start + size] for start in range(0, len(names), size)):
        label = group[0].partition(":")[2] + (f" and {len(group) - 1} more" if len(group) > 1 else "")
        ratios = [max((step[name] for name in group if name in step), default=None) for step in found]
        rows.append({"name": label, "ratios": [ratio and float(f"{ratio:.2g}") for ratio in ratios]})
    return {"steps": [gap.step for gap in evidence.comparisons], "rows": rows}
