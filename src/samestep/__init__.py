"""samestep proves that N devices take the same training step as one, or shows the line where they stop."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.api import check, judge
    from samestep.errors import UsageError
    from samestep.findings import Finding, Report
    from samestep.logs.compare import compare
    from samestep.replaying.run import replay
    from samestep.towers.trainer import StepResult, Towers
    from samestep.watching.start import watch

__version__ = "0.2.0"
__all__ = ["Finding", "Report", "StepResult", "Towers", "UsageError", "check", "compare", "judge", "replay", "watch"]

# Loaded on first use: every process of a checked run imports this package.
_HOMES = {
    "check": "api",
    "judge": "api",
    "compare": "logs.compare",
    "replay": "replaying.run",
    "watch": "watching.start",
    "Finding": "findings",
    "Report": "findings",
    "UsageError": "errors",
    "Towers": "towers.trainer",
    "StepResult": "towers.trainer",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return importlib.import_module("samestep.testing")
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"samestep.{_HOMES[name]}"), name)
