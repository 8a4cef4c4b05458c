"""Fixes in the terms of the libraries that split a model: FSDP1, DeepSpeed, DTensor and torch's pipelines."""

from samestep.advice.table import Table
from samestep.analysis.evidence import Evidence
from samestep.findings import Finding


def _pipeline_scale(evidence: Evidence, finding: Finding) -> str:
    setting = evidence.setting("scale_grads")
    if setting == "False" and finding.variant in ("pipeline", "micro-batches"):
        return "with scale_grads=False the schedule adds up its micro-batches' gradients. Divide the loss in loss_fn"
    if setting != "True" or finding.variant not in ("pipeline-divides", "micro-batches"):
        return ""
    return (
        "the schedule divides the parameters' gradients by the number of micro-batches at the end of each step(), "
        "with those of earlier calls. Pass scale_grads=False, and divide the loss yourself"
    )


def _deepspeed_schedule(evidence: Evidence, finding: Finding) -> str:
    if evidence.setting("deepspeed steps the scheduler") != "False" or not evidence.landmark("scheduler"):
        return ""
    return (
        "give the scheduler to deepspeed.initialize(lr_scheduler=...), and do not step it yourself: "
        "the number of micro-batches in an update follows the number of ranks"
    )


BY_LIBRARY: dict[str, Table] = {
    "fsdp1": {
        "clip-before-sync": "call the wrapper's own method, model.clip_grad_norm_(max_norm), on every rank",
        ("gradient-not-synced", "outside-wrapper"): (
            "FSDP reduces only what it flattens. Put these inside the wrapped module, with no ignored_modules or "
            "ignored_states that names them, or all_reduce their gradients before the step"
        ),
    },
    "deepspeed": {
        "clip-before-sync": 'set "gradient_clipping" in the config: the engine clips by the norm of all partitions',
        ("collective-mismatch", "gradient-order"): (
            "ZeRO reduces gradients as they arrive. Call the layers in one order on every rank, or use stage 1"
        ),
        "schedule-differs": _deepspeed_schedule,
        ("gradient-not-synced", "unwrapped"): "call engine.backward(loss), which reduces the gradients",
    },
    "pipelining": {"loss-weighting": _pipeline_scale, "gradient-scale": _pipeline_scale},
}
