"""The JSON report. Fields may be added, never removed."""

import json
import math
from dataclasses import asdict
from typing import Any

from samestep.findings import Finding, Fix, Location, Report, RuleStatus

SCHEMA = 1


def as_json(report: Report) -> str:
    return json.dumps(strict({"schema": SCHEMA, **asdict(report)}), indent=1, allow_nan=False) + "\n"


def from_json(text: str) -> Report:
    def number(value: Any) -> Any:
        return float(value) if isinstance(value, str) else value

    def finding(fields: dict[str, Any]) -> Finding:
        places = {
            name: tuple(Location(**place) for place in fields.get(name, ()))
            for name in ("locations", "library_locations")
        }
        return Finding(**{**_frozen(fields), **places, "fix": fields["fix"] and Fix(**_frozen(fields["fix"]))})

    fields = json.loads(text)
    if (schema := fields.pop("schema")) > SCHEMA:
        raise ValueError(f"it has schema {schema}, and this samestep reads up to {SCHEMA}")
    for curve in fields["figures"].get("curves", {}).values():
        curve["series"] = {name: list(map(number, values)) for name, values in curve["series"].items()}
    fields["findings"] = [finding(entry) for entry in fields["findings"]]
    fields["rules"] = [RuleStatus(**entry) for entry in fields.get("rules", ())]
    return Report(**_frozen(fields))


def _frozen(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become strings."""
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)  # NaN, Infinity or -Infinity
    if isinstance(value, dict):
        return {key: strict(item) for key, item in value.items()}
    return [strict(item) for item in value] if isinstance(value, (list, tuple)) else value
