"""The rules, found through their pages in the catalogue of causes."""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

from samestep import causes
from samestep.experiments.experiment import Experiment
from samestep.rules.rule import Rule


@cache
def rules() -> dict[str, Rule]:
    """By cause, in the order of their priority."""
    pages = [cause.path for cause in causes.catalogue().values() if cause.path.parent == Path(__file__).parent]
    found: list[Rule] = [importlib.import_module(f"samestep.rules.{page.stem}").RULE for page in pages]
    return {rule.cause: rule for rule in sorted(found, key=lambda rule: rule.priority)}


def experiments() -> list[Experiment[Any]]:
    """All that the rules ask for, each once, in the order that they run in."""
    asked_for = dict.fromkeys(experiment for rule in rules().values() for experiment in rule.experiments)
    return sorted(asked_for, key=lambda experiment: experiment.stage)
