"""Splits a chart's export from Weights & Biases into its runs. A column there is called `RUN - METRIC`."""

from collections import defaultdict

import numpy as np

from samestep.logs.names import is_metric
from samestep.logs.reading.table import Column

BETWEEN = " - "
BANDS = ("__MIN", "__MAX")


def runs_in(columns: dict[str, Column]) -> dict[str, dict[str, Column]]:
    """By the run's name. It is empty for any other log."""
    shared = {name: column for name, column in columns.items() if BETWEEN not in name}
    if any(map(is_metric, shared)):
        return {}
    runs: dict[str, dict[str, Column]] = defaultdict(dict)
    for name, column in columns.items():
        if name not in shared and not name.endswith(BANDS):
            run, _, metric = name.rpartition(BETWEEN)
            runs[run][metric] = column
    for own in runs.values():
        rows = np.concatenate([column.rows for column in own.values()])
        for name, column in shared.items():
            if (part := column.where(np.isin(column.rows, rows))).rows.size:
                own.setdefault(name, part)
    return dict(runs)
