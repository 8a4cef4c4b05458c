"""The learning rate or another setting differs between ranks."""

from collections.abc import Iterator

from samestep.analysis import collectives, gradients, replicas
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, at
from samestep.outcomes import Passed, Result, Skipped
from samestep.rules.phrases import per_shard
from samestep.rules.rule import NO_STEP, Occasion, Rule

TOPIC = "learning rate"


def check(evidence: Evidence) -> Iterator[Result]:
    if not evidence.agreement.steps:
        yield Skipped(TOPIC, NO_STEP)
        return
    findings: list[Result] = [*_settings(evidence), *_loss_scales(evidence)]
    yield from findings or [Passed(TOPIC if evidence.world_size > 1 else "")]


def _settings(evidence: Evidence) -> Iterator[Finding]:
    found = replicas.first_setting_difference(evidence.recording)
    if found is None:
        return
    scheduler = evidence.landmark("scheduler", found.step)
    advice = f"compute {found.key} from values that are the same on every rank"
    if scheduler:
        advice = "step the scheduler on every rank, and all_reduce any metric that it is given"
    yield Finding(
        RULE.cause,
        f"{found.key} is {per_shard(found.by_rank)}",
        step=found.step,
        ranks=tuple(collectives.odd_ones(dict(enumerate(found.by_rank)))),
        subjects=(found.key, f"param_groups[{found.group}]"),
        locations=at(
            (scheduler, "sets it from what this rank knows"),
            (evidence.landmark("optimizer", found.step), "the optimizer is made here"),
            (evidence.update_site(found.step), "each rank steps with its own value"),
        ),
        notes=("equal gradients then move the replicas by different amounts",),
        help=advice,
    )


def _loss_scales(evidence: Evidence) -> Iterator[Finding]:
    """Harmless if each rank unscales before the reduction, and then the gradients stay equal."""
    for step in evidence.agreement.steps:
        found = gradients.updates(evidence.recording, step)
        by_rank = [update.loss_scale for update in found]
        if len(set(by_rank)) > 1 and step <= evidence.agreement.sound_until and replicas.unsynced(found):
            sites = [site for update in found for site in update.scale_sites]
            yield Finding(
                RULE.cause,
                f"the loss scale is {per_shard(by_rank)}",
                step=step,
                ranks=tuple(collectives.odd_ones(dict(enumerate(by_rank)))),
                subjects=("loss scale",),
                locations=at(*((site, "sets or uses this rank's own scale") for site in sites), (found[0].site, "")),
                notes=("each rank then unscales one averaged gradient by a factor of its own",),
                help="give the loss scaler the same state on every rank",
                variant="loss-scale",
            )
            return


RULE: Rule = Rule(
    "hyperparameter-differs", 70, TOPIC, check, occasions=Occasion.CHECK | Occasion.WATCHED_STEP, parts_the_ranks=True
)
