"""Lines to write in place of one of the user's. One is offered only where it fits that line for certain."""

import ast

from samestep.analysis.evidence import Evidence
from samestep.findings import Finding, Fix
from samestep.recording.events import Normalise, Setting, Site

TOKEN_AVERAGE = "average_tokens_across_devices"


def for_finding(evidence: Evidence, finding: Finding) -> Fix | None:
    if evidence.world_size == 1 or evidence.split.shares_work:
        return None
    if (finding.cause, finding.variant) == ("batch-statistics", "layer"):
        return _convert_batch_norm(evidence)
    if finding.cause == "loss-weighting":
        return _average_tokens(evidence) or _divide_by_global_count(evidence, finding)
    return None


def _in_place_of(evidence: Evidence, site: Site | None, *new: str) -> Fix | None:
    """The new lines are indented like the old one."""
    old = evidence.code.line(site)
    indent = old[: len(old) - len(old.lstrip())]
    return Fix(site.file, site.line, old, tuple(indent + line for line in new)) if site and old else None


def _assigned_call(evidence: Evidence, site: Site | None) -> tuple[ast.Assign, ast.Call] | None:
    """For a line of the form `name = call(...)`."""
    statement = evidence.code.statement(site)
    if isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call):
        return statement, statement.value
    return None


def _convert_batch_norm(evidence: Evidence) -> Fix | None:
    wrap = evidence.landmark("wrap")
    found = _assigned_call(evidence, wrap)
    if not wrap or wrap.library or not found or not any(layer.is_layer for layer in evidence.first.of(Normalise)):
        return None
    statement, call = found
    if not call.args or not ast.unparse(call.func).endswith(("DDP", "DistributedDataParallel")):
        return None
    converted = f"torch.nn.SyncBatchNorm.convert_sync_batchnorm({ast.unparse(call.args[0])})"
    call.args[0] = ast.parse(converted, mode="eval").body
    return _in_place_of(evidence, wrap, ast.unparse(statement))


def _average_tokens(evidence: Evidence) -> Fix | None:
    switched_off = f"{TOKEN_AVERAGE}=False"
    for setting in evidence.first.of(Setting):
        line = evidence.code.line(setting.site)
        if setting.name == TOKEN_AVERAGE and switched_off in line:
            return _in_place_of(evidence, setting.site, line.strip().replace(switched_off, f"{TOKEN_AVERAGE}=True"))
    return None


def _divide_by_global_count(evidence: Evidence, finding: Finding) -> Fix | None:
    """Only for `loss = F.cross_entropy(logits, labels)`, perhaps with an ignore_index."""
    if evidence.recording.notes("library") or not finding.locations or finding.locations[-1].package:
        return None
    site = Site(finding.locations[0].file, finding.locations[0].line)
    found = _assigned_call(evidence, site)
    if found is None:
        return None
    statement, call = found
    options = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords}
    is_plain = len(call.args) == 2 and set(options) <= {"ignore_index", "label_smoothing"}
    if not is_plain or not ast.unparse(call.func).endswith(".cross_entropy"):
        return None
    loss = ast.unparse(statement.targets[0])
    return _in_place_of(
        evidence,
        site,
        f"num_valid = ({ast.unparse(call.args[1])} != {options.get('ignore_index', '-100')}).sum()",
        "torch.distributed.all_reduce(num_valid)",
        f'{ast.unparse(statement)[:-1]}, reduction="sum")',
        f"{loss} = {loss} * torch.distributed.get_world_size() / num_valid.clamp(min=1)",
    )
