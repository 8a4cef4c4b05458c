"""The learning rate or another setting differs between ranks."""

from collections.abc import Iterator

from samestep.analysis import collectives, gradients, replicas
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.recording.events import Update
from samestep.rules.phrases import per_shard


def check(evidence: Evidence) -> Iterator[Finding]:
    yield from _settings(evidence)
    yield from _loss_scales(evidence)


def _loss_scales(evidence: Evidence) -> Iterator[Finding]:
    """Harmless if each rank unscales before the reduction, and then the gradients stay equal."""
    for step in replicas.steps(evidence.ranks):
        found = gradients.updates(evidence.ranks, step)
        scales = [update.loss_scale for update in found]
        if len(set(scales)) > 1 and step <= evidence.sound_until and replicas.unsynced(found):
            sites = [site for update in found for site in update.scale_sites]
            yield Finding(
                "hyperparameter-differs",
                f"the loss scale is {per_shard(scales)}",
                step=step,
                ranks=tuple(collectives.odd_ones(dict(enumerate(scales)))),
                subjects=("loss scale",),
                locations=at(*((site, "sets or uses this rank's own scale") for site in sites), (found[0].site, "")),
                notes=("each rank then unscales one averaged gradient by a factor of its own",),
                help="give the GradScaler the same state on every rank: DDP spreads only the model's",
            )
            return


def _settings(evidence: Evidence) -> Iterator[Finding]:
    if found := replicas.first_setting_difference(evidence.ranks):
        step, group, key, values = found
        scheduler = evidence.landmark("scheduler", step)
        update = evidence.first.last(Update, step)
        yield Finding(
            "hyperparameter-differs",
            f"{key} is {per_shard(values)}",
            step=step,
            ranks=tuple(collectives.odd_ones(dict(enumerate(values)))),
            subjects=(key, f"param_groups[{group}]"),
            locations=at(
                (scheduler, "sets it from what this rank knows"),
                (evidence.landmark("optimizer", step), "the optimizer is made here"),
                (update.site if update else None, "each rank steps with its own value"),
            ),
            notes=("equal gradients then move the replicas by different amounts",),
            help="step the scheduler on every rank, and all_reduce any metric that it is given"
            if scheduler
            else f"compute {key} from values that are the same on every rank",
        )
